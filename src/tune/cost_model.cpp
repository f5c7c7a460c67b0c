#include "tune/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "plan/layout.h"

namespace mixccl {
namespace {

constexpr std::size_t kLeastPiece = piece_bytes(1, 1);

double wire_rate(const Host& host, double unknown) {
  double rate = 0;
  for (const Nic& nic : host.nics) rate += nic.bytes_per_second > 0 ? nic.bytes_per_second / 1e6 : unknown;
  return host.nics.empty() ? unknown : rate;
}

// The fewest chunks that cut a block into pieces of no more than `piece` bytes.
std::uint32_t chunks_for(std::size_t block, std::size_t piece) {
  piece = std::max(piece / kLeastPiece * kLeastPiece, kLeastPiece);
  return std::clamp<std::size_t>((block + piece - 1) / piece, 1, std::numeric_limits<std::uint32_t>::max());
}

}  // namespace

// Times for the busiest rank and host.
struct CostModel::Work {
  double latency = 0;   // of each chunk
  double overhead = 0;  // of each chunk
  double busy = 0;      // copying and reducing
  double wire = 0;
  double serial = 0;  // for all bytes, if no stage overlapped another
  double host_bytes = 0;

  double alone() const { return latency + overhead + busy; }
};

CostModel::CostModel(const Topology& topology, const Planner& planner, const Costs& costs)
    : planner_(planner),
      costs_(costs),
      ranks_(planner.ranks()),
      hosts_(planner.hosts()),
      local_(topology.shared_memory ? costs.shared_memory : costs.loopback),
      outer_(costs.network),
      wire_rate_(std::numeric_limits<double>::max()) {
  for (const Host& host : topology.hosts) {
    wire_rate_ = std::min(wire_rate_, wire_rate(host, costs.unknown_nic_rate));
    if (host.cores > 0) crowding_ = std::max(crowding_, static_cast<double>(host.ranks.size()) / host.cores);
  }
  if (crowding_ > 1) local_.latency += costs.crowded_latency;
  const double message =
      std::min(wire_rate_ * costs.message_time, static_cast<double>(costs.most_message_bytes));
  outer_.message_bytes = std::max(outer_.message_bytes, static_cast<std::size_t>(message));
  if (hosts_.groups == 1) outer_ = local_;
}

std::optional<Estimate> CostModel::estimate(const Algorithm& algorithm, const Call& call,
                                            std::size_t chunk_bytes) const {
  if (has_private_sizes(call)) return estimate(algorithm, {.collective = call.collective}, 0);
  const Census& census = algorithm.hierarchical ? hosts_ : ranks_;
  const Demand demand =
      demand_of(*algorithm.pattern, planner_.grouping(algorithm), census, call, costs_.lane_bytes);
  Work inside;  // of the slowest kind of host
  for (const GroupKind kind : census.kinds) {
    const Work work = inside_host(call, demand, kind);
    if (work.alone() > inside.alone()) inside = work;
  }
  const Work between = between_groups(algorithm, call, demand);

  // A call of few chunks hardly overlaps its stages, so smaller messages may repay their overhead.
  std::optional<Estimate> best;
  for (std::size_t message = outer_.message_bytes;; message /= 2) {
    Estimate next{.lanes = demand.lanes, .host_bytes = between.host_bytes};
    if (!cut(demand, message, chunk_bytes, next)) break;
    next.microseconds = pipelined(inside, between, next);
    if (!best || next.microseconds < best->microseconds) best = next;
    if (next.chunks >= outer_.least_window || message / 2 < outer_.least_message_bytes) break;
  }
  return best;
}

double CostModel::pipelined(const Work& inside, const Work& between, const Estimate& estimate) const {
  const double chunks = estimate.chunks;
  const double overhead = inside.overhead + between.overhead;
  const double first_chunk =
      inside.latency + between.latency + overhead + (inside.busy + between.serial) / chunks;
  const double bottleneck =
      overlapped(overhead + (inside.busy + between.busy) / chunks, between.wire / chunks);
  return first_chunk + (chunks - 1) * std::max(bottleneck, first_chunk / estimate.window);
}

double CostModel::least_host_bytes(const Call& call) const {
  const Demand ring = demand_of(kRing, planner_.hosts(), hosts_, call, costs_.lane_bytes);
  return (call.collective == Collective::all_reduce ? 2 : 1) * ring.between.load;
}

bool CostModel::cut(const Demand& demand, std::size_t message_bytes, std::size_t chunk_bytes,
                    Estimate& estimate) const {
  const std::size_t block = demand.block_bytes;
  estimate.chunks = chunks_for(block, message_bytes / demand.message_blocks);
  if (chunk_bytes > 0) {
    const double asked = std::ceil(demand.vector_bytes / static_cast<double>(chunk_bytes));
    estimate.chunks =
        static_cast<std::uint32_t>(std::clamp<double>(asked, 1, chunks_for(block, kLeastPiece)));
  }
  estimate.window = std::min(outer_.window, estimate.chunks);
  if (demand.scratch_slots == 0 || block == 0) return true;

  const std::size_t per_slot = costs_.scratch_bytes / demand.scratch_slots;  // for the whole window
  if (per_slot < kLeastPiece) return false;
  const std::size_t least_window =
      std::min<std::size_t>(chunk_bytes > 0 ? 1 : outer_.least_window, per_slot / kLeastPiece);
  const auto fitting = [&] { return per_slot / piece_bytes(block, estimate.chunks); };
  if (fitting() < std::min<std::size_t>(least_window, estimate.window)) {
    estimate.chunks = chunks_for(block, per_slot / least_window);
  }
  estimate.window = std::min<std::size_t>({outer_.window, estimate.chunks, fitting()});
  return estimate.window > 0;
}

double CostModel::host_bytes(const Algorithm& algorithm, const Shape& shape) const {
  if (hosts_.groups == 1) return 0;
  if (algorithm.hierarchical) return shape.load;
  const double peers = ranks_.world - 1;
  switch (shape.crossing) {
    case Crossing::from_root:
      return shape.load * (ranks_.world - hosts_.fewest_ranks) / peers;
    case Crossing::all_pairs:
      return shape.load * hosts_.most_pairs / peers;
    case Crossing::every_rank:
      return shape.load * hosts_.most_ranks;
    case Crossing::neighbours:
    case Crossing::one_rank:
      break;
  }
  return shape.load;
}

// `operands` counts what the reductions read, the bytes received included; 0 for a stage that only copies.
double CostModel::busy_time(const PathCosts& path, double sent, double received, double operands) const {
  const double copied = sent + (operands > 0 && path.reduces_in_place ? 0 : received);
  return crowding_ * (copied / path.copy_rate + operands / costs_.reduce_rate);
}

double CostModel::overlapped(double first, double second) const {
  return std::max(first, second) + costs_.contention * std::min(first, second);
}

CostModel::Work CostModel::between_groups(const Algorithm& algorithm, const Call& call,
                                          const Demand& demand) const {
  const Pattern& pattern = *algorithm.pattern;
  const Shape& shape = demand.between;
  if (shape.rounds == 0) return {};
  const bool backwards = info(call.collective).reduces;
  const bool there_and_back =
      call.collective == Collective::all_reduce
          ? pattern.all_reduce != AllReduce::one_round
          : call.collective == Collective::barrier && pattern.all_reduce == AllReduce::through_root;
  const double passes = there_and_back ? 2 : 1;

  // The host with the fewest border ranks has the busiest, and they answer every lane of the other hosts.
  const double width = algorithm.hierarchical ? std::min(demand.lanes, hosts_.fewest_borders) : 1;
  const double out = shape.load / width;
  const bool fans_out = shape.crossing == Crossing::from_root || shape.crossing == Crossing::one_rank;
  const double in = fans_out ? out / shape.messages : out;
  const double operands = out + (pattern.direct || fans_out ? out / shape.messages : out);

  const auto busy_on = [&](const PathCosts& path) {
    return (backwards ? busy_time(path, in, out, operands) : 0) +
           (!backwards || there_and_back ? busy_time(path, out, in, 0) : 0);
  };

  // In a flat algorithm, a ring's rounds and a direct exchange's messages stay on a host in part.
  const bool flat = !algorithm.hierarchical && hosts_.groups > 1;
  const double far_rounds =
      flat && shape.crossing == Crossing::neighbours ? std::min(shape.rounds, hosts_.groups) : shape.rounds;
  const double far = flat && pattern.direct ? (ranks_.world - hosts_.fewest_ranks) / (ranks_.world - 1.0) : 1;
  Work work;
  work.latency = passes * (far_rounds * outer_.latency + (shape.rounds - far_rounds) * local_.latency);
  work.overhead =
      passes * shape.messages * demand.lanes / width * (far * outer_.overhead + (1 - far) * local_.overhead);
  work.busy = far * busy_on(outer_) + (1 - far) * busy_on(local_);
  work.host_bytes = passes * host_bytes(algorithm, shape);
  work.wire = work.host_bytes / wire_rate_;
  if (shape.load > 0) work.serial = overlapped(work.busy, work.wire) * shape.path / shape.load;
  return work;
}

CostModel::Work CostModel::inside_host(const Call& call, const Demand& demand, GroupKind kind) const {
  Work work;
  if (kind.ranks == 1) return work;
  const auto add_stage = [&](double sent, double received, double operands) {
    work.latency += local_.latency;
    work.overhead += (kind.ranks - 1) * local_.overhead;
    work.busy += busy_time(local_, sent, received, operands);
  };
  const double width = std::min(demand.lanes, kind.borders);
  const double carried = demand.vector_bytes / width;
  const double not_carried = demand.vector_bytes - carried;
  const double for_the_others = carried * (kind.ranks - 1);
  const auto combine = [&] { add_stage(not_carried, for_the_others, carried * kind.ranks); };
  const auto spread = [&] { add_stage(for_the_others, not_carried, 0); };
  // Between the border ranks and the root, or the ranks that are not their own carriers.
  const auto hand_over = [&] {
    if (info(call.collective).rooted) {
      add_stage(not_carried, carried, 0);
    } else if (width < kind.ranks) {
      const double sources = call.collective == Collective::all_to_all ? ranks_.world : 1;
      add_stage(sources * carried * kind.ranks / ranks_.world, 0, 0);
    }
  };
  switch (call.collective) {
    case Collective::all_reduce:
    case Collective::barrier:
      combine();
      spread();
      break;
    case Collective::reduce_scatter:
    case Collective::reduce:
      combine();
      hand_over();
      break;
    case Collective::all_gather:
    case Collective::broadcast:
    case Collective::all_to_all:
      spread();
      hand_over();
      break;
    case Collective::gather:
    case Collective::scatter:
      add_stage(carried * kind.ranks / ranks_.world, 0, 0);
      hand_over();
      break;
  }
  return work;
}

}  // namespace mixccl
