#pragma once

#include <algorithm>
#include <cstdint>

namespace mixccl::tcp {

// Estimates the rate that a link gets while it has work. What a NIC reports will not do: other processes
// share it, and the narrowest point may be elsewhere.
class Gauge {
 public:
  // `bytes` left the link in `seconds`. Unless it was busy all that time, it may be faster than that.
  void record(double bytes, double seconds, bool busy) {
    if (seconds <= 0 || (!busy && bytes <= rate_ * seconds)) return;
    const double weight = std::min(seconds, kMemory);
    seen_ = std::min(seen_ + weight, 2 * kMemory);
    rate_ = std::max(kSlowest, rate_ + (bytes / seconds - rate_) * weight / seen_);
  }

  // Bytes per second.
  double rate() const { return rate_; }

 private:
  static constexpr double kMemory = 0.025;  // seconds; long enough to span bursts and time slices
  static constexpr double kSlowest = 1e4;

  double rate_ = 125e6;
  double seen_ = 0.004;  // how many seconds of evidence the estimate stands for
};

}  // namespace mixccl::tcp
