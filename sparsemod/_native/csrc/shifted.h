// A product in which each column of the matrix stands for a run of x that may start anywhere.
//
// That is a convolution without an unfolded input: the taps of one channel are the same run of
// its padded image, shifted. As in `sweep`, each entry (r, c) loads its run once, for
//   the product   result[r] += value * x[starts[c] ...]
//   the dots      dots[entry] += partner[r] . x[starts[c] ...]
#pragma once

#include "memory.h"
#include "parallel.h"
#include "simd.h"

namespace sparsemod::TYPED {

// Null `values` and `result` skip the product, and null `partner` and `dots` skip the dots.
struct Shifted {
  Pool pool;
  Matrix matrix;
  const int64_t* starts;
  int64_t width;         // Of a run, in whole cache lines.
  int64_t stride;        // Between the rows of `result` and of `partner`.
  int64_t tile_columns;  // So many have their runs of one panel in the first-level cache.
  const Real *x, *values;
  Real* result;
  const Real* partner;
  double* dots;  // Each gets a term from every panel of every image.
};

// The entries of `rows` from their `cursors` to the end of `tile`, for a panel of `Vectors`.
template <int Vectors, bool Product, bool Dots>
void sweep_shifted(const Shifted s, Range rows, Range tile, int64_t first, int32_t* cursors) {
  const Real* const x = s.x + first;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t at = row * s.stride + first, row_end = s.matrix.pointers[row + 1];
    Vec sums[Vectors], partner[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[v] = Product && tile.begin ? load(s.result + at + v * kLanes) : Vec{};
      partner[v] = Dots ? load(s.partner + at + v * kLanes) : Vec{};
    }
    int64_t entry = cursors[row - rows.begin];
    for (; entry < row_end && s.matrix.indices[entry] < tile.end; ++entry) {
      const Real* const run = pinned(x + s.starts[s.matrix.indices[entry]]);
      const Real value = Product ? s.values[entry] : 0;
      Vec dots[2] = {};
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec piece = pinned(load(run + v * kLanes));
        if (Product) sums[v] += value * piece;
        if (Dots) dots[v % 2] = v < 2 ? partner[v] * piece : dots[v % 2] + partner[v] * piece;
      }
      if (Dots) s.dots[entry] += sum(dots[0] + dots[1]);
    }
    cursors[row - rows.begin] = entry;
    if (!Product) continue;
    UNROLL for (int v = 0; v < Vectors; ++v) store(s.result + at + v * kLanes, sums[v]);
  }
}

// Panels of `Vectors` from `first` on, and then narrower ones for the rest.
template <int Vectors, bool Product, bool Dots>
void sweep_panels(const Shifted& s, Range rows, int64_t first, int32_t* cursors) {
  for (; first + Vectors * kLanes <= s.width; first += Vectors * kLanes) {
    std::copy_n(s.matrix.pointers + rows.begin, rows.size(), cursors);
    for (int64_t column = 0; column < s.matrix.columns; column += s.tile_columns) {
      const Range tile{column, column + s.tile_columns};
      sweep_shifted<Vectors, Product, Dots>(s, rows, tile, first, cursors);
    }
  }
  if constexpr (Vectors > 1) sweep_panels<Vectors / 2, Product, Dots>(s, rows, first, cursors);
}

inline void sweep_runs(const Shifted& s) {
  constexpr int kForOne = 8, kForBoth = kRegisters / 4;
  const auto sweep = !s.dots     ? sweep_panels<kForOne, true, false>
                     : !s.values ? sweep_panels<kForOne, false, true>
                                 : sweep_panels<kForBoth, true, true>;
  const Pool pool = s.pool.sized_for(2.0 * (s.matrix.nnz() + s.matrix.rows) * s.width / kLanes);
  pool.run(pool.threads, [&](int64_t part) {
    const Range rows = s.matrix.rows_of_part(part, pool.threads);
    sweep(s, rows, 0, Scratch<int32_t>(rows.size()).data());
  });
}

}  // namespace sparsemod::TYPED
