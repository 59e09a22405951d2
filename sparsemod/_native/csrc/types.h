// The kernels are written once, and compiled once for each DTYPE. Operands are `Stored` in that
// type, and arithmetic is in `Real`: double for float64, and float for the others.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define TYPED JOIN(for_, DTYPE)

namespace sparsemod {

template <class To, class From>
inline To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

using float32 = float;
using float64 = double;

// Both round to the nearest, and a tie to the even number, as PyTorch does.

struct bfloat16 {
  bfloat16() = default;
  bfloat16(float number) {
    const auto all = bits_as<uint32_t>(number);
    bits = number != number ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

struct float16 {
  float16() = default;
  float16(float number) {
#if defined(__aarch64__)
    const __fp16 half = number;
    std::memcpy(&bits, &half, sizeof bits);
#else
    const auto all = bits_as<uint32_t>(number), size = all & 0x7fffffff;
    if (size >= 0x47800000) {  // 2^16, infinity or NaN
      bits = number != number ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // Below 2^-14, adding 0.5 leaves the last place at 2^-24.
      bits = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) - 0x3f000000;
    } else {
      bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits |= all >> 16 & 0x8000;
#endif
  }
  operator float() const {
#if defined(__F16C__)
    return _cvtsh_ss(bits);
#elif defined(__aarch64__)
    __fp16 half;
    std::memcpy(&half, &bits, sizeof bits);
    return half;
#else
    const uint32_t size = bits & 0x7fff, sign = uint32_t(bits & 0x8000) << 16;
    const float magnitude =
        size < 0x400 ? size * 0x1p-24f
                     : bits_as<float>((size << 13) + (size < 0x7c00 ? 112 << 23 : 224 << 23));
    return bits_as<float>(bits_as<uint32_t>(magnitude) | sign);
#endif
  }
  uint16_t bits;
};

}  // namespace sparsemod

namespace sparsemod::TYPED {

using Stored = DTYPE;
constexpr bool kIsHalf = sizeof(Stored) == 2, kIsDouble = sizeof(Stored) == 8;
using Real = std::conditional_t<kIsDouble, double, float>;

}  // namespace sparsemod::TYPED
