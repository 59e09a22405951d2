// The values of a product of two sparse matrices, C = A @ B, whose pattern is known.
//
// The sum of a[i, k] * b[k, j] * c[i, j] is linear in each of the three. Its derivative for c is
// the product, and those for a and b are the product's gradients, so one loop serves all.
#pragma once

#include "memory.h"
#include "parallel.h"
#include "types.h"

namespace sparsemod::TYPED {

struct SparseProduct {
  Pool pool;
  Matrix a, b, c;
  int64_t wanted;  // 0, 1 or 2: whose values to compute from those of the other two.
  Stored* values[3];
};

// `row` holds row i of C by column: its sums, or its values. `sums_of_b` is for `Wanted` 1.
template <int Wanted>
void contract_rows(const SparseProduct p, Range rows, double* row, double* sums_of_b) {
  Stored *const a = p.values[0], *const b = p.values[1], *const c = p.values[2];
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    p.c.each_in_row(i, [&](int64_t ij, int64_t j) { row[j] = Wanted == 2 ? 0 : Real(c[ij]); });
    p.a.each_in_row(i, [&](int64_t ik, int64_t k) {
      const double factor = Wanted == 0 ? 0 : Real(a[ik]);
      double total = 0;
      p.b.each_in_row(k, [&](int64_t kj, int64_t j) {
        if (Wanted == 0) total += Real(b[kj]) * row[j];
        if (Wanted == 1) sums_of_b[kj] += factor * row[j];
        if (Wanted == 2) row[j] += factor * Real(b[kj]);
      });
      if (Wanted == 0) a[ik] = Real(total);
    });
    if (Wanted == 2) p.c.each_in_row(i, [&](int64_t ij, int64_t j) { c[ij] = Real(row[j]); });
  }
}

inline void sparse_product(const SparseProduct& p) {
  if (p.wanted != 1) {
    const auto kernel = p.wanted == 0 ? contract_rows<0> : contract_rows<2>;
    prefer_huge_pages(p.values[2], p.wanted == 2 ? p.c.nnz() * sizeof(Stored) : 0);
    p.pool.sized_for(8.0 * p.c.nnz()).in_runs(p.c, [&](Range rows) {
      kernel(p, rows, Scratch<double>(p.c.columns).data(), nullptr);
    });
    return;
  }
  // Every row adds to all of B, so threads would need a copy of it each.
  const Buffer<double> sums(p.b.nnz());
  std::fill_n(sums.data(), p.b.nnz(), 0.0);
  contract_rows<1>(p, {0, p.c.rows}, Scratch<double>(p.c.columns).data(), sums.data());
  for (int64_t entry = 0; entry < p.b.nnz(); ++entry) p.values[1][entry] = Real(sums.data()[entry]);
}

}  // namespace sparsemod::TYPED
