#include "transport/tcp/striping.h"

#include <algorithm>

#include "transport/channel.h"

namespace mixccl::tcp {
namespace {

// A fragment lasts about this many seconds on its link, so links finish within that of each other, and a
// credit waits no longer for its turn.
constexpr double kFragmentTime = 0.002;
constexpr double kLeastFragment = 64 << 10;
constexpr std::size_t kGrain = 4096;

double wait(const LinkLoad& link) { return link.backlog / link.rate; }

}  // namespace

std::optional<Stripe> choose_stripe(std::span<const LinkLoad> links, std::uint64_t total,
                                    std::uint64_t queued) {
  const LinkLoad* best = nullptr;
  double work = static_cast<double>(queued);
  double rate = 0;
  for (const LinkLoad& link : links) {
    work += link.backlog;
    rate += link.rate;
    if (link.can_take && (best == nullptr || wait(link) < wait(*best))) best = &link;
  }
  // The others would be done with everything before this link could begin.
  if (best == nullptr || wait(*best) > work / rate + kFragmentTime) return std::nullopt;

  double bytes = best->rate * kFragmentTime;
  // Links with little to do share even one short message. Busy ones save system calls instead.
  if (links.size() > 1 && wait(*best) < kFragmentTime) {
    bytes = std::min(bytes, static_cast<double>(total) * best->rate / rate);
  }
  bytes = std::clamp(bytes, kLeastFragment, static_cast<double>(kMaxFragment));
  return Stripe{static_cast<std::size_t>(best - links.data()),
                static_cast<std::size_t>(bytes) / kGrain * kGrain};
}

}  // namespace mixccl::tcp
