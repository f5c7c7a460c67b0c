#pragma once

#include <cstdint>
#include <vector>

#include "device/device.h"
#include "engine/program.h"
#include "engine/request.h"
#include "engine/roster.h"

namespace mixccl {

// Runs a small program of one round in a straight line, through its partners' hatches: at this size the
// pipeline's bookkeeping would cost more than the messages. It takes nothing in until all that it needs is
// there, so when anything is late or unexpected, the pipeline can go on from the sends already made. Under
// the engine's lock.
class Sprint {
 public:
  Sprint(Roster& roster, const Device& device) : roster_(roster), device_(device) {}

  static bool suits(const Program& program, const Roster& roster);

  // True if the call has finished. Else the first sends have.
  bool run(const Program& program, const CollectiveRequest& request, std::uint64_t sequence);
  std::uint32_t take_sends_made() { return std::exchange(sends_made_, 0); }

 private:
  Roster& roster_;
  const Device& device_;
  std::uint32_t sends_made_ = 0;
};

}  // namespace mixccl
