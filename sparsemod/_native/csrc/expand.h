// From the stored values of a bitmap's row to whole vectors, with zeros where a bit is clear.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace sparsemod::TYPED {

constexpr unsigned kAllLanes = (1u << kLanes) - 1;

#if !defined(__AVX512F__)
// For each mask: which packed lane goes into each lane, in 32-bit words, or -1 for none.
struct Expansions {
  static constexpr int kWords = kVectorBytes / 4, kPerLane = kWords / kLanes;

  constexpr Expansions() : picks{} {
    for (unsigned mask = 0; mask <= kAllLanes; ++mask) {
      for (int word = 0, taken = 0; word < kWords; ++word) {
        picks[mask][word] = mask >> word / kPerLane & 1 ? taken++ : -1;
      }
    }
  }

  alignas(kVectorBytes) int32_t picks[kAllLanes + 1][kWords];
};

inline constexpr Expansions kExpansions;
#endif

INLINE Vec expanded(Vec packed, unsigned mask) {
#if defined(__AVX512F__)
  if (kIsDouble) return Vec(_mm512_maskz_expand_pd(mask, __m512d(packed)));
  return Vec(_mm512_maskz_expand_ps(mask, __m512(packed)));
#elif defined(__AVX2__)
  const auto picks = load_bytes<__m256i>(kExpansions.picks[mask]);
  return Vec(
      _mm256_blendv_ps(_mm256_permutevar8x32_ps(__m256(packed), picks), __m256{}, __m256(picks)));
#else
  Vec v;
  UNROLL for (int i = 0; i < kLanes; ++i) {
    const int pick = kExpansions.picks[mask][i * Expansions::kPerLane];
    v[i] = pick < 0 ? 0 : packed[pick / Expansions::kPerLane];
  }
  return v;
#endif
}

// Reads a row of a bitmap from left to right. A vector's worth of values is loaded at each step,
// so near the end of all values, `IsLast` has to stop that from running past them.
template <bool IsLast>
struct RowReader {
  RowReader() = default;
  RowReader(const Matrix& matrix, const Stored* values, int64_t row)
      : bits(matrix.bits(row)), next(values + matrix.pointers[row]) {}

  INLINE Vec at(int64_t column) {
    using Mask = std::conditional_t<kLanes == 16, uint16_t, uint8_t>;
    const unsigned mask =
        load_bytes<Mask>(bits + uint64_t(column) / 8) >> (kLanes < 8 ? column & 7 : 0) & kAllLanes;
    // GCC would count in a 16-bit register, which makes each reader wait for the one before it.
    uint64_t widened_mask = mask;
    asm("" : "+r"(widened_mask));
    const int64_t count = __builtin_popcountll(widened_mask);
    const Vec packed = !IsLast ? load(next) : count ? Prefix(count).load(next) : Vec{};
    next += count;
    return expanded(packed, mask);
  }

  // The values are read once and in order, but a row is too short for the hardware to notice.
  INLINE void prefetch(int64_t bytes) const {
    __builtin_prefetch(reinterpret_cast<const char*>(next) + bytes);
  }

  const uint8_t* bits;
  const Stored* next;
};

// The first row that a `RowReader` has to read with `IsLast`.
inline int64_t first_last_row(const Matrix& matrix) {
  const int32_t* const ends = matrix.pointers + 1;
  return std::upper_bound(ends, ends + matrix.rows, matrix.nnz() - kLanes) - ends;
}

}  // namespace sparsemod::TYPED
