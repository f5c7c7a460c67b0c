// Single-process arithmetic on small whole numbers, which every type holds exactly. It shares no code with
// the library's kernels.
#pragma once

#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/dtype.h"

namespace mixccl::testing {

using Number = std::complex<double>;
using Buffer = std::vector<unsigned char>;

// A normal number or zero, rounded to nearest even.
inline std::uint64_t float_bits(double value, int exponent_bits, int mantissa_bits, int bias,
                                bool signed_zero) {
  const std::uint64_t sign = std::signbit(value) ? std::uint64_t{1} << (exponent_bits + mantissa_bits) : 0;
  if (value == 0) return signed_zero ? sign : 0;
  const int exponent = std::ilogb(value);
  const auto mantissa =
      static_cast<std::uint64_t>(std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent)));
  return sign | ((static_cast<std::uint64_t>(exponent + bias - 1) << mantissa_bits) + mantissa);
}

inline std::uint64_t bits_of(DType type, double value) {
  switch (type) {
    case MIXCCL_BOOL:
      return value != 0 ? 1 : 0;
    case MIXCCL_FLOAT16:
    case MIXCCL_COMPLEX32:
      return float_bits(value, 5, 10, 15, true);
    case MIXCCL_BFLOAT16:
      return float_bits(value, 8, 7, 127, true);
    case MIXCCL_FLOAT32:
    case MIXCCL_COMPLEX64:
      return float_bits(value, 8, 23, 127, true);
    case MIXCCL_FLOAT64:
    case MIXCCL_COMPLEX128:
      return float_bits(value, 11, 52, 1023, true);
    case MIXCCL_FLOAT8_E4M3FN:
      return float_bits(value, 4, 3, 7, true);
    case MIXCCL_FLOAT8_E4M3FNUZ:
      return float_bits(value, 4, 3, 8, false);
    case MIXCCL_FLOAT8_E5M2:
      return float_bits(value, 5, 2, 15, true);
    case MIXCCL_FLOAT8_E5M2FNUZ:
      return float_bits(value, 5, 2, 16, false);
    default:
      return static_cast<std::uint64_t>(static_cast<std::int64_t>(value));
  }
}

inline Buffer encode(DType type, const std::vector<Number>& numbers) {
  const std::size_t parts = info(type).family == Family::complex ? 2 : 1;
  const std::size_t width = info(type).size / parts;
  Buffer bytes(numbers.size() * parts * width);
  for (std::size_t index = 0; index < numbers.size() * parts; ++index) {
    const Number number = numbers[index / parts];
    const std::uint64_t bits = bits_of(type, index % parts == 0 ? number.real() : number.imag());
    std::memcpy(&bytes[index * width], &bits, width);
  }
  return bytes;
}

inline double factor_of(int rank) { return 1 + rank % 2; }

// Differs from element to element as far as the type's range allows. Sums and products of up to 8 ranks'
// values neither overflow nor, before the last step, round.
inline Number input_value(DType type, Op op, std::uint64_t seed, int rank, std::size_t index) {
  std::uint64_t hash = (seed + index * 8 + rank + 1) * 0x9e3779b97f4a7c15;
  hash = ((hash ^ (hash >> 31)) * 0xbf58476d1ce4e5b9) >> 20;
  const DTypeInfo& kind = info(type);
  if (kind.family == Family::boolean) return (hash % 4 == 0) == (index % 2 == 0) ? 1 : 0;
  if (op == MIXCCL_PROD) return rank < 3 ? 1 + static_cast<double>(hash % 3) : 1;
  const std::uint64_t range = kind.size == 1 ? 8 : kind.narrow ? 200 : kind.size == 2 ? 2000 : 100'000;
  return {1 + static_cast<double>(hash % range),
          kind.family == Family::complex ? 1 + static_cast<double>((hash >> 20) % range) : 0};
}

inline Number reduced_value(DType type, Op op, std::uint64_t seed, int ranks, std::size_t index) {
  Number result = input_value(type, op, seed, 0, index);
  for (int rank = 1; rank < ranks; ++rank) {
    const Number value = input_value(type, op, seed, rank, index);
    const auto left = static_cast<std::int64_t>(result.real());
    const auto right = static_cast<std::int64_t>(value.real());
    switch (op) {
      case MIXCCL_PROD:
        result *= value;
        break;
      case MIXCCL_MIN:
        result = std::min(left, right);
        break;
      case MIXCCL_MAX:
        result = std::max(left, right);
        break;
      case MIXCCL_BAND:
        result = left & right;
        break;
      case MIXCCL_BOR:
        result = left | right;
        break;
      case MIXCCL_BXOR:
        result = left ^ right;
        break;
      case MIXCCL_PREMUL_SUM:
        result += factor_of(rank) * value;
        break;
      default:
        result += value;
    }
  }
  return op == MIXCCL_AVG ? result / static_cast<double>(ranks) : result;
}

}  // namespace mixccl::testing
