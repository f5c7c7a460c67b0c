// Where the blocks of a plan, and their pieces, lie in a call's buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "plan/call.h"
#include "plan/plan.h"

namespace mixccl {

// The size of all but the last pieces when `bytes` are cut into `pieces`. Cuts fall on cache lines, and so
// between the elements of every type.
constexpr std::size_t piece_bytes(std::size_t bytes, std::size_t pieces) {
  constexpr std::size_t kLine = 64;
  return ((bytes + pieces - 1) / pieces + kLine - 1) / kLine * kLine;
}

// Piece `index` of `whole`. The last ones may be short or empty.
constexpr Extent piece_of(Extent whole, std::size_t piece, std::size_t index) {
  const std::size_t begin = std::min(whole.bytes, piece * index);
  return {whole.offset + begin, std::min(piece, whole.bytes - begin)};
}

// The whole block that `slot` names. For scratch, only the size has a meaning.
inline Extent block_extent(const Call& call, const Plan& plan, Slot slot) {
  const CollectiveInfo& collective = info(call.collective);
  const std::uint32_t block = slot.area == Area::scratch ? plan.scratch[slot.index] : slot.index;
  if (!collective.input_by_rank && !collective.output_by_rank) {
    return piece_of({0, call.bytes}, piece_bytes(call.bytes, std::max(plan.blocks, 1U)), block);
  }
  const bool of_output =
      !collective.input_by_rank || (collective.output_by_rank && slot.area == Area::output);
  const auto& parts = of_output ? call.output_parts : call.input_parts;
  const Extent part = parts.empty() ? Extent{block * call.bytes, call.bytes} : parts[block];
  return slot.area == (of_output ? Area::output : Area::input) ? part : Extent{0, part.bytes};
}

}  // namespace mixccl
