#pragma once

#include <chrono>
#include <functional>
#include <string_view>

namespace mixccl {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// No wait of a caller's thread lasts longer without asking whether it was interrupted.
inline constexpr Milliseconds kWaitSlice{100};
// Stands for "no limit", and cannot overflow a time point.
inline constexpr Milliseconds kForever = std::chrono::hours(24 * 365 * 50);

// How long a caller is willing to wait during start-up. Used on the caller's thread.
class Patience {
 public:
  explicit Patience(Milliseconds timeout, std::function<bool()> interrupted = {});

  // How long the next wait may last. Throws MIXCCL_INTERRUPTED, or MIXCCL_TIMEOUT with
  // "timed out after 30 s waiting for <what>".
  Milliseconds slice(std::string_view what) const;

 private:
  Milliseconds timeout_;
  Clock::time_point deadline_;
  std::function<bool()> interrupted_;
};

inline double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace mixccl
