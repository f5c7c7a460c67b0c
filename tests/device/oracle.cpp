#include "device/oracle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <type_traits>

namespace mixccl::oracle {
namespace {

// All codes are those of positive values.
struct Format {
  int mantissa_bits;
  int bias;
  std::uint32_t largest;   // finite
  std::uint32_t overflow;  // what a larger value becomes
  std::uint32_t nan;       // the one that is written
  std::uint32_t sign;
  std::vector<double> ladder;  // the value of each code up to largest + 1, as if there were no limit

  bool has_infinity() const { return overflow != largest && overflow != nan; }
};

const Format& format_of(DType type) {
  static const auto formats = [] {
    std::map<DType, Format> all{
        {MIXCCL_FLOAT16, {10, 15, 0x7bff, 0x7c00, 0x7e00, 0x8000}},
        {MIXCCL_BFLOAT16, {7, 127, 0x7f7f, 0x7f80, 0x7fc0, 0x8000}},
        {MIXCCL_FLOAT8_E4M3FN, {3, 7, 0x7e, 0x7e, 0x7f, 0x80}},
        {MIXCCL_FLOAT8_E4M3FNUZ, {3, 8, 0x7f, 0x80, 0x80, 0x80}},
        {MIXCCL_FLOAT8_E5M2, {2, 15, 0x7b, 0x7c, 0x7f, 0x80}},
        {MIXCCL_FLOAT8_E5M2FNUZ, {2, 16, 0x7f, 0x80, 0x80, 0x80}},
    };
    for (auto& entry : all) {
      Format& format = entry.second;
      const int steps = 1 << format.mantissa_bits;
      for (int code = 0; code <= static_cast<int>(format.largest) + 1; ++code) {
        const int exponent = code / steps;
        const double fraction = static_cast<double>(code % steps) / steps;
        format.ladder.push_back(exponent == 0 ? std::ldexp(fraction, 1 - format.bias)
                                              : std::ldexp(1 + fraction, exponent - format.bias));
      }
    }
    return all;
  }();
  return formats.at(type);
}

template <class T>
T read(const std::byte* buffer, std::size_t index, std::size_t size = sizeof(T)) {
  T value{};
  std::memcpy(&value, buffer + index * size, size);
  return value;
}

template <class T>
void append(Bytes& output, T value, std::size_t size = sizeof(T)) {
  output.resize(output.size() + size);
  std::memcpy(&output[output.size() - size], &value, size);
}

template <class Real>
Real read_real(DType type, const std::byte* buffer, std::size_t index) {
  if (!info(type).narrow) return read<Real>(buffer, index);
  return decode(type, read<std::uint32_t>(buffer, index, info(type).size));
}

template <class Real>
void append_real(DType type, Bytes& output, Real value) {
  if (info(type).narrow) return append(output, encode(type, static_cast<float>(value)), info(type).size);
  append(output, std::isnan(value) ? std::numeric_limits<Real>::quiet_NaN() : value);
}

template <class Real>
Real combine_reals(Op op, Real a, Real b) {
  if (op == MIXCCL_SUM || std::isnan(a) || std::isnan(b)) return a + b;
  if (op == MIXCCL_PROD) return a * b;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == MIXCCL_MIN) ? a : b;
}

template <class Real>
Bytes reduce_reals(const Reduction& reduction, DType type, std::size_t count) {
  Bytes output;
  for (std::size_t i = 0; i < count; ++i) {
    Real total = 0;
    for (std::size_t k = 0; k < reduction.inputs.size(); ++k) {
      Real value = read_real<Real>(type, reduction.inputs[k], i);
      if (!reduction.factors.empty()) value *= static_cast<Real>(reduction.factors[k]);
      total = k == 0 && reduction.op != MIXCCL_SUM ? value : combine_reals(reduction.op, total, value);
    }
    append_real(type, output, total / static_cast<Real>(reduction.divisor));
  }
  return output;
}

template <class Real>
Bytes reduce_complex(const Reduction& reduction, DType part) {
  if (reduction.op == MIXCCL_SUM) return reduce_reals<Real>(reduction, part, 2 * reduction.count);
  Bytes output;
  for (std::size_t i = 0; i < reduction.count; ++i) {
    std::pair<Real, Real> total;
    for (std::size_t k = 0; k < reduction.inputs.size(); ++k) {
      const auto [a, b] = total;
      const Real c = read_real<Real>(part, reduction.inputs[k], 2 * i);
      const Real d = read_real<Real>(part, reduction.inputs[k], 2 * i + 1);
      total = k == 0 ? std::pair(c, d) : std::pair(a * c - b * d, a * d + b * c);
    }
    append_real(part, output, total.first);
    append_real(part, output, total.second);
  }
  return output;
}

__int128_t combine_integers(Op op, __int128_t a, __int128_t b) {
  switch (op) {
    case MIXCCL_PROD:
      return static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b);
    case MIXCCL_MIN:
      return std::min(a, b);
    case MIXCCL_MAX:
      return std::max(a, b);
    case MIXCCL_BAND:
      return a & b;
    case MIXCCL_BOR:
      return a | b;
    case MIXCCL_BXOR:
      return a ^ b;
    default:
      return a + b;
  }
}

