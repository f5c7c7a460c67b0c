// The host's arithmetic, compiled once for each instruction set.
#pragma once

#include <array>
#include <cstddef>

#include "device/device.h"

namespace mixccl::host {

// `bytes` is the size of the output. A streaming kernel leaves the fence to its caller.
using Kernel = void (*)(const Reduction& reduction, std::size_t bytes);

// One type's kernels by operation, and then its sum with factors or a divisor. Null where there is none.
constexpr std::size_t kScaledSum = kOps.size();
using Row = std::array<Kernel, kScaledSum + 1>;

// Every set gives the same bits.
struct KernelSet {
  std::array<Row, kDTypes.size()> reduce{};
  void (*stream_copy)(std::byte* to, const std::byte* from, std::size_t bytes) = nullptr;
};

// For the widest instruction set that this CPU runs.
const KernelSet& best_kernels();

// Orders this thread's streaming stores before its later stores.
void fence_streaming_stores();

}  // namespace mixccl::host
