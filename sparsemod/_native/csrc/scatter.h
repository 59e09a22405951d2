// The backward pass for a narrow x, in the matrix's own order.
//
// Sweeping the transpose means fetching each value, and storing each dot, at a scattered position.
// For few dense columns that costs more than the arithmetic. Here a task owns some columns of the
// matrix instead, keeps their rows of the result in its cache a tile at a time, and adds into them.
#pragma once

#include <utility>

#include "fold.h"
#include "matrix.h"
#include "memory.h"
#include "product.h"
#include "simd.h"

namespace sparsemod::TYPED {

constexpr int kMaxVectors = 4 * kAbreast;

inline int64_t tiles_per_task(int64_t columns, int64_t width, int64_t tasks) {
  const int64_t room =
      cache_bytes() * 7 / 8;  // Each tile is one more pass over x and the pointers.
  return ceil_div(columns * 2 * round_up(width, kLanes) * sizeof(Real), tasks * room);
}

template <int Vectors, bool Dots>
void scatter_tile(const Product p, Range tile, Real* slots, int32_t* cursors) {
  // A column's slot holds its row of sums, then its row of the partner.
  constexpr int64_t kRow = Vectors * kLanes, kSlot = (Dots ? 2 : 1) * kRow;
  const auto slot_of = [&](int64_t column) ALWAYS { return slots + (column - tile.begin) * kSlot; };
  const RowOf<Vectors> narrow(p.width);
  const Columns indices = p.matrix.indices;
  const bool prefetches = p.matrix.nnz() * int64_t{sizeof(Stored)} > tile_bytes();

  for (int64_t column = tile.begin; column < tile.end; ++column) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Real* const at = slot_of(column) + v * kLanes;
      store(at, Vec{});
      if (Dots) store(at + kRow, narrow.load(p.partner + column * p.width, v));
    }
  }

  for (int64_t row = 0; row < p.matrix.rows; ++row) {
    if (prefetches && row + kRowsAhead < p.matrix.rows) {
      prefetch_run(indices.address(cursors[row + kRowsAhead]));
      prefetch_run(p.values + cursors[row + kRowsAhead]);
      if (Dots) prefetch_run(p.dots + cursors[row + kRowsAhead]);
    }
    Vec x[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) x[v] = narrow.load(p.x + row * p.width, v);

    const auto visit = [&](int64_t entry) ALWAYS {
      Real* const slot = pinned(slot_of(indices[entry]));
      const Real value = p.values[entry];
      Vec dot{};
      UNROLL for (int v = 0; v < Vectors; ++v) {
        store(slot + v * kLanes, load(slot + v * kLanes) + value * x[v]);
        if (Dots) dot += load(slot + kRow + v * kLanes) * x[v];
      }
      return dot;
    };
    const int64_t row_end = p.matrix.pointers[row + 1];
    const auto is_due = [&](int64_t at) ALWAYS { return at < row_end && indices[at] < tile.end; };

    int64_t entry = cursors[row];
    for (; is_due(entry + 3); entry += 4) {
      Vec spread[4];
      UNROLL for (int i = 0; i < 4; ++i) spread[i] = visit(entry + i);
      if (!Dots) continue;
      const Quad dots = sum_each(spread);
      UNROLL for (int i = 0; i < 4; ++i) p.dots[entry + i] = dots[i];
    }
    for (; is_due(entry); ++entry) {
      const Vec spread = visit(entry);
      if (Dots) p.dots[entry] = sum(spread);
    }
    cursors[row] = entry;
  }

  for (int64_t column = tile.begin; column < tile.end; ++column) {
    Vec sums[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = load(slot_of(column) + v * kLanes);
    narrow.store(p.result + column * p.width, sums);
  }
}

template <bool Dots, int... Index>
auto kernel_for(int64_t width, std::integer_sequence<int, Index...>) {
  static constexpr decltype(&scatter_tile<1, Dots>) kernels[] = {scatter_tile<Index + 1, Dots>...};
  return kernels[(width - 1) / kLanes];
}

inline void scatter_columns(const Product& p, Range columns, int64_t tiles) {
  const Matrix& matrix = p.matrix;
  const Buffer<int32_t> cursors(matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    cursors.data()[row] = matrix.first_entry_from(row, columns.begin);
  }
  constexpr std::make_integer_sequence<int, kMaxVectors> widths;
  const auto kernel =
      p.dots ? kernel_for<true>(p.width, widths) : kernel_for<false>(p.width, widths);
  const Scratch<Real> slots(ceil_div(columns.size(), tiles) * 2 * round_up(p.width, kLanes));
  for (int64_t i = 0; i < tiles; ++i)
    kernel(p, columns.part(i, tiles), slots.data(), cursors.data());
}

// Whether `scatter` takes this width, and is likely to beat a sweep of the transpose.
struct Question {
  Pool pool;
  int64_t rows, columns, nnz, width;
  bool* answer;
};

inline void scatter_suits(const Question& q) {
  const int64_t tiles = q.pool.threads * tiles_per_task(q.columns, q.width, q.pool.threads);
  *q.answer = q.width <= kMaxVectors * kLanes && q.nnz / tiles >= kShortestRun * q.rows;
}

// result = A.T @ x, and dots = x @ partner.T at A's entries.
inline void scatter(const Product& p) {
  if (p.batch > 1) return run_folded(p, true, scatter);
  const Pool pool = p.pool.sized_for(6.0 * p.matrix.nnz() * ceil_div(p.width, kLanes));
  const int64_t tiles = tiles_per_task(p.matrix.columns, p.width, pool.threads);
  prefer_huge_pages(p.result, p.matrix.columns * p.width * sizeof(Stored));
  prefer_huge_pages(p.dots, p.matrix.nnz() * sizeof(Stored));
  pool.run(pool.threads, [&](int64_t i) {
    scatter_columns(p, Range{0, p.matrix.columns}.part(i, pool.threads), tiles);
  });
}

}  // namespace sparsemod::TYPED
