// Sums of integers with factors or a divisor. They need 128 bits, which no vector unit has.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "device/device.h"

namespace mixccl::host {

// A whole number of any size, modulo 2^128.
inline __uint128_t wrapped_factor(double factor) {
  const auto magnitude = static_cast<__uint128_t>(std::fmod(std::fabs(factor), 0x1p128));
  return factor < 0 ? -magnitude : magnitude;
}

inline __int128_t truncated_quotient(__int128_t total, std::uint32_t divisor) {
  // The CPU divides 64 bits itself, several times faster than the library divides 128.
  const auto low = static_cast<std::int64_t>(total);
  return low == total ? low / divisor : total / divisor;
}

template <class T>
void scaled_integer_sum(const Reduction& reduction, std::size_t bytes) {
  constexpr std::size_t kBlock = 128;
  std::array<__uint128_t, kBlock> totals;
  for (std::size_t at = 0; at < bytes; at += kBlock * sizeof(T)) {
    const std::size_t count = std::min(kBlock, (bytes - at) / sizeof(T));
    std::fill_n(totals.begin(), count, 0);
    for (std::size_t input = 0; input < reduction.inputs.size(); ++input) {
      const __uint128_t factor = reduction.factors.empty() ? 1 : wrapped_factor(reduction.factors[input]);
      for (std::size_t i = 0; i < count; ++i) {
        T value;
        std::memcpy(&value, reduction.inputs[input] + at + i * sizeof(T), sizeof value);
        totals[i] += factor * static_cast<__uint128_t>(value);
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      const auto total = static_cast<__int128_t>(totals[i]);
      const auto value =
          static_cast<T>(reduction.divisor == 1 ? total : truncated_quotient(total, reduction.divisor));
      std::memcpy(reduction.output + at + i * sizeof(T), &value, sizeof value);
    }
  }
}

}  // namespace mixccl::host
