// Products of a bitmap with a few vectors, as a language model takes them when it generates.
//
// Memory sets their pace, so they read nothing but the values and a bit for each position. A few
// rows at a time are expanded in registers and used for a few tokens, as a dense kernel would.
#pragma once

#include "expand.h"
#include "memory.h"
#include "panel.h"
#include "product.h"

namespace sparsemod::TYPED {

constexpr int kTokens = 4, kRows = kRegisters / 8;
constexpr int kSpan = std::max<int>(kStep, kCacheLine / sizeof(Stored));  // For each prefetch.
// So many terms are added in `Real`, and those sums in double.
constexpr int64_t kLongestSum = 256;

// Both operands by token, in `Real`, with rows of whole vectors.
struct Tokens {
  const Matrix& matrix;
  const Stored* values;
  int64_t count, x_stride, y_stride;
  const Real* x;
  Real* y;
};

// Works on `Rows` rows, `step` apart, and `Count` tokens from `token` on.
template <bool Transposed, int Rows, int Count, bool IsLast>
void multiply_block(const Tokens& tokens, int64_t row, int64_t step, int64_t token) {
  const Tokens t = tokens;  // A copy, which no store can alias.
  RowReader<IsLast> readers[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) readers[r] = {t.matrix, t.values, row + r * step};
  const Real* const x = t.x + token * t.x_stride;
  Real* const y = t.y + token * t.y_stride;

  UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(readers[r].bits + 4 * kCacheLine);

  double totals[Rows * Count] = {};
  for (int64_t column = 0; column < t.matrix.columns;) {
    Vec held[Rows][Count];  // The sums, or for the transpose the factors.
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int k = 0; k < Count; ++k) held[r][k] =
          Vec{} + (Transposed ? x[k * t.x_stride + row + r * step] : 0);
    }
    // Fewer than four sums would wait for each other's additions, so every other step has its own.
    constexpr bool kTakesTurns = !Transposed && Rows * Count < 4;
    Vec others[Rows][Count] = {};
    const int64_t end =
        Transposed ? t.matrix.columns : std::min(column + kLongestSum * kLanes, t.matrix.columns);
    for (; column < end; column += kSpan) {
      UNROLL for (int i = 0; i < kSpan; i += kStep) {
        Vec weights[Rows][kAbreast];
        UNROLL for (int r = 0; r < Rows; ++r) readers[r].read(i, weights[r]);
        UNROLL for (int k = 0; k < Count; ++k) {
          UNROLL for (int v = 0; v < kAbreast; ++v) {
            const int64_t at = column + i + v * kLanes;
            Vec piece = load(Transposed ? y + k * t.y_stride + at : x + k * t.x_stride + at);
            UNROLL for (int r = 0; r < Rows; ++r) {
              Vec& own = kTakesTurns && i / kStep % 2 ? others[r][k] : held[r][k];
              if (Transposed) piece += weights[r][v] * own;
              if (!Transposed) own = in_turn(own + weights[r][v] * piece);
            }
            if (Transposed) store(y + k * t.y_stride + at, piece);
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) readers[r].move_on(kSpan);
    }
    if (Transposed) return;
    // Summing `held` itself makes GCC keep it in memory throughout.
    Real lanes[Rows * Count][kLanes];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int k = 0; k < Count; ++k) {
        store(lanes[r * Count + k], kTakesTurns ? held[r][k] + others[r][k] : held[r][k]);
      }
    }
    asm volatile("" : : "r"(lanes) : "memory");
    for (int i = 0; i < Rows * Count; ++i) totals[i] += sum(load(lanes[i]));
  }
  for (int i = 0; i < Rows * Count; ++i) {
    y[i % Count * t.y_stride + row + i / Count * step] = Real(totals[i]);
  }
}

template <bool Transposed>
void multiply_tokens(const Tokens& t, Range rows, int64_t first_last) {
  using Kernel = void (*)(const Tokens&, int64_t, int64_t, int64_t);
  static constexpr Kernel kernels[kTokens] = {
      multiply_block<Transposed, kRows, 1, false>, multiply_block<Transposed, kRows, 2, false>,
      multiply_block<Transposed, kRows, 3, false>, multiply_block<Transposed, kRows, 4, false>};
  // The rows of a block lie far apart, so that each reader goes on where it stopped.
  const int64_t step = std::max<int64_t>(0, std::min(rows.end, first_last) - rows.begin) / kRows;
  for (int64_t row = rows.begin; row < rows.begin + step; ++row) {
    for (int64_t token = 0; token < t.count; token += kTokens) {
      kernels[std::min<int64_t>(kTokens, t.count - token) - 1](t, row, step, token);
    }
  }
  for (int64_t row = rows.begin + kRows * step; row < rows.end; ++row) {
    for (int64_t token = 0; token < t.count; ++token)
      multiply_block<Transposed, 1, 1, true>(t, row, 0, token);
  }
}

