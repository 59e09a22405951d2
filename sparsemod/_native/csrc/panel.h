// Copies between a dense operand and a panel: a few of its columns, side by side in each row.
#pragma once

#include "matrix.h"
#include "memory.h"
#include "simd.h"

namespace sparsemod::TYPED {

// A contiguous tensor of shape (batch, rows, width).
template <class Float>
struct Dense {
  Float* data;
  int64_t rows, width;

  Float* at(int64_t item, int64_t row, int64_t column) const {
    return data + (item * rows + row) * width + column;
  }
};

// Some columns of one item, or all columns of several.
struct Panel {
  Range items, columns;

  int64_t width() const { return items.size() * columns.size(); }
};

// `transpose` in parts of squares, for a side that is shorter than a vector.
template <class From, class To>
void transpose_narrow(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int height = std::min<int64_t>(kLanes, rows - i);
      const int width = std::min<int64_t>(kLanes, columns - j);
      const Prefix across(width), down(height);
      Vec square[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) {
        square[k] = k < height ? across.load(from + (i + k) * from_stride + j) : Vec{};
      }
      transpose(square);
      UNROLL for (int k = 0; k < kLanes; ++k) {
        if (k < width) down.store(to + (j + k) * to_stride + i, square[k]);
      }
    }
  }
}

// to[j][i] = from[i][j] for i < rows and j < columns. Squares at the edges overlap their
// neighbours. The inner loop follows the side with the longer stride, which is not in the cache.
template <class From, class To>
void transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const bool has_squares = rows >= kLanes && columns >= kLanes;
  // Only AVX-512 stores a part of a vector as quickly as a whole one.
  if (kVectorBytes == 64 && !has_squares && std::min(rows, columns) >= 4) {
    return transpose_narrow(from, from_stride, to, to_stride, rows, columns);
  }
  const int64_t step = has_squares ? kLanes : 1;
  const auto copy = [&](int64_t i, int64_t j) ALWAYS {
    if (!has_squares) return void(to[j * to_stride + i] = from[i * from_stride + j]);
    i = std::min(i, rows - kLanes), j = std::min(j, columns - kLanes);
    Vec square[kLanes];
    load_transposed(from + i * from_stride + j, from_stride, square);
    UNROLL for (int k = 0; k < kLanes; ++k) store(to + (j + k) * to_stride + i, square[k]);
  };
  if (from_stride > to_stride) {
    for (int64_t i = 0; i < rows; i += step) {
      for (int64_t j = 0; j < columns; j += step) copy(i, j);
    }
  } else {
    for (int64_t j = 0; j < columns; j += step) {
      for (int64_t i = 0; i < rows; i += step) copy(i, j);
    }
  }
}

template <class From, class To>
void copy_rows(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const int64_t last = (columns - 1) / kLanes * kLanes;
  const Prefix tail(columns - last);
  for (int64_t row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    // The hardware does not foresee the jump to the next row of the wider side.
    from_stride > to_stride ? prefetch_run(from + 2 * kRowsAhead * from_stride)
                            : prefetch_run(to + 2 * kRowsAhead * to_stride);
    for (int64_t k = 0; k < last; k += kLanes) store(to + k, load(from + k));
    tail.store(to + last, tail.load(from + last));
  }
}

// `stride` is the panel's width, or that rounded up to whole vectors with zeros.
template <class From, class To>
void pack(Dense<const From> from, Panel panel, Range rows, To* to, int64_t stride) {
  if (panel.width() < stride) {
    for (int64_t row = 1; row <= rows.size(); ++row) store(to + row * stride - kLanes, Vec{});
  }
  const auto source = [&](int64_t i) {
    return from.at(panel.items.begin + i, rows.begin, panel.columns.begin);
  };
  if (from.width == 1) {
    return transpose(source(0), from.rows, to, stride, panel.items.size(), rows.size());
  }
  for (int64_t i = 0, width = panel.columns.size(); i < panel.items.size(); ++i) {
    copy_rows(source(i), from.width, to + i * width, stride, rows.size(), width);
  }
}

template <class From, class To>
void unpack(const From* from, int64_t stride, Dense<To> to, Panel panel, Range rows) {
  const auto target = [&](int64_t i) {
    return to.at(panel.items.begin + i, rows.begin, panel.columns.begin);
  };
  if (to.width == 1) {
    return transpose(from, stride, target(0), to.rows, rows.size(), panel.items.size());
  }
  for (int64_t i = 0, width = panel.columns.size(); i < panel.items.size(); ++i) {
    copy_rows(from + i * width, stride, target(i), to.width, rows.size(), width);
  }
}

}  // namespace sparsemod::TYPED
