// From the stored values of a bitmap's row to whole vectors, with zeros where a bit is clear.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace sparsemod::TYPED {

constexpr int kStep = kAbreast * kLanes;  // So many positions are expanded at a time.
constexpr bool kIsBrain = std::is_same_v<Stored, bfloat16>;

// Each `expand` fills `to` from the values at `from` for the bits of `mask`, and returns how many
// those are. It loads `kStep` values, however few it uses.

#if defined(__aarch64__)
// For each mask: which packed byte goes into each byte, where one out of range gives zero; and how
// many values that takes, because NEON counts bits only by a round trip through a vector register.
struct Expansions {
  static constexpr int kMasks = 1 << kStep, kBytes = kStep * sizeof(Stored);

  constexpr Expansions() : picks{}, counts{} {
    for (int mask = 0; mask < kMasks; ++mask) {
      int taken = 0;
      for (int byte = 0; byte < kBytes; ++byte) {
        picks[mask][byte] = mask >> byte / sizeof(Stored) & 1 ? taken++ : 0xff;
      }
      counts[mask] = taken / sizeof(Stored);
    }
  }

  alignas(kBytes) uint8_t picks[kMasks][kBytes];
  uint8_t counts[kMasks];
};

inline constexpr Expansions kExpansions;

INLINE int64_t expand(const Stored* from, uint64_t mask, Vec (&to)[2]) {
  const auto* const packed = reinterpret_cast<const uint8_t*>(from);
  const uint8_t* const picks = kExpansions.picks[mask];
  if constexpr (kIsHalf) {  // One lookup serves both vectors if it comes before the widening.
    const auto raw = uint16x8_t(vqtbl1q_u8(vld1q_u8(packed), vld1q_u8(picks)));
    to[0] = widened<Stored>(vget_low_u16(raw));
    to[1] = kIsBrain ? Vec(vshll_high_n_u16(raw, 16)) : Vec(vcvt_high_f32_f16(float16x8_t(raw)));
  } else {
    const uint8x16x2_t table = vld1q_u8_x2(packed);
    UNROLL for (int v = 0; v < 2; ++v) to[v] = Vec(vqtbl2q_u8(table, vld1q_u8(picks + 16 * v)));
  }
  return pinned(kExpansions.counts)[mask];
}

#else
constexpr unsigned kAllLanes = (1u << kLanes) - 1;

#if !defined(__AVX512F__)
// AVX2 places and widens eight numbers in bfloat16 with one shuffle of bytes.
constexpr bool kPicksBytes = kIsBrain && kVectorBytes == 32;

// For each mask: which packed word, or which bytes, go into each 32-bit word; -1 for none.
struct Expansions {
  static constexpr int kWords = kVectorBytes / 4, kPerLane = kWords / kLanes;

  constexpr Expansions() : picks{} {
    for (unsigned mask = 0; mask <= kAllLanes; ++mask) {
      for (int word = 0, taken = 0; word < kWords; ++word) {
        const int pick = kPicksBytes ? 0x0100ffff + 0x02020000 * taken : taken;
        picks[mask][word] = mask >> word / kPerLane & 1 ? (++taken, pick) : -1;
      }
    }
  }

  alignas(kVectorBytes) int32_t picks[kAllLanes + 1][kWords];
};

inline constexpr Expansions kExpansions;
#endif

INLINE Vec expanded(const Stored* from, uint64_t mask) {
#if defined(__AVX512F__)
  const Vec packed = pinned(load(from));
  if (kIsDouble) return Vec(_mm512_maskz_expand_pd(mask, __m512d(packed)));
  return Vec(_mm512_maskz_expand_ps(mask, __m512(packed)));
#elif defined(__AVX2__)
  const auto picks = load_bytes<__m256i>(kExpansions.picks[mask]);
  if (kPicksBytes) {
    return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bytes<__m128i>(from)), picks));
  }
  // AMD's processors take three times as long to permute straight from unaligned memory.
  // A zero that GCC knows of would turn the blend into two instructions.
  const auto packed = __m256(pinned(load(from))), zero = __m256(pinned(Vec{}));
  return Vec(_mm256_blendv_ps(_mm256_permutevar8x32_ps(packed, picks), zero, __m256(picks)));
#else
  const Vec packed = load(from);
  Vec v;
  UNROLL for (int i = 0; i < kLanes; ++i) {
    const int pick = kExpansions.picks[mask][i * Expansions::kPerLane];
    v[i] = pick < 0 ? 0 : packed[pick / Expansions::kPerLane];
  }
  return v;
#endif
}

INLINE int64_t expand(const Stored* from, uint64_t mask, Vec (&to)[1]) {
  // GCC would count in a 16-bit register, which makes each reader wait for the one before it.
  asm("" : "+r"(mask));
  to[0] = expanded(from, mask);
  return __builtin_popcountll(mask);
}
#endif

// Reads a row of a bitmap from left to right. Up to `kStep` values are loaded at each step, so near
// the end of all values, `IsLast` has to stop that from running past them.
template <bool IsLast>
struct RowReader {
  RowReader() = default;
  RowReader(const Matrix& matrix, const Stored* values, int64_t row)
      : bits(matrix.bits(row)), next(values + matrix.pointers[row]), end(values + matrix.nnz()) {}

  INLINE void read(int64_t column, Vec (&to)[kAbreast]) {
    using Mask = std::conditional_t<kStep == 16, uint16_t, uint8_t>;
    const unsigned word = load_bytes<Mask>(bits + uint64_t(column) / 8);
    const unsigned mask = (word >> (kStep < 8 ? column & 7 : 0)) % (1u << kStep);
    if (IsLast && end - next < kStep) {
      Stored last[kStep] = {};
      std::copy(next, end, last);
      next += expand(last, mask, to);
    } else {
      next = pinned(next + expand(next, mask, to));
    }
  }

  // Columns count from here on. The values are read once and in order, but a row is too short for
  // the hardware to notice.
  INLINE void move_on(int64_t columns) {
    bits = pinned(bits + columns / 8);
    __builtin_prefetch(reinterpret_cast<const char*>(next) + 1024);
  }

  const uint8_t* bits;
  const Stored *next, *end;
};

// The first row that a `RowReader` has to read with `IsLast`.
inline int64_t first_last_row(const Matrix& matrix) {
  const int32_t* const ends = matrix.pointers + 1;
  return std::upper_bound(ends, ends + matrix.rows, matrix.nnz() - kStep) - ends;
}

}  // namespace sparsemod::TYPED
