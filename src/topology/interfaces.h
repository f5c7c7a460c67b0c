// Network interfaces: which exist, and which of them to use.
#pragma once

#include <vector>

#include "base/settings.h"
#include "topology/machine.h"

namespace mixccl {

struct Interface {
  Nic nic;
  bool up = true;  // and has a carrier
  bool loopback = false;
};

// All interfaces of the calling thread's network namespace, in the kernel's order.
std::vector<Interface> list_interfaces();

// Those that the settings name. Otherwise the best kind among those not excluded: ordinary ones, else
// container plumbing, else those with only a link-local address. Throws if a name leads to nothing usable.
std::vector<Nic> choose_nics(const std::vector<Interface>& interfaces, const Settings& settings);

}  // namespace mixccl
