// The widest vector of `Real` that the compiler's flags allow, and the few operations on it that
// have no portable spelling. Arithmetic, comparison and `?:` work on it as on a number.
#pragma once

#include <utility>

#include "types.h"

// Arrays of vectors stay in registers only if every loop over them is inlined and unrolled.
#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

namespace sparsemod::TYPED {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / sizeof(Real);

// NEON's vectors are short but its registers are many, so kernels take them two at a time.
#if defined(__aarch64__)
constexpr int kRegisters = 32, kAbreast = 2;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16, kAbreast = 1;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};

using Int = std::conditional_t<kIsDouble, int64_t, int32_t>;
using Vec = VectorOf<Real, kLanes>::Type;
using IntVec = VectorOf<Int, kLanes>::Type;
using Quad = VectorOf<Real, 4>::Type;

template <class V>
INLINE V load_bytes(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// The lanes of `a` and then `b`, in the order that `Pick::at` gives.
template <class Pick, int... Lane>
INLINE Vec shuffled(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::at(Lane)...});
#endif
}

template <class Pick>
INLINE Vec shuffled(Vec a, Vec b) {
  return shuffled<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Loads and stores convert between `Real` and half precision.

using Halves = VectorOf<uint16_t, kLanes>::Type;

template <class Half, class V>
INLINE Vec widened(V halves) {
  constexpr bool kIsBrain = std::is_same_v<Half, bfloat16>;
#if defined(__AVX512F__)
  const auto raw = bits_as<__m256i>(halves);
  return kIsBrain ? Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(raw), 16))
                  : Vec(_mm512_cvtph_ps(raw));
#elif defined(__AVX2__)
  const auto raw = bits_as<__m128i>(halves);
  return kIsBrain ? Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(raw), 16))
                  : Vec(_mm256_cvtph_ps(raw));
#elif defined(__aarch64__)
  const auto raw = bits_as<uint16x4_t>(halves);
  return kIsBrain ? Vec(vshll_n_u16(raw, 16)) : Vec(vcvt_f32_f16(vreinterpret_f16_u16(raw)));
#else
  if (kIsBrain) return Vec(__builtin_convertvector(halves, IntVec) << 16);
  Vec v;
  UNROLL for (int i = 0; i < kLanes; ++i) v[i] = bits_as<Half>(halves[i]);
  return v;
#endif
}

