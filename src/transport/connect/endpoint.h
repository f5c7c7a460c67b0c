#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "topology/machine.h"

namespace mixccl {

using EndpointId = std::array<unsigned char, 16>;  // random

// How to reach one engine.
struct Endpoint {
  EndpointId id{};
  Machine machine;
  std::uint16_t port = 0;  // on all of the machine's addresses
  bool shares_memory = true;

  std::string serialize() const;
  // Throws on anything malformed.
  static Endpoint parse(std::string_view text);
};

}  // namespace mixccl
