#pragma once

#include <string>
#include <vector>

#include "topology/machine.h"

namespace mixccl {

// Indices of the NICs nearest to these CPUs, ascending. A NIC of unknown place, such as a bond, counts as
// near, and so do all in a build without hwloc. `xml` names an hwloc description to use for the machine.
std::vector<int> nearest_nics(const std::vector<Nic>& nics, const std::vector<int>& cpus,
                              const std::string& xml = {});

}  // namespace mixccl
