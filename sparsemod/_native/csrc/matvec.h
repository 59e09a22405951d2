// Products with a single vector. Reading the entries is their whole cost, so each takes one pass in
// stored order, and none needs the transposed pattern. Long sums are taken in double precision.
#pragma once

#include "memory.h"
#include "product.h"
#include "simd.h"

namespace sparsemod::TYPED {

// The sum of the terms from `entry` to `end`, which are a multiple of eight.
template <class Column>
INLINE double sum_of_many(const Product& p, int64_t entry, int64_t end) {
  constexpr int64_t kBlock = 2048;
  const auto x = [&](int i) ALWAYS { return Real(p.x[p.matrix.indices.at<Column>(entry + i)]); };
  const auto value = [&](int i) ALWAYS { return Real(p.values[entry + i]); };
  double total = 0;
  while (entry < end) {
    Quad low{}, high{};
    for (const int64_t last = std::min(entry + kBlock, end); entry < last; entry += 8) {
      low += Quad{value(0), value(1), value(2), value(3)} * Quad{x(0), x(1), x(2), x(3)};
      high += Quad{value(4), value(5), value(6), value(7)} * Quad{x(4), x(5), x(6), x(7)};
    }
    low += high;
    total += (low[0] + low[2]) + (low[1] + low[3]);
  }
  return total;
}

template <class Column>
INLINE void multiply_row(const Product& p, int64_t row) {
  const int64_t entry = p.matrix.pointers[row], end = p.matrix.pointers[row + 1];
  const auto term = [&](int64_t back) ALWAYS {
    return Real(p.values[end - back]) * p.x[p.matrix.indices.at<Column>(end - back)];
  };
  Real odd = 0, even = 0;
  if (end - entry >= 8) even = sum_of_many<Column>(p, entry, end - (end - entry) % 8);
  switch ((end - entry) & 7) {  // Most rows of a graph are shorter, and would pay much for a loop.
    case 7: odd += term(7); [[fallthrough]];
    case 6: even += term(6); [[fallthrough]];
    case 5: odd += term(5); [[fallthrough]];
    case 4: even += term(4); [[fallthrough]];
    case 3: odd += term(3); [[fallthrough]];
    case 2: even += term(2); [[fallthrough]];
    case 1: odd += term(1);
  }
  p.result[row] = odd + even;
}

// On a mesh, most rows have the entries of the one before, one column on. A block of `kLanes` such
// rows is a band: they take a lane each, and load x in whole vectors. If it continues the band
// before it, even its columns are known, which halves what has to come from memory.
enum class Block : uint8_t { kUnknown, kScattered, kBand, kContinued };

struct Matvec {
  Product product;
  Block* blocks;  // One for each pair of rows, or more. The first call fills them in for the next.
};

inline Block classify(const Matrix& matrix, int64_t first) {
  constexpr int64_t kMostDiagonals = 256;  // Their terms are added in `Real`.
  const int32_t* const pointers = matrix.pointers;
  const auto follows = [&](int64_t row) {
    const int64_t length = pointers[row + 1] - pointers[row];
    if (length > kMostDiagonals || length != pointers[row] - pointers[row - 1]) return false;
    for (int64_t entry = pointers[row]; entry < pointers[row + 1]; ++entry) {
      if (matrix.indices[entry] != matrix.indices[entry - length] + 1) return false;
    }
    return true;
  };
  // Loads of the values run over the end of a row.
  if (matrix.nnz() - pointers[first + kLanes] < kLanes) return Block::kScattered;
  for (int64_t row = first + 1; row < first + kLanes; ++row) {
    if (!follows(row)) return Block::kScattered;
  }
  return first && follows(first) ? Block::kContinued : Block::kBand;
}

// The block at `row`, in the band that starts at `origin`.
template <class Column>
INLINE void multiply_band(const Product& p, int64_t origin, int64_t row) {
  const int64_t first = p.matrix.pointers[origin], length = p.matrix.pointers[origin + 1] - first;
  const Stored *const values = p.values + first + (row - origin) * length, *x = p.x + row - origin;
  Vec sums[2] = {}, diagonals[kLanes];
  for (int64_t done = 0; done < length; done += kLanes) {
    load_transposed(values + done, length, diagonals);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (done + i >= length) break;
      sums[i % 2] += diagonals[i] * load(x + p.matrix.indices.at<Column>(first + done + i));
    }
  }
  store(p.result + row, sums[0] + sums[1]);
}

template <class Column>
void multiply_rows(const Product p, Block* blocks, Range rows) {
  int64_t origin = -1;
  for (int64_t row = rows.begin, end; row < rows.end; row = end) {
    end = std::min(round_up(row + 1, kLanes), rows.end);
    Block block = end - row < kLanes ? Block::kScattered : blocks[row / kLanes];
    if (block == Block::kUnknown) block = blocks[row / kLanes] = classify(p.matrix, row);
    if (block == Block::kScattered) {
      for (int64_t at = row; at < end; ++at) multiply_row<Column>(p, at);
      origin = -1;
    } else {
      if (block == Block::kBand || origin < 0) origin = row;
      multiply_band<Column>(p, origin, row);
    }
  }
}

// result = A @ x.
inline void matvec(const Matvec& arguments) {
  const Product& p = arguments.product;
  const Pool pool = p.pool.sized_for(2.0 * p.matrix.nnz() + 8.0 * p.matrix.rows);
  const auto kernel =
      p.matrix.indices.bytes == 2 ? multiply_rows<uint16_t> : multiply_rows<int32_t>;
  pool.in_runs(p.matrix, [&](Range rows) { kernel(p, arguments.blocks, rows); });
}

template <class Column, bool Sums, bool Dots>
void scatter_rows(const Product p, Range rows, double* sums) {
  const Columns indices = p.matrix.indices;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Real scale = p.x[row];
    const int64_t end = p.matrix.pointers[row + 1];
#pragma GCC unroll 2
    for (int64_t entry = p.matrix.pointers[row]; entry < end; ++entry) {
      const int64_t column = indices.at<Column>(entry);
      if (Sums) sums[column] += scale * p.values[entry];
      if (Dots) p.dots[entry] = scale * p.partner[column];
    }
  }
}

template <class Column>
auto scatter_for(const Product& p) {
  if (!p.values) return scatter_rows<Column, false, true>;
  return p.dots ? scatter_rows<Column, true, true> : scatter_rows<Column, true, false>;
}

// result = A.T @ x, and dots = outer(x, partner) at A's entries.
inline void vecmat(const Product& p) {
  const int64_t nnz = p.matrix.nnz(), columns = p.values ? p.matrix.columns : 0;
  const Pool pool = p.pool.sized_for(2.0 * nnz + 8.0 * p.matrix.rows);
  const auto kernel =
      p.matrix.indices.bytes == 2 ? scatter_for<uint16_t>(p) : scatter_for<int32_t>(p);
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
