#include "tune/selector.h"

#include <algorithm>

#include "base/text.h"
#include "plan/planner.h"

namespace mixccl {

void check_algorithm_name(const std::string& name) {
  if (!name.empty()) find_named(kAlgorithms, name, "algorithm");
}

struct Selector::Model {
  Planner planner;
  Policy policy;
  int world;
};

Selector::Selector(Topology topology, Policy policy)
    : model_(new Model{Planner(topology), std::move(policy), topology.size()}) {}

Selector::~Selector() = default;

Schedule Selector::schedule(const Call& call, int rank) const {
  const auto can = [&](const Algorithm& algorithm) {
    return model_->planner.obstacle(algorithm, call, model_->policy.reproducible).empty();
  };
  const Algorithm* algorithm =
      &kAlgorithms[call.bytes * model_->world <= 65536 && can(kAlgorithms[1]) ? 1 : 0];
  for (const Algorithm& forced : kAlgorithms) {
    if (forced.name == model_->policy.algorithm && can(forced)) algorithm = &forced;
  }
  Schedule schedule{model_->planner.plan(*algorithm, 1, call, rank)};
  if (has_private_sizes(call)) return schedule;
  const bool by_rank = info(call.collective).input_by_rank || info(call.collective).output_by_rank;
  std::size_t block = by_rank ? call.bytes : call.bytes / std::max(schedule.plan.blocks, 1U);
  for (const Extent& part : call.input_parts) block = std::max(block, part.bytes);
  for (const Extent& part : call.output_parts) block = std::max(block, part.bytes);
  constexpr std::size_t kMessage = 256 << 10;
  schedule.chunks = std::max<std::size_t>((block + kMessage - 1) / kMessage, 1);
  schedule.window = std::min(schedule.chunks, 4U);
  return schedule;
}

}  // namespace mixccl
