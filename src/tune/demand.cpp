#include "tune/demand.h"

#include <algorithm>

#include "plan/algorithms/compose.h"
#include "plan/layout.h"

namespace mixccl {
namespace {

constexpr std::size_t divide_up(std::size_t count, std::size_t by) { return (count + by - 1) / by; }

bool is_by_rank(const Call& call) {
  return info(call.collective).input_by_rank || info(call.collective).output_by_rank;
}

// Sets the sizes of the vector and of its largest block, and returns those of the groups' shares.
Sizes measure_parts(const Grouping& grouping, const Census& census, const Call& call, Demand& demand) {
  const std::vector<Extent>& parts = call.input_parts.empty() ? call.output_parts : call.input_parts;
  if (parts.empty()) {
    const auto part = static_cast<double>(call.bytes);
    demand.block_bytes = call.bytes;
    demand.vector_bytes = part * census.world;
    if (call.collective != Collective::all_to_all) {
      return {part * census.most_ranks, demand.vector_bytes / census.groups, part * census.fewest_ranks};
    }
    const double mean = part * census.most_pairs / std::max(census.groups - 1, 1);
    return {part * census.most_ranks * census.most_ranks, mean, mean};
  }
  Sizes shares{0, 0, 0};
  for (int group = 0; group < grouping.size(); ++group) {
    double share = 0;
    for (const int rank : grouping.ranks(group)) {
      share += static_cast<double>(parts[rank].bytes);
      demand.block_bytes = std::max(demand.block_bytes, parts[rank].bytes);
    }
    demand.vector_bytes += share;
    shares.largest = std::max(shares.largest, share);
    shares.smallest = group == 0 ? share : std::min(shares.smallest, share);
  }
  shares.mean = demand.vector_bytes / census.groups;
  return shares;
}

// Counts blocks for the busiest border rank of one kind of group.
struct Tally {
  const Pattern& pattern;
  const Census& census;
  const Call& call;
  Shape between;  // in shares
  std::size_t lanes;
  std::size_t shares;

  std::size_t width(GroupKind kind) const { return std::min<std::size_t>(lanes, kind.borders); }

  std::size_t per_share(GroupKind kind) const {
    if (!is_by_rank(call)) return divide_up(lanes, width(kind));
    const std::size_t sources = call.collective == Collective::all_to_all ? census.most_ranks : 1;
    return sources * divide_up(census.most_ranks, width(kind));
  }

  // Lanes are dealt in turn to the ranks before a group, in it and after it, so each run may add one.
  std::size_t carried(GroupKind kind) const {
    if (!is_by_rank(call)) return shares * per_share(kind);
    const std::size_t runs = census.groups > 1 ? 2 : 0;
    return std::min<std::size_t>(census.world, divide_up(census.world, width(kind)) + runs);
  }

  std::size_t scratch(GroupKind kind) const {
    const std::size_t ranks = kind.ranks;
    const std::size_t moved = static_cast<std::size_t>(between.load) * per_share(kind);
    if (info(call.collective).reduces) {
      const std::size_t received = std::min(moved, carried(kind) * between.fan_out);
      const std::size_t results = pattern.direct ? per_share(kind) : std::min(received, carried(kind));
      return (ranks > 1 ? ranks * carried(kind) : 0) + received + results;
    }
    if (!is_by_rank(call) || call.collective == Collective::all_gather) return 0;
    const std::size_t relayed = between.rounds > 1 ? moved : 0;
    if (ranks == 1 || census.groups == 1) return relayed;
    if (call.collective != Collective::all_to_all) return relayed + carried(kind) + per_share(kind);
    const std::size_t for_others =
        width(kind) < ranks ? (census.world - ranks) * divide_up(ranks, width(kind)) : 0;
    return relayed + (ranks - 1) * carried(kind) + for_others;
  }
};

}  // namespace

Census::Census(const Grouping& grouping)
    : groups(grouping.size()), world(grouping.world()), fewest_ranks(world), fewest_borders(world) {
  for (int group = 0; group < groups; ++group) {
    const GroupKind kind{grouping.ranks_in(group, 1), grouping.borders(group)};
    if (std::find(kinds.begin(), kinds.end(), kind) == kinds.end()) kinds.push_back(kind);
    most_ranks = std::max(most_ranks, kind.ranks);
    fewest_ranks = std::min(fewest_ranks, kind.ranks);
    most_borders = std::max(most_borders, kind.borders);
    fewest_borders = std::min(fewest_borders, kind.borders);
    most_pairs = std::max(most_pairs, static_cast<double>(kind.ranks) * (world - kind.ranks));
  }
}

Demand demand_of(const Pattern& pattern, const Grouping& grouping, const Census& census, const Call& call,
                 std::size_t lane_bytes) {
  Demand demand;
  const std::size_t shares = shares_of_vector(pattern, call.collective, census.groups);
  Sizes sizes;
  if (is_by_rank(call)) {
    sizes = measure_parts(grouping, census, call, demand);
  } else {
    demand.vector_bytes = static_cast<double>(call.bytes);
    sizes.largest = sizes.mean = sizes.smallest = demand.vector_bytes / static_cast<double>(shares);
  }
  const double worth = sizes.largest / static_cast<double>(lane_bytes);
  demand.lanes = static_cast<int>(std::clamp<double>(worth, 1, census.most_borders));
  if (!is_by_rank(call)) {
    demand.block_bytes = std::min(call.bytes, piece_bytes(call.bytes, shares * demand.lanes));
    sizes.largest = static_cast<double>(std::min(call.bytes, demand.block_bytes * demand.lanes));
  }

  Tally tally{pattern, census, call, {}, static_cast<std::size_t>(demand.lanes), shares};
  const GroupKind widest{census.most_ranks, census.most_borders};
  demand.message_blocks = call.collective == Collective::all_to_all ? 1 : tally.carried(widest);
  if (census.groups > 1) {
    const Flow& flow = *flow_for(pattern, call.collective);
    demand.between = flow.shape(census.groups, sizes);
    tally.between = flow.shape(census.groups, {});
    demand.message_blocks = static_cast<std::size_t>(tally.between.message) * tally.per_share(widest);
  }
  for (const GroupKind kind : census.kinds) {
    demand.scratch_slots = std::max(demand.scratch_slots, tally.scratch(kind));
  }
  return demand;
}

}  // namespace mixccl
