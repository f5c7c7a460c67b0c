#include "base/waiting.h"

#include <algorithm>

#include "base/error.h"

namespace mixccl {

Patience::Patience(Milliseconds timeout, std::function<bool()> interrupted)
    : timeout_(timeout),
      deadline_(Clock::now() + std::min(timeout, kForever)),
      interrupted_(std::move(interrupted)) {}

Milliseconds Patience::slice(std::string_view what) const {
  if (interrupted_ && interrupted_()) fail(MIXCCL_INTERRUPTED, "interrupted while waiting for {}", what);
  const auto left = std::chrono::ceil<Milliseconds>(deadline_ - Clock::now());
  if (left.count() <= 0) {
    fail(MIXCCL_TIMEOUT, "timed out after {:g} s waiting for {}", seconds(timeout_), what);
  }
  return std::min(left, kWaitSlice);
}

}  // namespace mixccl
