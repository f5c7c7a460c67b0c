// Making a link use the NIC that it is meant to.
//
// Linux picks the NIC of a reply by its destination alone, and lets any NIC answer ARP for any address of the
// host. Left alone, NICs that share a subnet, or that each have a gateway, would all talk through one.
#pragma once

#include <string>
#include <vector>

#include "base/fd.h"
#include "transport/connect/endpoint.h"

namespace mixccl {

struct ExtraListeners {
  std::vector<Fd> sockets;
  std::string handicap;  // a warning, if a NIC that has no other way to get links got none
};

// Further listeners on the port of `listener`, one confined to each NIC whose subnet is routed through
// another. A caller that is confined to its own NIC would not hear a reply from that other one.
ExtraListeners listen_on_shadowed_nics(const Fd& listener, const Machine& machine);

// Tells the neighbours which of the IPv4 twins has which address. They correct their ARP caches within two
// seconds.
void announce_twins(const Machine& machine);

// Makes an accepted TCP connection answer through `nic`, where that is safe. False: it came in through a twin
// of `nic`, and would only add to the twin's load.
bool steer(const Fd& socket, const Machine& machine, const std::string& nic);

}  // namespace mixccl
