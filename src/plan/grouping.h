#pragma once

#include <span>
#include <vector>

#include "topology/topology.h"

namespace mixccl {

// The ranks of a communicator, in the groups that are a pattern's members. Only a group's border ranks talk
// to other groups. Immutable.
class Grouping {
 public:
  // For flat algorithms, in which each rank is a group of its own.
  static Grouping rank_by_rank(const Topology& topology);
  static Grouping host_by_host(const Topology& topology);
  // A host's border ranks are those near a NIC, or all if none is.
  static Grouping of_hosts(const Topology& topology);

  int size() const { return static_cast<int>(borders_.size()); }
  int world() const { return static_cast<int>(order_.size()); }
  // Border ranks come first, and take turns among the NICs: any first few are near as many as they can be.
  std::span<const int> ranks(int group) const {
    return {order_.begin() + starts_[group], order_.begin() + starts_[group + 1]};
  }
  int borders(int group) const { return borders_[group]; }
  int group_of(int rank) const { return group_of_[rank]; }
  // In the list of all groups' ranks.
  int position_of(int rank) const { return position_of_[rank]; }
  int start_of(int group) const { return starts_[group]; }
  // In `count` groups from `first` on, where group 0 follows the last.
  int ranks_in(int first, int count) const;

 private:
  explicit Grouping(int world) : group_of_(world), position_of_(world) {}
  void add(std::span<const int> ranks, int borders);

  std::vector<int> order_;
  std::vector<int> starts_{0};
  std::vector<int> borders_;
  std::vector<int> group_of_;
  std::vector<int> position_of_;
};

}  // namespace mixccl
