// Products of a bitmap with many vectors, straight from its bits.
//
// Each entry visits the dense row of its column, and the first-level cache serves twice as many
// visits as the second. So a task keeps a tile of those rows there, for a few words of the bitmap,
// and passes over a block of the matrix's rows before it takes the next. The dense rows of that
// block wait in the second-level cache. The tile is x and the block the sums, or for the transpose
// the other way round.
//
// A convolution comes here with any encoding, since it has to copy its tiles anyway.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "memory.h"
#include "panel.h"
#include "product.h"
#include "unfold.h"

namespace sparsemod::TYPED {

constexpr int kTileVectors = 8 * kAbreast;  // Enough sums to hide the latency of an addition.
static_assert(kTileVectors <= kMostUnfolded);

struct Tile {
  Range rows, words;
  Real *tile, *block;
  int32_t* cursors;  // The next entry of each row, and some spare ones to look ahead.
};

template <int Vectors, bool Transposed, bool IsBitmap>
void multiply_tile(const Product& p, const Tile t) {
  constexpr int64_t kWidth = Vectors * kLanes;
  const Matrix matrix = p.matrix;
  const Stored* const values = p.values;
  const int64_t row_bytes = matrix.row_bytes(), first_column = 64 * t.words.begin;
  const uint8_t* bits = IsBitmap ? matrix.bits(t.rows.begin) + 8 * t.words.begin : nullptr;
  Real* line = t.block;
  for (int64_t i = 0; i < t.rows.size(); ++i, line += kWidth) {
    prefetch_run(values + t.cursors[i + kRowsAhead]);
    int64_t entry = t.cursors[i];
    Vec held[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) held[v] = Transposed ? load(line + v * kLanes) : Vec{};
    const auto visit = [&](Real* dense) ALWAYS {
      const Real value = values[entry++];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec piece = load(dense + v * kLanes);
        if (Transposed) store(dense + v * kLanes, piece + value * held[v]);
        if (!Transposed) held[v] += value * piece;
      }
    };
    if (IsBitmap) {
      __builtin_prefetch(bits + kRowsAhead * row_bytes);
      for (int64_t at = 0; at < t.words.size(); ++at) {
        Real* const first = pinned(t.tile + at * 64 * kWidth);
        for (auto word = load_bytes<uint64_t>(bits + 8 * at); word; word &= word - 1) {
          visit(pinned(first + lowest_bit(word) * kWidth));
        }
      }
      bits += row_bytes;
    } else {
      const int64_t end = matrix.pointers[t.rows.begin + i + 1];
      while (entry < end && matrix.indices[entry] < 64 * t.words.end) {
        visit(pinned(t.tile + (matrix.indices[entry] - first_column) * kWidth));
      }
    }
    t.cursors[i] = entry;
    if (Transposed) continue;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(line + v * kLanes, first_column ? load(line + v * kLanes) + held[v] : held[v]);
    }
  }
}

template <bool Transposed, int... Index>
auto tile_kernel(const Matrix& matrix, int64_t stride, std::integer_sequence<int, Index...>) {
  static constexpr void (*kernels[][sizeof...(Index)])(const Product&, Tile) = {
      {multiply_tile<Index + 1, false, false>...}, {multiply_tile<Index + 1, Transposed, true>...}};
  return kernels[matrix.is_bitmap()][stride / kLanes - 1];
}

// A tile fills the first-level cache, or half of it if it is written to. Where that would leave a
// row next to no entries, it takes more, as far as the second level allows.
inline int64_t words_in_tile(const Matrix& matrix, int64_t stride, bool is_transposed) {
  constexpr int64_t kFirstLevel = 32 << 10;
  const int64_t bytes = 64 * stride * sizeof(Real);
  if (is_transposed) return std::max<int64_t>(1, kFirstLevel / 2 / bytes);
  const int64_t filled = ceil_div(kShortestRun * matrix.rows * matrix.words(), matrix.nnz());
  return std::max({int64_t{1}, kFirstLevel / bytes, std::min(filled, tile_bytes() / bytes)});
}

// Multiplies each tile of `t.words` by `t.rows`, between before(columns) and after(columns).
template <bool Transposed, class Before, class After>
void each_tile(const Product& p, int64_t stride, Tile t, const Before& before, const After& after) {
  constexpr std::make_integer_sequence<int, kTileVectors> widths;
  const auto kernel = tile_kernel<Transposed>(p.matrix, stride, widths);
  const Range words = t.words;
  std::vector<int32_t> cursors(t.rows.size() + kRowsAhead);
  for (int64_t i = 0; i < t.rows.size(); ++i) {
    cursors[i] = p.matrix.first_entry_from_word(t.rows.begin + i, words.begin);
  }
  t.cursors = cursors.data();
  const int64_t tiles = ceil_div(words.size(), words_in_tile(p.matrix, stride, Transposed));
  for (int64_t i = 0; i < tiles; ++i) {
    t.words = words.part(i, tiles);
    const Range columns = p.matrix.columns_of(t.words);
    before(columns), kernel(p, t), after(columns);
  }
}

