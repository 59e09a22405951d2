// Products that keep each row's largest or smallest term, and note which entry gave it.
#pragma once

#include "matrix.h"
#include "memory.h"
#include "product.h"
#include "simd.h"

namespace sparsemod::TYPED {

// One vector of one row's result. The first of equal terms wins, and so does the first NaN.
template <bool Largest>
void reduce(const Matrix& matrix, Range entries, const Stored* values, const Stored* x,
            int64_t stride, int lanes, Stored* result, int64_t* winners) {
  const Prefix prefix(lanes);
  const auto term = [&](int64_t at) {
    return Real(values[at]) * prefix.load(x + matrix.indices[at] * stride);
  };
  Vec best = entries.size() ? term(entries.begin) : Vec{};
  IntVec winner = IntVec{} + Int(entries.size() ? entries.begin : matrix.nnz());
  for (Int entry = entries.begin + 1; entry < entries.end; ++entry) {
    const Vec candidate = term(entry);
    const IntVec loses = (Largest ? candidate <= best : candidate >= best) | (best != best);
    best = loses ? best : candidate;
    winner = loses ? winner : IntVec{} + entry;
  }
  prefix.store(result, best);
  for (int lane = 0; lane < lanes; ++lane) winners[lane] = winner[lane];
}

struct Extremes {
  Product product;
  int64_t is_largest;
  int64_t* winners;  // In the shape of the result. An empty row gives 0, and nnz for its winner.
};

inline void extremes(const Extremes& arguments) {
  const Product& p = arguments.product;
  int64_t* const winners = arguments.winners;
  const int64_t rows = p.matrix.rows, width = p.width;
  const Pool pool =
      p.pool.sized_for(6.0 * (p.matrix.nnz() + rows) * p.batch * ceil_div(width, kLanes));
  const auto kernel = arguments.is_largest ? reduce<true> : reduce<false>;
  prefer_huge_pages(p.result, p.batch * rows * width * sizeof(Stored));
  prefer_huge_pages(winners, p.batch * rows * width * sizeof(int64_t));

  const int64_t parts = ceil_div(pool.fine_tasks(), p.batch);
  pool.run(p.batch * parts, [&](int64_t index) {
    const int64_t item = index / parts;
    const Range part = p.matrix.rows_of_part(index % parts, parts);
    const Stored* const x = p.x + item * p.matrix.columns * width;
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Range entries{p.matrix.pointers[row], p.matrix.pointers[row + 1]};
      for (int64_t k = 0; k < width; k += kLanes) {
        const int64_t at = (item * rows + row) * width + k;
        kernel(p.matrix, entries, p.values, x + k, width, std::min<int64_t>(kLanes, width - k),
               p.result + at, winners + at);
      }
    }
  });
}

}  // namespace sparsemod::TYPED
