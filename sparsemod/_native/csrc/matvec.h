// Products with a single vector. Reading the entries is their whole cost, so each takes one pass in
// stored order, and none needs the transposed pattern. Long sums are taken in double precision.
#pragma once

#include "memory.h"
#include "product.h"
#include "simd.h"

namespace sparsemod::TYPED {

template <class Column>
void multiply_rows(const Product p, Range rows) {
  constexpr int kSums = 8;  // Independent, to hide the latency of an addition.
  constexpr int64_t kBlock = 256 * kSums;
  const auto term = [&](int64_t entry) ALWAYS {
    return Real(p.values[entry]) * p.x[p.matrix.indices.at<Column>(entry)];
  };
  int64_t entry = p.matrix.pointers[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t end = p.matrix.pointers[row + 1];
    Real rest = 0;
    if (__builtin_expect(end - entry >= kSums, 0)) {
      double total = 0;
      while (end - entry >= kSums) {
        Quad sums[kSums / 4] = {};
        for (const int64_t last = std::min(entry + kBlock, end) - kSums; entry <= last;) {
          UNROLL for (Quad& quad : sums) {
            const auto x = [&](int i) ALWAYS { return Real(p.x[p.matrix.indices.at<Column>(entry + i)]); };
            const auto v = [&](int i) ALWAYS { return Real(p.values[entry + i]); };
            quad += Quad{v(0), v(1), v(2), v(3)} * Quad{x(0), x(1), x(2), x(3)};
            entry += 4;
          }
        }
        const Quad quad = sums[0] + sums[1];
        total += (quad[0] + quad[2]) + (quad[1] + quad[3]);
      }
      rest = total;
    }
    // Most rows of a mesh or a graph are this short, and a loop would cost as much as their terms.
    switch (end - entry) {
      case 7: rest += term(end - 7); [[fallthrough]];
      case 6: rest += term(end - 6); [[fallthrough]];
      case 5: rest += term(end - 5); [[fallthrough]];
      case 4: rest += term(end - 4); [[fallthrough]];
      case 3: rest += term(end - 3); [[fallthrough]];
      case 2: rest += term(end - 2); [[fallthrough]];
      case 1: rest += term(end - 1); [[fallthrough]];
      case 0: break;
      default: __builtin_unreachable();
    }
    p.result[row] = rest;
    entry = end;
  }
}

// result = A @ x.
inline void matvec(const Product& p) {
  const Pool pool = p.pool.sized_for(2.0 * p.matrix.nnz() + 8.0 * p.matrix.rows);
  const auto kernel = p.matrix.indices.bytes == 2 ? multiply_rows<uint16_t> : multiply_rows<int32_t>;
  pool.in_runs(p.matrix, [&](Range rows) { kernel(p, rows); });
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
