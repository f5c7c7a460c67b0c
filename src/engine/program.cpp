#include "engine/program.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/fingerprint.h"
#include "engine/protocol.h"
#include "plan/layout.h"
#include "plan/planner.h"

namespace mixccl {
namespace {

using Caching = Program::Caching;

template <class Visit>
void for_each_read(const Step& step, Visit visit) {
  if (step.kind == StepKind::send) std::ranges::for_each(step.slots, visit);
  for (const Operand& operand : step.operands) visit(operand.slot);
}

// Gives each block of a message of large blocks a message of its own, which a reduction can then read in the
// transport's memory. Both ends know the same sizes, and so number the messages alike.
Plan with_large_blocks_apart(const Call& call, const Schedule& schedule) {
  constexpr std::size_t kLeastApart = std::size_t{64} << 10;
  const Plan& plan = schedule.plan;
  const auto is_large = [&](Slot slot) {
    return piece_bytes(block_extent(call, plan, slot).bytes, schedule.chunks) >= kLeastApart;
  };
  Plan result{plan.blocks, plan.scratch};
  std::vector<std::uint32_t> first_of{0};  // by step of `plan`, and one beyond
  std::map<std::pair<StepKind, int>, std::uint32_t> ordinals;
  for (Step step : plan.steps) {
    for (const std::uint32_t earlier : std::exchange(step.after, {})) {
      for (std::uint32_t part = first_of[earlier]; part < first_of[earlier + 1]; ++part)
        step.after.push_back(part);
    }
    const bool apart = step.slots.size() > 1 && std::ranges::all_of(step.slots, is_large);
    const std::vector<Slot> slots = apart ? std::exchange(step.slots, {}) : std::vector<Slot>(1);
    for (const Slot slot : slots) {
      if (apart) step.slots = {slot};
      step.ordinal = ordinals[{step.kind, step.peer}]++;
      result.steps.push_back(step);
    }
    first_of.push_back(result.steps.size());
  }
  return result;
}

class Compiler {
 public:
  Compiler(const Call& call, const Schedule& schedule, int ranks, Program& program)
      : call_(call),
        plan_(with_large_blocks_apart(call, schedule)),
        ranks_(ranks),
        program_(program),
        scratch_(plan_.scratch.size()) {}

  void compile() {
    survey();
    program_.instructions.resize(plan_.steps.size());
    for (std::uint32_t index = 0; index < plan_.steps.size(); ++index) {
      const Step& step = plan_.steps[index];
      Program::Instruction& instruction = program_.instructions[index];
      instruction.kind = step.kind;
      instruction.waits = step.after.size();
      for (const std::uint32_t earlier : step.after) {
        program_.instructions[earlier].then.push_back(index);
        instruction.after_send |= plan_.steps[earlier].kind == StepKind::send;
      }
      if (step.kind == StepKind::send || step.kind == StepKind::receive) {
        compile_message(step, index, instruction);
      } else {
        compile_local(step, index, instruction);
      }
    }
  }

 private:
  struct Scratch {
    std::size_t offset = 0;
    std::uint32_t readers = 0;
    std::uint32_t receive = Program::kNone;  // a message that holds nothing else
  };

  void survey() {
    for (std::uint32_t slot = 0; slot < scratch_.size(); ++slot) {
      scratch_[slot].offset = program_.scratch_bytes;
      program_.scratch_bytes +=
          piece_bytes(block_extent(call_, plan_, {Area::scratch, slot}).bytes, program_.chunks);
    }
    // In place, a reduction's output was read a moment ago, and a streaming store would only evict it.
    const bool just_read = call_.in_place && info(call_.collective).reduces;
    caching_.assign(std::max<std::size_t>(plan_.blocks, ranks_),
                    just_read ? Caching::cached : Caching::streamed);
    std::vector<int> peers;
    std::size_t written = 0;
    const auto note_write = [&](Slot slot) {
      if (slot.area == Area::output) written += block_extent(call_, plan_, slot).bytes;
    };
    for (const Step& step : plan_.steps) {
      for_each_read(step, [&](Slot slot) {
        if (slot.area == Area::scratch) ++scratch_[slot.index].readers;
        if (slot.area != Area::output) return;
        const auto most = step.kind == StepKind::send ? Caching::streamed_if_shared : Caching::cached;
        caching_[slot.index] = std::min(caching_[slot.index], most);
      });
      if (step.kind == StepKind::send || step.kind == StepKind::receive) peers.push_back(step.peer);
      if (step.kind == StepKind::receive) std::ranges::for_each(step.slots, note_write);
      if (!step.operands.empty()) note_write(step.target);
    }
    program_.large = written >= kLeastStreamed;
    std::ranges::sort(peers);
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    for (const int peer : peers) program_.partners.push_back({.rank = peer});
  }

