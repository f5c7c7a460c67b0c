// The host's arithmetic, compiled once for each instruction set.
#pragma once

#include <array>
#include <cstddef>

#include "device/device.h"

namespace mixccl::host {

// `bytes` is the size of the output. A streaming kernel leaves the fence to its caller.
using Kernel = void (*)(const Reduction& reduction, std::size_t bytes);

// Every set gives the same bits.
struct KernelSet {
  // By type and operation, null where there is none. MIXCCL_AVG holds the sum with factors or a divisor.
  std::array<std::array<Kernel, kOps.size()>, kDTypes.size()> reduce{};
  void (*stream_copy)(std::byte* to, const std::byte* from, std::size_t bytes) = nullptr;
};

// For the widest instruction set that this CPU runs.
const KernelSet& best_kernels();

// Orders this thread's streaming stores before its later stores.
void fence_streaming_stores();

}  // namespace mixccl::host
