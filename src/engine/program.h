// A schedule worked out for one call's sizes: all that running it needs, in flat arrays. Immutable.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/device.h"
#include "plan/call.h"
#include "plan/plan.h"
#include "transport/wire.h"

namespace mixccl {

struct Program {
  static constexpr std::uint32_t kNone = ~std::uint32_t{0};

  // How an output block is written in a call too large for the caches.
  enum class Caching : std::uint8_t {
    cached,
    // Only sends read it. Peers that map it read it faster from memory than from this core's cache.
    streamed_if_shared,
    streamed,  // no step reads it
  };

  // A block, or a run of adjacent ones. Scratch holds only the current piece, at `block.offset`.
  struct Place {
    Area area = Area::input;
    Caching caching = Caching::cached;
    Extent block;
    std::size_t piece = 0;
    std::uint32_t lender = kNone;  // of an operand: the receive that may leave it in the transport's memory
    int origin = -1;               // of an operand: see Operand
  };

  struct Instruction {
    StepKind kind = StepKind::copy;
    std::uint32_t partner = 0;  // send, receive: index into `partners`
    std::uint32_t ordinal = 0;
    std::vector<Place> places;  // the message's parts, or the operands
    Place target;
    std::vector<double> weights;  // reduce: see Reduction::factors
    std::uint32_t divisor = 1;
    // receive: the one step that reads it, if that can do so in the transport's memory.
    std::uint32_t borrower = kNone;
    bool after_send = false;  // waits for a send, which may in turn wait for the peer to end a loan
    std::uint32_t waits = 0;
    std::vector<std::uint32_t> then;
  };

  // A rank that this one exchanges messages with.
  struct Partner {
    int rank = 0;
    std::vector<std::uint32_t> receives;  // instructions, by ordinal
    std::uint64_t incoming = 0;           // of the whole call: its bytes, plus one for each message
    std::uint64_t outgoing = 0;           // messages of the whole call
    // Whether the receiver is sure to give credit unasked.
    bool gives_credit = false;
    bool gets_credit = false;
  };

  Program(const Call& call, const Schedule& schedule, int ranks);

  // Index into `partners`, or kNone.
  std::uint32_t partner_of(int rank) const;

  // Does a reduce or copy instruction whose target is not empty.
  void compute(const Device& device, const Instruction& step, std::span<const std::byte* const> operands,
               std::span<const double> factors, std::span<std::byte> target, bool streaming) const {
    if (step.kind == StepKind::copy) return device.copy(target.data(), operands[0], target.size(), streaming);
    device.reduce({.dtype = dtype,
                   .op = op,
                   .inputs = operands,
                   .factors = factors,
                   .divisor = step.divisor,
                   .output = target.data(),
                   .count = target.size() >> std::countr_zero(info(dtype).size),
                   .streaming = streaming});
  }

  Fingerprint fingerprint;
  bool large = false;    // some block may be streamed
  bool sprints = false;  // see Sprint
  DType dtype;
  Op op;  // as Reduction takes it
  bool premultiplied;
  std::uint32_t chunks;
  std::uint32_t window;
  std::size_t scratch_bytes = 0;  // for each chunk in the window
  std::vector<Instruction> instructions;
  std::vector<Partner> partners;  // by ascending rank
};

}  // namespace mixccl
