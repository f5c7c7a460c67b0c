#include "tune/selector.h"

#include <utility>

#include "base/text.h"

namespace mixccl {

void check_algorithm_name(const std::string& name) {
  if (!name.empty()) find_named(kAlgorithms, name, "algorithm");
}

struct Selector::Model {
  Model(Topology described, Policy asked)
      : topology(std::move(described)),
        policy(std::move(asked)),
        forced(policy.algorithm.empty() ? nullptr : &find_named(kAlgorithms, policy.algorithm, "algorithm")),
        planner(topology),
        cost_model(topology, planner, costs) {}

  Candidate consider(const Algorithm& algorithm, const Call& call, std::optional<double> allowance) const {
    const std::string_view obstacle = planner.obstacle(algorithm, call, policy.reproducible);
    if (!obstacle.empty()) return {&algorithm, std::nullopt, obstacle};
    const std::optional<Estimate> estimate = cost_model.estimate(algorithm, call, policy.chunk_bytes);
    if (!estimate) return {&algorithm, std::nullopt, "it needs too much scratch"};
    if (algorithm.hierarchical && topology.hosts.size() == 1)
      return {&algorithm, estimate, "there is one host"};
    const bool ignores_hosts = !algorithm.hierarchical && topology.hosts.size() < topology.places.size();
    const bool wasteful = allowance && (ignores_hosts || estimate->host_bytes > *allowance);
    return {&algorithm, estimate, wasteful ? "it sends more between hosts than is needed" : ""};
  }

  // The most that a host may send or receive in a large call. Time alone is a poor guide there: the network
  // is shared with other calls and jobs, and is often slower than its NICs say.
  std::optional<double> network_allowance(const Call& call) const {
    const bool hierarchy_saves_bytes = info(call.collective).reduces ||
                                       call.collective == Collective::all_gather ||
                                       call.collective == Collective::broadcast;
    if (!hierarchy_saves_bytes || topology.hosts.size() == 1) return std::nullopt;
    const double needed = cost_model.least_host_bytes(call);
    if (needed < costs.frugal_bytes) return std::nullopt;
    return needed *
           (1 + (call.collective == Collective::all_reduce ? costs.all_reduce_excess : costs.other_excess));
  }

  const Topology topology;
  const Policy policy;
  const Algorithm* const forced;
  const Costs costs;
  const Planner planner;
  const CostModel cost_model;
};

Selector::Selector(Topology topology, Policy policy)
    : model_(std::make_unique<Model>(std::move(topology), std::move(policy))) {}

Selector::~Selector() = default;

Schedule Selector::schedule(const Call& call, int rank) const {
  const auto [algorithm, estimate, forced] = choose(call);
  return {model_->planner.plan(*algorithm, estimate.lanes, call, rank), estimate.chunks, estimate.window};
}

Choice Selector::choose(const Call& call) const {
  Choice best;
  std::pair<bool, double> best_score;  // an objection gives way only where every algorithm meets one
  for (const Candidate& candidate : candidates(call)) {
    if (!candidate.estimate) continue;
    if (candidate.algorithm == model_->forced) return {candidate.algorithm, *candidate.estimate, true};
    const std::pair score(!candidate.objection.empty(), candidate.estimate->microseconds);
    if (best.algorithm == nullptr || score < best_score) {
      best = {candidate.algorithm, *candidate.estimate};
      best_score = score;
    }
  }
  if (best.algorithm == nullptr) {
    fail(MIXCCL_INVALID_ARGUMENT, "no algorithm can make this {} of {} ranks within {} of scratch",
         info(call.collective).name, model_->topology.size(), format_bytes(model_->costs.scratch_bytes));
  }
  return best;
}

std::vector<Candidate> Selector::candidates(const Call& call) const {
  const std::optional<double> allowance = model_->network_allowance(call);
  std::vector<Candidate> all;
  all.reserve(kAlgorithms.size());
  for (const Algorithm& algorithm : kAlgorithms) all.push_back(model_->consider(algorithm, call, allowance));
  return all;
}

}  // namespace mixccl
