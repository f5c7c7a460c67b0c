#include "plan/grouping.h"

#include <algorithm>
#include <map>

namespace mixccl {
namespace {

// The host's ranks that are near a NIC, with the NICs taking turns to name one.
std::vector<int> border_ranks(const Topology& topology, const Host& host) {
  std::map<int, std::vector<int>> near_to;
  for (const int rank : host.ranks) {
    for (const int nic : topology.places[rank].near_nics) near_to[nic].push_back(rank);
  }
  // A NIC takes the rank with the fewest others to serve, which it finds at the back.
  for (auto& [nic, ranks] : near_to) {
    const auto key = [&](int rank) { return std::pair(topology.places[rank].near_nics.size(), rank); };
    std::sort(ranks.begin(), ranks.end(), [&](int a, int b) { return key(a) > key(b); });
  }
  std::vector<int> borders;
  for (bool found = true; found;) {
    found = false;
    for (auto& [nic, ranks] : near_to) {
      while (!ranks.empty() && std::count(borders.begin(), borders.end(), ranks.back()) > 0) ranks.pop_back();
      if (ranks.empty()) continue;
      borders.push_back(ranks.back());
      found = true;
    }
  }
  return borders;
}

}  // namespace

Grouping Grouping::rank_by_rank(const Topology& topology) {
  Grouping grouping(topology.size());
  for (int rank = 0; rank < topology.size(); ++rank) grouping.add({&rank, 1}, 1);
  return grouping;
}

Grouping Grouping::host_by_host(const Topology& topology) {
  Grouping grouping(topology.size());
  for (const Host& host : topology.hosts) {
    for (const int& rank : host.ranks) grouping.add({&rank, 1}, 1);
  }
  return grouping;
}

Grouping Grouping::of_hosts(const Topology& topology) {
  Grouping grouping(topology.size());
  for (const Host& host : topology.hosts) {
    std::vector<int> ranks = topology.hosts.size() > 1 ? border_ranks(topology, host) : std::vector<int>();
    if (ranks.empty()) ranks = host.ranks;
    const int borders = static_cast<int>(ranks.size());
    if (ranks.size() < host.ranks.size()) {
      for (const int rank : host.ranks) {
        if (topology.places[rank].near_nics.empty()) ranks.push_back(rank);
      }
    }
    grouping.add(ranks, borders);
  }
  return grouping;
}

int Grouping::ranks_in(int first, int count) const {
  const int end = first + count;
  return (end <= size() ? starts_[end] : world() + starts_[end - size()]) - starts_[first];
}

void Grouping::add(std::span<const int> ranks, int borders) {
  for (const int rank : ranks) {
    group_of_[rank] = size();
    position_of_[rank] = world();
    order_.push_back(rank);
  }
  starts_.push_back(world());
  borders_.push_back(borders);
}

}  // namespace mixccl