// The part `share` of the result for one panel: rows of the matrix, or for the transpose words.
template <class Number>
void multiply_panel(const Product& p, bool is_transposed, const Windows* windows, Panel panel,
                    Range share) {
  const Matrix& matrix = p.matrix;
  const int64_t inputs = is_transposed ? matrix.rows : matrix.columns;
  const int64_t outputs = is_transposed ? matrix.columns : matrix.rows;
  const Dense<const Number> x{reinterpret_cast<const Number*>(p.x), inputs, p.width};
  const Range owned = is_transposed ? matrix.columns_of(share) : share;
  const int64_t stride = round_up(panel.width(), kLanes);
  const int64_t tile_size = words_in_tile(matrix, stride, is_transposed) * 64 * stride;
  const int64_t blocks = ceil_div(inputs * stride * sizeof(Real), tile_bytes() / 2);
  const int64_t block_rows = is_transposed ? ceil_div(inputs, blocks) : 0;
  const Scratch<Real> scratch(tile_size + (owned.size() + block_rows) * stride);
  Real *const tile = scratch.data(), *const sums = tile + tile_size;

  if (is_transposed) {
    Real* const block = sums + owned.size() * stride;
    std::fill(sums, block, 0);
    const auto clear = [&](Range columns) { std::fill_n(tile, columns.size() * stride, 0); };
    const auto add_up = [&](Range columns) {
      Real* const to = sums + (columns.begin - owned.begin) * stride;
      for (int64_t at = 0; at < columns.size() * stride; at += kLanes) {
        store(to + at, load(to + at) + load(tile + at));
      }
    };
    for (int64_t i = 0; i < blocks; ++i) {
      const Range rows = Range{0, inputs}.part(i, blocks);
      pack(x, panel, rows, block, stride);
      each_tile<true>(p, stride, {rows, share, tile, block}, clear, add_up);
    }
  } else {
    std::optional<Unfolding> images;
    if (windows) images.emplace(*windows, inputs, panel);
    const auto fill = [&](Range columns) {
      images ? images->unfold(x.data, columns, tile) : pack(x, panel, columns, tile, stride);
    };
    each_tile<false>(p, stride, {share, {0, matrix.words()}, tile, sums}, fill, [](Range) {});
  }
  const Dense<Number> result{reinterpret_cast<Number*>(p.result), outputs, p.width};
  unpack(sums, stride, result, panel, owned);
}

// With `windows`, x is the unfolded form of the images that it points to.
inline void multiply_in_tiles(const BitmapProduct& arguments, const Windows* windows) {
  constexpr int64_t kWidest = kTileVectors * kLanes;
  const Product& p = arguments.product;
  const bool is_transposed = arguments.is_transposed, is_wide = arguments.is_wide;
  const Matrix& matrix = p.matrix;
  const int64_t tokens = p.batch * p.width, outputs = is_transposed ? matrix.columns : matrix.rows;
  const Pool pool = p.pool.sized_for((matrix.nnz() + outputs) * (3.0 + ceil_div(tokens, kLanes)));

  // A panel takes several narrow items, or a part of a wide one.
  const int64_t groups = ceil_div(p.batch, std::max<int64_t>(1, kWidest / p.width));
  const int64_t parts = ceil_div(p.width, kWidest), panels = groups * parts;
  // Each share copies x again, so there are as few as the cache and the threads allow.
  int64_t shares = ceil_div(outputs * std::min(kWidest, tokens) * sizeof(Real), tile_bytes());
  while (shares * panels < 4 * pool.threads && shares * panels % pool.threads) ++shares;

  prefer_huge_pages(p.result, tokens * outputs * (is_wide ? sizeof(Real) : sizeof(Stored)));
  const auto kernel = is_wide ? multiply_panel<Real> : multiply_panel<Stored>;
  pool.run(shares * panels, [&](int64_t i) {
    const Range items = Range{0, p.batch}.part(i % groups, groups, p.width == 1 ? kLanes : 1);
    const Range columns = Range{0, p.width}.part(i / groups % parts, parts, kLanes);
    const Range share = is_transposed ? Range{0, matrix.words()}.part(i / panels, shares)
                                      : matrix.rows_of_part(i / panels, shares);
    if (share.size()) kernel(p, is_transposed, windows, {items, columns}, share);
  });
}

inline void tiles(const BitmapProduct& arguments) { multiply_in_tiles(arguments, nullptr); }

}  // namespace sparsemod::TYPED
