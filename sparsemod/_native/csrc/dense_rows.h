// Between the values of some rows and a dense panel of `Real`, for products that a dense kernel
// takes.
#pragma once

#include "expand.h"
#include "parallel.h"

namespace sparsemod::TYPED {

struct DenseRows {
  Pool pool;
  Matrix matrix;
  Range rows;
  Stored* values;
  Real* panel;  // (rows, columns)
};

template <bool IsLast>
void expand_row(const Matrix& matrix, const Stored* values, int64_t row, Real* to) {
  RowReader<IsLast> reader(matrix, values, row);
  const int64_t last = (matrix.columns - 1) / kStep * kStep;
  Vec weights[kAbreast];
  for (int64_t column = 0; column < last; column += kStep) {
    reader.read(column, weights);
    UNROLL for (int v = 0; v < kAbreast; ++v) store(to + column + v * kLanes, weights[v]);
  }
  reader.read(last, weights);
  UNROLL for (int v = 0; v < kAbreast; ++v) {
    const int64_t at = last + v * kLanes, lanes = std::min<int64_t>(kLanes, matrix.columns - at);
    if (lanes > 0) Prefix(lanes).store(to + at, weights[v]);
  }
}

template <class Body>
void each_dense_row(const DenseRows& d, const Body& body) {
  d.pool.sized_for(d.rows.size() * d.matrix.columns).in_parts(d.rows.size(), [&](Range part) {
    for (int64_t i = part.begin; i < part.end; ++i)
      body(d.rows.begin + i, d.panel + i * d.matrix.columns);
  });
}

inline void to_dense_rows(const DenseRows& d) {
  const int64_t first_last = first_last_row(d.matrix);
  each_dense_row(d, [&](int64_t row, Real* to) {
    (row < first_last ? expand_row<false> : expand_row<true>)(d.matrix, d.values, row, to);
  });
}

inline void from_dense_rows(const DenseRows& d) {
  each_dense_row(d, [&](int64_t row, const Real* from) {
#if defined(__AVX512F__)
    if constexpr (!kIsDouble) {
      Stored* to = d.values + d.matrix.pointers[row];
      for (int64_t column = 0; column < d.matrix.columns; column += kLanes) {
        const unsigned mask = load_bytes<uint16_t>(d.matrix.bits(row) + column / 8);
        const int count = __builtin_popcount(mask);
        Prefix(count).store(
            to, Vec(_mm512_maskz_compress_ps(mask, _mm512_maskz_loadu_ps(mask, from + column))));
        to += count;
      }
      return;
    }
#endif
    d.matrix.each_in_row(row,
                         [&](int64_t entry, int64_t column) { d.values[entry] = from[column]; });
  });
}

}  // namespace sparsemod::TYPED
