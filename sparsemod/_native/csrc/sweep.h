// The inner loop of matrix products: one pass over some rows, for one panel of dense columns.
//
// Each entry (r, c) loads row c of the dense operand x once, and uses it for either or both of
//   the product   result[r] += value * x[c]
//   the dots      dots[entry] = partner[r] . x[c]
// Over the transpose, with the gradient for x, those are the two halves of the backward pass.
#pragma once

#include <utility>

#include "matrix.h"
#include "memory.h"
#include "simd.h"

namespace sparsemod::TYPED {

// The widest panels, in numbers. A packed one keeps its sums and its partner's row in registers.
// In place, each further pass over a row of x costs more than some spills do.
constexpr int kWidestPacked = 4 * kAbreast * kLanes, kWidestInPlace = 8 * kLanes;

// Rows of numbers, `stride` apart, of which `data` is row number `first`.
template <class Float>
struct Rows {
  Float* data;
  int64_t stride, first;

  Float* operator[](int64_t row) const { return data + (row - first) * stride; }
};

// `Number` is the type of the dense operands: `Real` once they are packed.
template <class Number>
struct Sweep {
  Matrix matrix;
  const Stored* values;  // Null for no product.
  Real* dots;            // Null for no dots.
  bool adds_to_dots;

  Range rows;
  int width;
  Rows<const Number> x, partner;
  Rows<Number> result;
  bool prefetches;  // Rows of x, all of which must then be there.

  // Either x is read in place ...
  const int32_t* order;  // Where each entry's value and dot are; null if at its own position.

