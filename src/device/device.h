#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/dtype.h"

namespace mixccl {

// output[i] = (factors[0] * inputs[0][i] op factors[1] * inputs[1][i] op ...) / divisor, from left to right.
// Narrow floats are computed in float32 and rounded once, to nearest even. Integers wrap, but a sum that is
// divided is exact and truncates toward zero. Booleans come out as 0 or 1.
struct Reduction {
  DType dtype = MIXCCL_FLOAT32;
  Op op = MIXCCL_SUM;  // never MIXCCL_AVG or MIXCCL_PREMUL_SUM: these are sums with a divisor or factors
  std::span<const std::byte* const> inputs;  // one or more, of any alignment; any may equal `output`
  std::span<const double> factors;           // sums only: none, or one for each input; whole for integers
  std::uint32_t divisor = 1;                 // sums only
  std::byte* output = nullptr;
  std::size_t count = 0;
  bool streaming = false;  // nothing reads the output soon, so it should bypass the caches
};

// The arithmetic and copies of one kind of memory. Any thread may call it.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string_view vendor() const = 0;
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool streaming) const = 0;
  virtual void reduce(const Reduction& reduction) const = 0;
};

// Host memory. Its work is finished, and visible to other threads, when the call returns.
const Device& host_device();

}  // namespace mixccl
