#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mixccl::tcp {

// The numbers of the fragments that have arrived, as runs. Only a fragment in flight leaves a gap.
class NumberSet {
 public:
  bool contains(std::uint64_t number) const {
    return number <= std::prev(std::ranges::upper_bound(runs_, number, {}, &Run::first))->last;
  }

  void insert(std::uint64_t number) {
    const auto after = std::ranges::upper_bound(runs_, number, {}, &Run::first);
    const auto before = std::prev(after);
    if (number <= before->last) return;
    const bool joins_before = number - 1 == before->last;
    const bool joins_after = after != runs_.end() && number + 1 == after->first;
    if (joins_before && joins_after) {
      before->last = after->last;
      runs_.erase(after);
    } else if (joins_before) {
      before->last = number;
    } else if (joins_after) {
      after->first = number;
    } else {
      runs_.insert(after, {number, number});
    }
  }

  std::size_t gaps() const { return runs_.size() - 1; }

 private:
  struct Run {
    std::uint64_t first;
    std::uint64_t last;
  };
  std::vector<Run> runs_{{0, 0}};  // ascending; the run from 0 gives every number one before it
};

}  // namespace mixccl::tcp
