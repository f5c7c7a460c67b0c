// What travels on a TCP link: frames, each followed by `size` bytes of a message.
#pragma once

#include <cstdint>

#include "transport/wire.h"

namespace mixccl::tcp {

inline constexpr std::uint16_t kFrameMagic = 0x7863;
// The sender waits for the acknowledgement of this frame and of all before it.
inline constexpr std::uint16_t kAnswerNow = 1;

struct Frame {
  std::uint16_t magic = kFrameMagic;
  std::uint16_t flags = 0;
  std::uint32_t size = 0;
  // Counts the channel's fragments from 1, and stays with a fragment that is resent. A bare frame has 0, and
  // carries only `flags` and `received`.
  std::uint64_t number = 0;
  // How many fragments have come the other way on this link. A link keeps their order, so a count names them.
  std::uint64_t received = 0;
  std::uint64_t total = 0;
  std::uint64_t offset = 0;
  Header header;
};
static_assert(sizeof(Frame) == 88);

}  // namespace mixccl::tcp
