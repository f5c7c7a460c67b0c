// The table of algorithms, and their plans on one topology.
#pragma once

#include <array>
#include <string_view>

#include "plan/call.h"
#include "plan/grouping.h"
#include "plan/pattern.h"
#include "plan/plan.h"
#include "topology/topology.h"

namespace mixccl {

struct Algorithm {
  std::string_view name;
  const Pattern* pattern;
  bool hierarchical;  // the pattern's members are hosts, not ranks
};

// Of two that cost the same, the earlier is chosen.
inline constexpr std::array<Algorithm, 10> kAlgorithms{{
    {"direct", &kDirect, false},
    {"one_round", &kOneRound, false},
    {"ring", &kRing, false},
    {"recursive", &kRecursive, false},
    {"tree", &kTree, false},
    {"hierarchical_ring", &kRing, true},
    {"hierarchical_recursive", &kRecursive, true},
    {"hierarchical_direct", &kDirect, true},
    {"hierarchical_one_round", &kOneRound, true},
    {"hierarchical_tree", &kTree, true},
}};

// Whether each rank knows only the sizes of its own parts.
inline bool has_private_sizes(const Call& call) {
  return call.uneven() && call.collective != Collective::all_gather &&
         call.collective != Collective::reduce_scatter;
}

// Immutable, so any thread may use it.
class Planner {
 public:
  explicit Planner(const Topology& topology);

  // Why the algorithm cannot make this call; empty if it can. `direct` makes every call.
  std::string_view obstacle(const Algorithm& algorithm, const Call& call, bool reproducible) const;

  // For an algorithm with no obstacle. Up to `lanes` border ranks of each host divide its traffic.
  Plan plan(const Algorithm& algorithm, int lanes, const Call& call, int rank) const;

  const Grouping& grouping(const Algorithm& algorithm) const;
  const Grouping& ranks() const { return rank_by_rank_; }
  const Grouping& hosts() const { return hosts_; }

 private:
  Grouping rank_by_rank_;
  Grouping host_by_host_;
  Grouping hosts_;
  bool several_vendors_ = false;
  bool shared_islands_ = false;  // some host has two ranks of one vendor
};

}  // namespace mixccl
