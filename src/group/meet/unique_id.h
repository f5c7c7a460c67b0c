#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "group/meet/service.h"
#include "mixccl/mixccl.h"
#include "topology/machine.h"
#include "transport/connect/socket.h"

namespace mixccl::meet {

// What a mixccl_unique_id_t holds: the way to a single-use store in the process that made it.
struct UniqueId {
  JobKey key;
  std::uint16_t port = 0;
  std::uint64_t network = 0;     // a hash of the maker's network key
  std::vector<std::string> ips;  // best first

  static UniqueId describe(const JobKey& key, std::uint16_t port, const Machine& maker);
  // Keeps as many addresses as fit.
  mixccl_unique_id_t pack() const;
  // Throws if the bytes are not an id, or were changed.
  static UniqueId unpack(const mixccl_unique_id_t& id);

  Credentials credentials() const;
  std::vector<Address> addresses_from(const Machine& here) const;
};

}  // namespace mixccl::meet
