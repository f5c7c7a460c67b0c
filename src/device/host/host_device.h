#pragma once

#include "device/device.h"
#include "device/host/kernels.h"

namespace mixccl::host {

// Host memory, on one instruction set's kernels. Any thread.
class HostDevice final : public Device {
 public:
  explicit HostDevice(const KernelSet& kernels) : kernels_(kernels) {}

  std::string_view vendor() const override { return "host"; }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool streaming) const override;
  void reduce(const Reduction& reduction) const override;

 private:
  const KernelSet& kernels_;
};

}  // namespace mixccl::host
