// Arithmetic on numeric addresses of both families. Malformed text is in no subnet.
#pragma once

#include <string>

#include "topology/machine.h"

namespace mixccl {

bool is_ipv6(const std::string& ip);
// In fe80::/10: such an address means something only together with an interface.
bool is_link_local(const std::string& ip);
bool in_subnet(const std::string& ip, const NicAddress& subnet);
// NICs of one machine that share a subnet are twins. Whether `nic` has one in the subnet of `address`.
bool has_twin(const Machine& machine, const Nic& nic, const NicAddress& address);

}  // namespace mixccl