// An absent entry has to stay zero against inf and NaN, so with those only the stored ones count.
inline void multiply_entries(const Tokens& t, Range rows, bool is_transposed) {
  for (int64_t token = 0; token < t.count; ++token) {
    const Real* const x = t.x + token * t.x_stride;
    Real* const y = t.y + token * t.y_stride;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      double total = 0;
      t.matrix.each_in_row(row, [&](int64_t entry, int64_t column) {
        const Real value = t.values[entry];
        if (is_transposed) y[column] += value * x[row];
        if (!is_transposed) total += value * x[column];
      });
      if (!is_transposed) y[row] = Real(total);
    }
  }
}

template <class Number>
void few_tokens_of(const Product& p, bool is_transposed) {
  const Matrix& matrix = p.matrix;
  const int64_t count = p.batch * p.width, first_last = first_last_row(matrix);
  const int64_t inputs = is_transposed ? matrix.rows : matrix.columns;
  const int64_t outputs = is_transposed ? matrix.columns : matrix.rows;
  const Pool pool = p.pool.sized_for(1.0 * matrix.rows * matrix.columns / kLanes * (3 + count));
  // One more cache line between tokens keeps them out of each other's cache sets.
  const int64_t x_stride = round_up(inputs, 32) + 16, y_stride = round_up(outputs, 32) + 16;

  // The transpose adds into all outputs from every row, so each part has outputs of its own.
  const int64_t sums = is_transposed ? std::clamp<int64_t>(inputs / 16, 1, pool.threads) : 1;
  const int64_t y_size = count * y_stride;
  const Scratch<Real> scratch(count * x_stride + sums * y_size);
  const Buffer<double> totals(is_transposed ? sums * y_size : 0);
  Real *const x = scratch.data(), *const y = x + count * x_stride;
  const auto* const source = reinterpret_cast<const Number*>(p.x);
  p.width == 1 ? copy_rows(source, inputs, x, x_stride, count, inputs)
               : transpose(source, count, x, x_stride, inputs, count);
  Vec zeros{};
  for (int64_t token = 0; token < count; ++token) {
    std::fill(x + token * x_stride + inputs, x + (token + 1) * x_stride, 0);
    for (int64_t i = 0; i < inputs; i += kLanes) zeros += load(x + token * x_stride + i) * 0;
  }
  const bool is_finite = sum(zeros) == 0;

  const int64_t parts = is_transposed ? sums : std::min(pool.fine_tasks(), 2 * pool.threads);
  pool.run(parts, [&](int64_t i) {
    const Tokens t{matrix, p.values, count, x_stride, y_stride, x, y + is_transposed * i * y_size};
    const Range rows = Range{0, matrix.rows}.part(i, parts, kRows);
    if (!is_transposed) {
      return is_finite ? multiply_tokens<false>(t, rows, first_last)
                       : multiply_entries(t, rows, false);
    }
    double* const total = totals.data() + i * y_size;
    std::fill_n(total, y_size, 0.0);
    std::fill_n(t.y, y_size, 0);
    for (int64_t row = rows.begin; row < rows.end; row += kLongestSum) {
      const Range run{row, std::min(row + kLongestSum, rows.end)};
      is_finite ? multiply_tokens<true>(t, run, first_last) : multiply_entries(t, run, true);
      for (int64_t at = 0; at < y_size; ++at) total[at] += t.y[at], t.y[at] = 0;
    }
  });

  if (is_transposed) {
    double* const total = totals.data();
    for (int64_t part = 1; part < sums; ++part) {
      for (int64_t at = 0; at < y_size; ++at) total[at] += total[part * y_size + at];
    }
    std::copy_n(total, y_size, y);
  }
  auto* const result = reinterpret_cast<Number*>(p.result);
  p.width == 1 ? copy_rows(y, y_stride, result, outputs, count, outputs)
               : transpose(y, y_stride, result, count, count, outputs);
}

// The batch or the width is 1.
inline void few_tokens(const BitmapProduct& arguments) {
  const auto kernel = arguments.is_wide ? few_tokens_of<Real> : few_tokens_of<Stored>;
  kernel(arguments.product, arguments.is_transposed);
}

}  // namespace sparsemod::TYPED