template <class Half>
INLINE Halves narrowed(Vec v) {
  if constexpr (std::is_same_v<Half, bfloat16>) {
    using Bits = VectorOf<std::make_unsigned_t<Int>, kLanes>::Type;
    const Bits rounded = (Bits(v) + 0x7fff + (Bits(v) >> 16 & 1)) >> 16;
    return __builtin_convertvector(v != v ? Bits{} + 0x7fc0 : rounded, Halves);
  } else {
#if defined(__AVX512F__)
    return bits_as<Halves>(_mm512_cvtps_ph(__m512(v), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return bits_as<Halves>(_mm256_cvtps_ph(__m256(v), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return bits_as<Halves>(vcvt_f16_f32(float32x4_t(v)));
#else
    Halves halves;
    UNROLL for (int i = 0; i < kLanes; ++i) halves[i] = Half(v[i]).bits;
    return halves;
#endif
  }
}

template <class T>
INLINE Vec load(const T* from) {
  if constexpr (sizeof(T) == 2) return widened<T>(load_bytes<Halves>(from));
  else return load_bytes<Vec>(from);
}

template <class T, class V>
INLINE void store(T* to, V v) {
  if constexpr (sizeof(T) == 2) store(reinterpret_cast<char*>(to), narrowed<T>(v));
  else std::memcpy(to, &v, sizeof v);
}

// Keep a value in one register. Left alone, GCC loads a vector again for each use, and adds up an
// address again in each load.
template <class T>
INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

INLINE Vec pinned(Vec v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Have a value computed here. GCC would put off each of an unrolled loop's, and spill their parts.
INLINE Vec in_turn(Vec v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Loads and stores of the first 1 to kLanes lanes. The others load as zero.
struct Prefix {
#if defined(__AVX512F__)
  explicit Prefix(int lanes)
      : lanes((1u << lanes) - 1), words((1u << lanes * sizeof(Real) / 4) - 1) {}

  template <class T>
  INLINE Vec load(const T* from) const {
    if constexpr (sizeof(T) == 2)
      return widened<T>(bits_as<Halves>(_mm256_maskz_loadu_epi16(lanes, from)));
    else return Vec(_mm512_maskz_loadu_ps(words, from));
  }

  template <class T>
  INLINE void store(T* to, Vec v) const {
    if constexpr (sizeof(T) == 2)
      _mm256_mask_storeu_epi16(to, lanes, bits_as<__m256i>(narrowed<T>(v)));
    else _mm512_mask_storeu_ps(to, words, __m512(v));
  }

  __mmask16 lanes, words;
#else
  explicit Prefix(int lanes) : lanes(lanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) mask[i] = -(i < lanes);
  }

  template <class T>
  INLINE Vec load(const T* from) const {
#if defined(__AVX2__)
    if (sizeof(T) > 2)
      return Vec(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(mask)));
#endif
    if (lanes == kLanes) return TYPED::load(from);
    T copy[kLanes] = {};
    UNROLL for (int i = 0; i < kLanes - 1; ++i) if (i < lanes) copy[i] = from[i];
    return TYPED::load(copy);
  }

  template <class T>
  INLINE void store(T* to, Vec v) const {
    if (lanes == kLanes) return TYPED::store(to, v);  // Masked stores are microcoded on AMD.
#if defined(__AVX2__)
    if (sizeof(T) > 2)
      return _mm256_maskstore_ps(reinterpret_cast<float*>(to), __m256i(mask), __m256(v));
#endif
    T copy[kLanes];
    TYPED::store(copy, v);
    UNROLL for (int i = 0; i < kLanes - 1; ++i) if (i < lanes) to[i] = copy[i];
  }

  int lanes;
  IntVec mask;
#endif
};

// Access to rows whose width rounds up to `Vectors` vectors.
template <int Vectors>
struct RowOf {
  explicit RowOf(int width) : tail(width - (Vectors - 1) * kLanes) {}

  template <class T>
  INLINE Vec load(const T* row, int v) const {
    return v == Vectors - 1 ? tail.load(row + v * kLanes) : TYPED::load(row + v * kLanes);
  }

  template <class T>
  INLINE void store(T* row, const Vec (&vectors)[Vectors]) const {
    UNROLL for (int v = 0; v < Vectors - 1; ++v) TYPED::store(row + v * kLanes, vectors[v]);
    tail.store(row + (Vectors - 1) * kLanes, vectors[Vectors - 1]);
  }

  Prefix tail;
};

// a0 b0 a1 b1 ..., from one half of each run of `Run` lanes.
template <int Run, int Half>
struct Zip {
  static constexpr int at(int lane) {
    return lane / Run * Run + Half * Run / 2 + lane % Run / 2 + lane % 2 * kLanes;
  }
};

// The sum of the groups of `Lanes` lanes in `v`.
template <int Lanes, class V>
INLINE auto folded(V v) {
  if constexpr (sizeof v == Lanes * sizeof(Real)) {
    return v;
  } else {
    using Half = typename VectorOf<Real, sizeof v / sizeof(Real) / 2>::Type;
    const auto* bytes = reinterpret_cast<const char*>(&v);
    return folded<Lanes>(load_bytes<Half>(bytes) + load_bytes<Half>(bytes + sizeof(Half)));
  }
}

INLINE Real sum(Vec v) {
  const auto pair = folded<2>(v);
  return pair[0] + pair[1];
}

template <class V>
INLINE bool any(V v) {
  uint64_t words[sizeof v / 8], all = 0;
  std::memcpy(words, &v, sizeof v);
  UNROLL for (const uint64_t word : words) all |= word;
  return all;
}

// The sums of four vectors, for much less than four separate sums cost.
template <class V>
INLINE Quad sum_each(const V (&v)[4]) {
  if constexpr (sizeof(V) < sizeof(Quad)) {
    return Quad{sum(v[0]), sum(v[1]), sum(v[2]), sum(v[3])};
  } else {
    const auto add_pairs = [](V a, V b) ALWAYS {
      constexpr int kRun = sizeof(V) < sizeof(Quad) ? 2 : 4;
      return shuffled<Zip<kRun, 0>>(a, b) + shuffled<Zip<kRun, 1>>(a, b);
    };
    return folded<4>(add_pairs(add_pairs(v[0], v[2]), add_pairs(v[1], v[3])));
  }
}

// One half of each pair of runs of `Run` lanes: that of `a`, and then that of `b`.
template <int Run, int Half>
struct Trade {
  static constexpr int at(int lane) { return (lane & ~Run) + Half * Run + !!(lane & Run) * kLanes; }
};

template <int Run>
INLINE void trade_runs(Vec (&rows)[kLanes]) {
  if constexpr (Run < kLanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Vec a = rows[i], b = rows[i + Run];
      rows[i] = shuffled<Trade<Run, 0>>(a, b), rows[i + Run] = shuffled<Trade<Run, 1>>(a, b);
    }
    trade_runs<2 * Run>(rows);
  }
}

// The transpose of a square of kLanes x kLanes numbers. Shuffles are cheapest within 16 bytes, so
// squares of that width are transposed first, by perfect shuffles, and then moved as wholes.
INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr int kRun = 16 / sizeof(Real);
  Vec zipped[kLanes];
  UNROLL for (int span = 1; span < kRun; span *= 2) {
    UNROLL for (int i = 0; i < kLanes; i += 2) {
      const int first = i / kRun * kRun + i % kRun / 2;
      zipped[i] = shuffled<Zip<kRun, 0>>(rows[first], rows[first + kRun / 2]);
      zipped[i + 1] = shuffled<Zip<kRun, 1>>(rows[first], rows[first + kRun / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  trade_runs<kRun>(rows);
}

template <class From>
INLINE void load_transposed(const From* from, int64_t from_stride, Vec (&rows)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  transpose(rows);
}

}  // namespace sparsemod::TYPED