  Program::Place place_of(Slot slot) const {
    Program::Place place{.area = slot.area, .block = block_extent(call_, plan_, slot)};
    place.piece = piece_bytes(place.block.bytes, program_.chunks);
    if (slot.area == Area::scratch) place.block.offset = scratch_[slot.index].offset;
    if (place.block.bytes == 0) place.block.offset = 0;  // its buffer may be null
    if (program_.large && slot.area == Area::output) place.caching = caching_[slot.index];
    return place;
  }

  void compile_message(const Step& step, std::uint32_t index, Program::Instruction& instruction) {
    instruction.partner = program_.partner_of(step.peer);
    instruction.ordinal = step.ordinal;
    std::size_t bytes = 0;
    for (const Slot slot : step.slots) {
      const Program::Place place = place_of(slot);
      bytes += place.block.bytes;
      if (place.block.bytes != 0 && !extend_last(instruction.places, place))
        instruction.places.push_back(place);
    }
    Program::Partner& partner = program_.partners[instruction.partner];
    const bool credited = program_.chunks > 1 || bytes > kLargestEager;
    if (step.kind == StepKind::send) {
      partner.outgoing += program_.chunks;
      // In an uneven all-to-all the receiver may expect another size, and must still be made to look.
      partner.gives_credit |= credited && !has_private_sizes(call_);
      return;
    }
    partner.incoming += program_.chunks + bytes;
    partner.gets_credit |= credited;
    partner.receives.resize(std::max<std::size_t>(partner.receives.size(), step.ordinal + 1));
    partner.receives[step.ordinal] = index;
    if (step.slots.size() == 1 && step.slots[0].area == Area::scratch)
      scratch_[step.slots[0].index].receive = index;
  }

  bool extend_last(std::vector<Program::Place>& places, const Program::Place& place) const {
    if (places.empty() || program_.chunks > 1) return false;
    Program::Place& last = places.back();
    if (last.area != place.area || last.block.offset + last.block.bytes != place.block.offset) return false;
    last.piece = last.block.bytes += place.block.bytes;
    return true;
  }

  void compile_local(const Step& step, std::uint32_t index, Program::Instruction& instruction) {
    instruction.target = place_of(step.target);
    std::uint32_t held = 0;
    for (const Operand& operand : step.operands) {
      Program::Place& place = instruction.places.emplace_back(place_of(operand.slot));
      place.origin = operand.origin;
      held += operand.ranks;
      if (operand.slot.area != Area::scratch) continue;
      const Scratch& scratch = scratch_[operand.slot.index];
      if (scratch.readers == 1 && scratch.receive != Program::kNone) {
        place.lender = scratch.receive;
        program_.instructions[scratch.receive].borrower = index;
      }
    }
    if (step.kind != StepKind::reduce || call_.op != MIXCCL_AVG) return;
    if (!info(call_.dtype).narrow) {
      if (held == static_cast<std::uint32_t>(ranks_)) instruction.divisor = held;
      return;
    }
    // A partial sum could overflow a narrow float, and a pre-scaled one underflow; a partial mean does
    // neither.
    instruction.divisor = held;
    if (held == step.operands.size()) return;
    for (const Operand& operand : step.operands) instruction.weights.push_back(operand.ranks);
  }

  const Call& call_;
  const Plan plan_;
  int ranks_;
  Program& program_;
  std::vector<Scratch> scratch_;
  std::vector<Caching> caching_;  // by output block
};

}  // namespace

Program::Program(const Call& call, const Schedule& schedule, int ranks)
    : fingerprint(fingerprint_of(call)),
      dtype(call.dtype),
      op(call.op == MIXCCL_AVG || call.op == MIXCCL_PREMUL_SUM ? MIXCCL_SUM : call.op),
      premultiplied(call.op == MIXCCL_PREMUL_SUM),
      chunks(schedule.chunks),
      window(std::min(schedule.window, schedule.chunks)) {
  Compiler(call, schedule, ranks, *this).compile();
}

std::uint32_t Program::partner_of(int rank) const {
  const auto found = std::ranges::lower_bound(partners, rank, {}, &Partner::rank);
  return found != partners.end() && found->rank == rank ? static_cast<std::uint32_t>(found - partners.begin())
                                                        : kNone;
}

}  // namespace mixccl
