// Products with a single vector. Reading the entries is their whole cost, so each takes one pass in
// stored order, and none needs the transposed pattern. Long sums are taken in double precision.
#pragma once

#include "memory.h"
#include "product.h"
#include "simd.h"

namespace sparsemod::TYPED {

inline void multiply_rows(const Product p, Range rows) {
  constexpr int kSums = 4;  // Independent, to hide the latency of an addition.
  constexpr int64_t kBlock = 1024;
  const Columns indices = p.matrix.indices;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    double total = 0;
    const int64_t row_end = p.matrix.pointers[row + 1];
    for (int64_t entry = p.matrix.pointers[row]; entry < row_end;) {
      const int64_t end = std::min(entry + kBlock, row_end);
      Real sums[kSums] = {};
      for (; entry + kSums <= end; entry += kSums) {
        UNROLL for (int i = 0; i < kSums; ++i) sums[i] +=
            Real(p.values[entry + i]) * p.x[indices[entry + i]];
      }
      for (; entry < end; ++entry) sums[0] += Real(p.values[entry]) * p.x[indices[entry]];
      total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    p.result[row] = Real(total);
  }
}

// result = A @ x.
inline void matvec(const Product& p) {
  const Pool pool = p.pool.sized_for(2.0 * p.matrix.nnz() + 8.0 * p.matrix.rows);
  pool.in_runs(p.matrix, [&](Range rows) { multiply_rows(p, rows); });
}

template <bool Sums, bool Dots>
void scatter_rows(const Product p, Range rows, double* sums) {
  const Columns indices = p.matrix.indices;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Real scale = p.x[row];
    const int64_t end = p.matrix.pointers[row + 1];
#pragma GCC unroll 2
    for (int64_t entry = p.matrix.pointers[row]; entry < end; ++entry) {
      const int64_t column = indices[entry];
      if (Sums) sums[column] += scale * p.values[entry];
      if (Dots) p.dots[entry] = scale * p.partner[column];
    }
  }
}

// result = A.T @ x, and dots = outer(x, partner) at A's entries.
inline void vecmat(const Product& p) {
  const int64_t nnz = p.matrix.nnz(), columns = p.values ? p.matrix.columns : 0;
  const Pool pool = p.pool.sized_for(2.0 * nnz + 8.0 * p.matrix.rows);
  const auto kernel = !p.values ? scatter_rows<false, true>
                      : p.dots  ? scatter_rows<true, true>
                                : scatter_rows<true, false>;
  // Each part has sums of its own, and together those must not outweigh the entries.
  const int64_t parts =
      columns ? std::clamp<int64_t>(nnz / columns, 1, pool.threads) : pool.threads;
  const Buffer<double> sums(parts * columns);
  prefer_huge_pages(p.dots, nnz * sizeof(Stored));
  pool.run(parts, [&](int64_t i) {
    std::fill_n(sums.data() + i * columns, columns, 0.0);
    kernel(p, p.matrix.rows_of_part(i, parts), sums.data() + i * columns);
  });
  pool.sized_for(parts * columns).in_parts(columns, [&](Range span) {
    for (int64_t column = span.begin; column < span.end; ++column) {
      double total = 0;
      for (int64_t part = 0; part < parts; ++part) total += sums.data()[part * columns + column];
      p.result[column] = Real(total);
    }
  });
}

}  // namespace sparsemod::TYPED