template <class T>
Bytes reduce_integers(const Reduction& reduction) {
  const bool boolean = reduction.dtype == MIXCCL_BOOL;
  Bytes output;
  for (std::size_t i = 0; i < reduction.count; ++i) {
    __int128_t total = 0;
    for (std::size_t k = 0; k < reduction.inputs.size(); ++k) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here
      auto value = static_cast<__int128_t>(read<T>(reduction.inputs[k], i));
      if (boolean) value = value != 0;
      if (!reduction.factors.empty()) value *= static_cast<std::int64_t>(reduction.factors[k]);
      total = k == 0 ? value : combine_integers(reduction.op, total, value);
    }
    append(output, static_cast<T>(boolean ? total != 0 : total / reduction.divisor));
  }
  return output;
}

}  // namespace

float decode(DType type, std::uint32_t code) {
  const Format& format = format_of(type);
  const std::uint32_t magnitude = code & ~format.sign;
  float value = std::numeric_limits<float>::quiet_NaN();
  if (magnitude <= format.largest && code != format.nan) value = static_cast<float>(format.ladder[magnitude]);
  if (magnitude == format.overflow && format.has_infinity()) value = std::numeric_limits<float>::infinity();
  return code == magnitude ? value : -value;
}

std::uint32_t encode(DType type, float value) {
  const Format& format = format_of(type);
  if (std::isnan(value)) return format.nan;
  const double magnitude = std::fabs(value);
  const auto& ladder = format.ladder;
  auto code = static_cast<std::uint32_t>(std::upper_bound(ladder.begin(), ladder.end(), magnitude) -
                                         ladder.begin() - 1);
  if (code <= format.largest) {
    const double midpoint = (ladder[code] + ladder[code + 1]) / 2;
    if (magnitude > midpoint || (magnitude == midpoint && code % 2 == 1)) ++code;
  }
  if (code > format.largest) code = format.overflow;
  const bool no_negative_zero = format.nan == format.sign;
  return std::signbit(value) && !(code == 0 && no_negative_zero) ? code | format.sign : code;
}

Bytes reduce(const Reduction& reduction) {
  switch (reduction.dtype) {
    case MIXCCL_INT8:
      return reduce_integers<std::int8_t>(reduction);
    case MIXCCL_UINT8:
    case MIXCCL_BOOL:
      return reduce_integers<std::uint8_t>(reduction);
    case MIXCCL_INT16:
      return reduce_integers<std::int16_t>(reduction);
    case MIXCCL_UINT16:
      return reduce_integers<std::uint16_t>(reduction);
    case MIXCCL_INT32:
      return reduce_integers<std::int32_t>(reduction);
    case MIXCCL_UINT32:
      return reduce_integers<std::uint32_t>(reduction);
    case MIXCCL_INT64:
      return reduce_integers<std::int64_t>(reduction);
    case MIXCCL_UINT64:
      return reduce_integers<std::uint64_t>(reduction);
    case MIXCCL_FLOAT64:
      return reduce_reals<double>(reduction, reduction.dtype, reduction.count);
    case MIXCCL_COMPLEX32:
      return reduce_complex<float>(reduction, MIXCCL_FLOAT16);
    case MIXCCL_COMPLEX64:
      return reduce_complex<float>(reduction, MIXCCL_FLOAT32);
    case MIXCCL_COMPLEX128:
      return reduce_complex<double>(reduction, MIXCCL_FLOAT64);
    default:
      return reduce_reals<float>(reduction, reduction.dtype, reduction.count);
  }
}

}  // namespace mixccl::oracle
