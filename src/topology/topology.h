// Who is where. Plain data that all ranks of a communicator agree on; never changed once it is shared.
#pragma once

#include <string>
#include <vector>

#include "topology/machine.h"

namespace mixccl {

struct Host {
  std::string name;
  std::vector<Nic> nics;
  std::vector<int> ranks;  // ascending
  int cores = 0;           // that its ranks may use between them; 0: unknown
};

struct Place {
  int host = 0;
  std::string vendor = "host";  // the ranks of one vendor form an island; host memory counts as a vendor
  std::vector<int> near_nics;   // indices into the host's NICs; empty: near to none
};

struct Topology {
  std::vector<Host> hosts;    // in the order of their lowest ranks
  std::vector<Place> places;  // by rank
  bool shared_memory = true;  // false: the ranks of a host talk over TCP too

  int size() const { return static_cast<int>(places.size()); }
};

// `machines` and `vendors` are by rank.
Topology make_topology(const std::vector<const Machine*>& machines, const std::vector<std::string>& vendors);

}  // namespace mixccl
