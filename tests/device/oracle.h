// Reductions one element at a time, from the definitions of the formats. It shares no code with the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/device.h"

namespace mixccl::oracle {

using Bytes = std::vector<std::byte>;

// The output that `reduction` should give. Its `output` is not used.
Bytes reduce(const Reduction& reduction);

// For the real types of 8 and 16 bits.
float decode(DType type, std::uint32_t code);
std::uint32_t encode(DType type, float value);

}  // namespace mixccl::oracle
