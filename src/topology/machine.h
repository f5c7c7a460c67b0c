// What a process finds out about the place where it runs.
#pragma once

#include <string>
#include <vector>

#include "base/settings.h"

namespace mixccl {

struct NicAddress {
  std::string ip;  // numeric, IPv4 or IPv6
  int prefix = 0;  // bits of the subnet
};

struct Nic {
  std::string name;
  double bytes_per_second = 0;  // as the driver reports it; 0: unknown
  std::vector<NicAddress> addresses;
};

struct Machine {
  std::string hostname;        // for messages only
  std::string kernel_key;      // equal: the processes compete for the same cores
  std::string network_key;     // equal: they share a loopback interface and abstract Unix sockets
  std::string host_key;        // equal: one host of the topology; they should be able to share memory
  std::vector<int> cpus;       // that this process may run on
  std::vector<Nic> nics;       // usable and allowed by the settings, loopback aside unless it was named
  std::vector<int> near_nics;  // indices into `nics`: those nearest to this process's cores
};

// Throws if the settings name an interface that does not exist.
Machine discover_machine(const Settings& settings);

}  // namespace mixccl