  // ... or it is a packed tile, with rows of whole vectors that end in zeros. Only entries in its
  // columns count. Several tiles come in order, and `cursors` holds each row's next entry.
  Range tile;
  int32_t* cursors;
};

template <int Vectors, bool Packed, bool Product, bool Dots, class Column, class Number>
void sweep(const Sweep<Number>& job) {
  constexpr int kEntriesAhead = Vectors > 2 ? 8 : 16, kPackedAhead = 16;

  const Sweep<Number> s = job;  // A copy, which no store can alias.
  const Columns indices = s.matrix.indices;
  const int64_t last_entry = s.matrix.nnz() - 1;
  const bool resumes = Packed && s.tile.begin > 0;
  const bool may_spill = !resumes && s.result.stride == s.width;
  const RowOf<Vectors> narrow(s.width);
  // The end of each loop is a branch that is hard to guess, so short rows get only one.
  const bool goes_in_fours = Packed && (Dots || last_entry >= kShortestRun * s.matrix.rows);

  const auto position = [&](int64_t at) -> int64_t {
    return Packed || !s.order ? at : s.order[at];
  };
  const auto record = [&](int64_t at, Real dot) ALWAYS {
    Real& slot = s.dots[position(at)];
    slot = s.adds_to_dots ? slot + dot : dot;
  };
  const auto row_of_x = [&](int64_t at) ALWAYS {
    return Packed ? s.x.data + (indices.at<Column>(at) - s.x.first) * (Vectors * kLanes)
                  : s.x.data + indices[at] * s.x.stride;
  };
  const auto prefetch = [&](int64_t at) ALWAYS {
    const Number* x = row_of_x(at);
    UNROLL for (int k = 0; k < Vectors * kLanes; k += kCacheLine / sizeof(Number)) {
      __builtin_prefetch(x + k);
    }
    if (Packed) return;
    __builtin_prefetch(x + s.width - 1);
    if (Product && s.order) __builtin_prefetch(s.values + s.order[at]);
    if (Dots && s.order) __builtin_prefetch(s.dots + s.order[at]);
  };

  for (int64_t row = s.rows.begin; row < s.rows.end; ++row) {
    int32_t* const cursor = Packed && s.cursors ? s.cursors + (row - s.rows.begin) : nullptr;
    int64_t entry = cursor ? *cursor : s.matrix.pointers[row];
    const int64_t row_end = s.matrix.pointers[row + 1];
    if (cursor && row + kRowsAhead < s.rows.end) {
      prefetch_run(indices.address(cursor[kRowsAhead]));
      if (Product) prefetch_run(s.values + cursor[kRowsAhead]);
      if (Dots) prefetch_run(s.dots + cursor[kRowsAhead]);
    }

    Vec sums[Vectors], partner[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[v] = Product && resumes ? narrow.load(s.result[row], v) : Vec{};
      partner[v] = Dots ? narrow.load(s.partner[row], v) : Vec{};
    }

    // Adds an entry's term to the sums, and returns its dot, still spread over the lanes.
    const auto visit = [&](int64_t at) ALWAYS {
      if (!Packed && s.prefetches) prefetch(std::min(at + kEntriesAhead, last_entry));
      const Number* x = pinned(row_of_x(at));
      const Real value = Product ? Real(s.values[position(at)]) : 0;
      Vec dot{};
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Vec piece = Packed ? load(x + v * kLanes) : narrow.load(x, v);
        if (Product && Dots) piece = pinned(piece);
        if (Product) sums[v] += value * piece;
        if (Dots) dot = v ? dot + partner[v] * piece : partner[v] * piece;
      }
      return dot;
    };
    const auto is_due = [&](int64_t at) ALWAYS {
      return at < row_end && (!Packed || indices.at<Column>(at) < s.tile.end);
    };

    if (goes_in_fours) {
      for (; is_due(entry + 3); entry += 4) {
        if (s.prefetches && entry + kPackedAhead + 3 <= last_entry) {
          UNROLL for (int i = 0; i < 4; ++i) prefetch(entry + kPackedAhead + i);
        }
        Vec spread[4];
        UNROLL for (int i = 0; i < 4; ++i) spread[i] = visit(entry + i);
        if (!Dots) continue;
        const Quad dots = sum_each(spread);
        store(s.dots + entry, s.adds_to_dots ? load_bytes<Quad>(s.dots + entry) + dots : dots);
      }
    }
    for (; is_due(entry); ++entry) {
      const Vec spread = visit(entry);
      if (Dots) record(entry, sum(spread));
    }

    if (cursor) *cursor = entry;
    if (!Product) continue;
    // A partial store is slow. Whole vectors may spill into rows that this sweep has yet to write.
    if (may_spill && (s.rows.end - row) * s.width >= Vectors * kLanes) {
      UNROLL for (int v = 0; v < Vectors; ++v) store(s.result[row] + v * kLanes, sums[v]);
    } else {
      narrow.store(s.result[row], sums);
    }
  }
}

template <bool Packed, bool Product, bool Dots, class Number, int... Index>
void sweep_by_width(const Sweep<Number>& job, std::integer_sequence<int, Index...>) {
  // In place, memory sets the pace, and one kernel reads columns of both sizes.
  using Narrow = std::conditional_t<Packed, uint16_t, void>;
  using Wide = std::conditional_t<Packed, int32_t, void>;
  static constexpr void (*kernels[][sizeof...(Index)])(const Sweep<Number>&) = {
      {sweep<Index + 1, Packed, Product, Dots, Narrow>...},
      {sweep<Index + 1, Packed, Product, Dots, Wide>...}};
  kernels[job.matrix.indices.bytes == 4][(job.width - 1) / kLanes](job);
}

// Runs the instance of `sweep` that fits the job.
template <bool Packed, class Number>
void run_sweep(const Sweep<Number>& job) {
  constexpr std::make_integer_sequence<int, (Packed ? kWidestPacked : kWidestInPlace) / kLanes>
      widths;
  if (!job.dots) return sweep_by_width<Packed, true, false>(job, widths);
  if (!job.values) return sweep_by_width<Packed, false, true>(job, widths);
  sweep_by_width<Packed, true, true>(job, widths);
}

}  // namespace sparsemod::TYPED
