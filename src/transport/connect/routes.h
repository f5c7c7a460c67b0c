// The ways to try to a peer in another process, over TCP.
#pragma once

#include <string>
#include <vector>

#include "transport/connect/endpoint.h"
#include "transport/connect/socket.h"

namespace mixccl {

struct Route {
  enum class Tier {
    preferred,    // one of a pair of NICs' own ways
    backup,       // tried for NICs that the preferred routes leave unused
    last_resort,  // whatever the kernel picks; tried only while there is no link at all
  };
  Tier tier = Tier::preferred;
  Address to;
  Address from;           // empty: the kernel picks
  bool confined = false;  // to `local_nic`
  std::string local_nic;
  std::string remote_nic;
};

// Consults the routing table, and sends nothing. Within a tier, pairs of equally placed NICs come first.
std::vector<Route> plan_routes(const Endpoint& self, const Endpoint& peer);

}  // namespace mixccl
