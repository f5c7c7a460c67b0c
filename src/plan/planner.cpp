#include "plan/planner.h"

#include <set>
#include <utility>

#include "plan/algorithms/compose.h"
#include "plan/rounding.h"

namespace mixccl {

Planner::Planner(const Topology& topology)
    : rank_by_rank_(Grouping::rank_by_rank(topology)),
      host_by_host_(Grouping::host_by_host(topology)),
      hosts_(Grouping::of_hosts(topology)) {
  std::set<std::pair<int, std::string_view>> islands;
  for (const Place& place : topology.places) {
    several_vendors_ |= place.vendor != topology.places.front().vendor;
    shared_islands_ |= !islands.emplace(place.host, place.vendor).second;
  }
}

std::string_view Planner::obstacle(const Algorithm& algorithm, const Call& call, bool reproducible) const {
  const Pattern& pattern = *algorithm.pattern;
  if (flow_for(pattern, call.collective) == nullptr) return "it does not have this collective";
  const bool flat_and_direct = pattern.direct && !algorithm.hierarchical;
  if (has_private_sizes(call) && !flat_and_direct) return "a rank cannot relay parts whose sizes it lacks";

  const Rounding rounding = rounding_of(call, reproducible);
  const bool in_one_step = flat_and_direct || hosts_.world() <= 2 || grouping(algorithm).size() == 1;
  if (rounding.one_step && !in_one_step) {
    return info(call.dtype).family == Family::integer
               ? "an integer average needs all inputs in one step"
               : "reproducible mode needs all inputs in one step, in rank order";
  }
  if (rounding.one_step_per_island && shared_islands_ && !in_one_step && !algorithm.hierarchical) {
    return "it would round more than once among one vendor's ranks on a host";
  }
  if (rounding.one_vendor && several_vendors_ && pattern.all_reduce == AllReduce::one_round) {
    return "several vendors would finish the same element";
  }
  return {};
}

Plan Planner::plan(const Algorithm& algorithm, int lanes, const Call& call, int rank) const {
  return compose(*algorithm.pattern, grouping(algorithm), algorithm.hierarchical ? lanes : 1, call, rank);
}

// Listed host by host, most neighbours in a ring or a tree share memory.
const Grouping& Planner::grouping(const Algorithm& algorithm) const {
  if (algorithm.hierarchical) return hosts_;
  return algorithm.pattern->direct ? rank_by_rank_ : host_by_host_;
}

}  // namespace mixccl
