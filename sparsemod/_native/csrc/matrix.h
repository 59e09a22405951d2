// The sparse operand, and ways to share out its rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace sparsemod {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Of a word that has any.
inline uint64_t lowest_bit(uint64_t word) { return unsigned(__builtin_ctzll(word)); }

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }

  // One of `parts` nearly equal parts, cut at multiples of `granule`.
  Range part(int64_t index, int64_t parts, int64_t granule = 1) const {
    const auto cut = [&](int64_t at) {
      return std::min(end, begin + ceil_div(ceil_div(size(), granule) * at, parts) * granule);
    };
    return {cut(index), cut(index + 1)};
  }
};

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Columns and bitmaps are read as words.");

// The column of each entry, in 16 or 32 bits. One more follows the last of the narrow ones, so that
// both can be read as 32 bits, without a branch or a second copy of each kernel.
struct Columns {
  const char* data;
  int64_t bytes;

  const void* address(int64_t entry) const { return data + entry * bytes; }

  int64_t operator[](int64_t entry) const {
    uint32_t word;
    std::memcpy(&word, address(entry), sizeof word);
    return word & (bytes == 2 ? 0xffff : ~0u);
  }

  // The same for the hottest loops, which are compiled for each `Column`; void if they are not.
  template <class Column>
  int64_t at(int64_t entry) const {
    if constexpr (std::is_void_v<Column>) {
      return (*this)[entry];
    } else {
      return reinterpret_cast<const Column*>(data)[entry];
    }
  }
};

// A matrix with at least one entry. Python has validated the indices: columns are in range, and
// rise within a row. A bitmap has one bit for each position, in rows of whole 64-bit words.
struct Matrix {
  int64_t rows, columns;
  const int32_t* pointers;
  Columns indices;  // With `bytes` 0, `data` is a bitmap.

  int64_t nnz() const { return pointers[rows]; }
  bool is_bitmap() const { return !indices.bytes; }
  int64_t words() const { return ceil_div(columns, 64); }
  int64_t row_bytes() const { return 8 * words(); }
  Range columns_of(Range words) const {
    return {64 * words.begin, std::min(64 * words.end, columns)};
  }
  const uint8_t* bits(int64_t row) const {
    return reinterpret_cast<const uint8_t*>(indices.data) + row * row_bytes();
  }
  uint64_t word(int64_t row, int64_t at) const {
    uint64_t found;
    std::memcpy(&found, bits(row) + 8 * at, sizeof found);
    return found;
  }

  // Calls visit(entry, column) for each entry of `row`, in either encoding.
  template <class Visit>
  void each_in_row(int64_t row, const Visit& visit) const {
    int64_t entry = pointers[row];
    const int64_t end = pointers[row + 1];
    if (!is_bitmap()) {
      for (; entry < end; ++entry) visit(entry, indices[entry]);
      return;
    }
    const Matrix copy = *this;  // Which no store can alias.
    for (int64_t at = 0; entry < end; ++at) {
      for (uint64_t left = copy.word(row, at); left; left &= left - 1) {
        visit(entry++, 64 * at + lowest_bit(left));
      }
    }
  }

  // The first entry of `row` in `column` or after it.
  int64_t first_entry_from(int64_t row, int64_t column) const {
    int64_t low = pointers[row], high = column ? pointers[row + 1] : low;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      indices[middle] < column ? low = middle + 1 : high = middle;
    }
    return low;
  }

  // The same from the word `first` of a bitmap on; with 0, for any encoding.
  int64_t first_entry_from_word(int64_t row, int64_t first) const {
    int64_t entry = pointers[row];
    for (int64_t at = 0; at < first; ++at) entry += __builtin_popcountll(word(row, at));
    return entry;
  }

  // One of `parts` runs of rows that cost about the same, however skewed their lengths are.
  Range rows_of_part(int64_t index, int64_t parts) const {
    constexpr int64_t kRowCost = 4;  // in entries
    const auto cut = [&](int64_t at) {
      const int64_t cost = (nnz() + kRowCost * rows) * at / parts;
      const auto is_before = [&](const int32_t& p) {
        return p + kRowCost * (&p - pointers) < cost;
      };
      return std::partition_point(pointers, pointers + rows, is_before) - pointers;
    };
    return {cut(index), cut(index + 1)};
  }
};

}  // namespace sparsemod
