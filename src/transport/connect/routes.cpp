#include "transport/connect/routes.h"

#include <algorithm>

#include "topology/subnet.h"
#include "transport/connect/routing.h"

namespace mixccl {
namespace {

using Tier = Route::Tier;

template <class Test>
bool any_address(const Machine& machine, Test test) {
  return std::ranges::any_of(machine.nics,
                             [&](const Nic& nic) { return std::ranges::any_of(nic.addresses, test); });
}

bool only_link_local(const Nic& nic) {
  return std::ranges::all_of(nic.addresses, is_link_local, &NicAddress::ip);
}

class Planner {
 public:
  Planner(const Endpoint& self, const Endpoint& peer)
      : here_(self.machine), there_(peer.machine), port_(peer.port) {}

  std::vector<Route> plan() {
    if (here_.network_key == there_.network_key) {
      add("127.0.0.1", {}, {.tier = Tier::preferred, .local_nic = "lo", .remote_nic = "lo"});
      add("::1", {}, {.tier = Tier::last_resort, .local_nic = "lo", .remote_nic = "lo"});
      return std::move(routes_);
    }
    const std::size_t count = there_.nics.size();
    for (std::size_t shift = 0; shift < count; ++shift) {
      for (std::size_t i = 0; i < here_.nics.size(); ++i)
        add_pair(here_.nics[i], there_.nics[(i + shift) % count]);
    }
    for (const Nic& remote : there_.nics) {
      for (const NicAddress& to : remote.addresses) {
        if (is_link_local(to.ip) || is_ours(to.ip)) continue;
        add(to.ip, {},
            {.tier = Tier::last_resort, .local_nic = look_up_route(to.ip).device, .remote_nic = remote.name});
      }
    }
    return std::move(routes_);
  }

 private:
  void add(const std::string& to, const std::string& from, Route route) {
    const auto address = Address::numeric(to, port_);
    if (!address) return;
    route.to = *address;
    route.from = Address::numeric(from, 0).value_or(Address());
    routes_.push_back(std::move(route));
  }

  // Such as loopback's, or that of a bridge which every host has.
  bool is_ours(const std::string& ip) const {
    return in_subnet(ip, {"127.0.0.0", 8}) || ip == "::1" ||
           any_address(here_, [&](const NicAddress& own) { return own.ip == ip; });
  }

  void add_pair(const Nic& local, const Nic& remote) {
    // IPv6 resolves a link-local address on one NIC alone, so it shows truly which NICs share a switch.
    const bool link_local = needs_link_local(local, remote) && add_link_local(local, remote);
    for (const NicAddress& to : remote.addresses) {
      if (is_link_local(to.ip) || is_ours(to.ip)) continue;
      const NicAddress* from = source_for(local, to.ip);
      if (from == nullptr) continue;
      const bool natural = look_up_route(to.ip, from->ip).device == local.name;
      if (!natural && !in_subnet(to.ip, *from) && !has_gateway(to.ip, from->ip, local.name)) continue;
      add(to.ip, from->ip,
          {.tier = link_local ? Tier::backup : Tier::preferred,
           .confined = !natural,
           .local_nic = local.name,
           .remote_nic = remote.name});
    }
  }

  // Not where subnets tell the pairs apart: every address that is tried in vain takes a neighbour entry.
  bool needs_link_local(const Nic& local, const Nic& remote) const {
    for (const NicAddress& from : local.addresses) {
      for (const NicAddress& to : remote.addresses) {
        if (is_link_local(to.ip) || !in_subnet(to.ip, from)) continue;
        const bool twins = has_twin(here_, local, from) || has_twin(there_, remote, to);
        if (twins || look_up_route(to.ip, from.ip).device != local.name) return true;
      }
    }
    return only_link_local(local) || only_link_local(remote);
  }

  bool add_link_local(const Nic& local, const Nic& remote) {
    const auto to = std::ranges::find_if(remote.addresses, is_link_local, &NicAddress::ip);
    if (to == remote.addresses.end() ||
        std::ranges::none_of(local.addresses, is_link_local, &NicAddress::ip)) {
      return false;
    }
    add(to->ip + "%" + local.name, {}, {.local_nic = local.name, .remote_nic = remote.name});
    return true;
  }

  // No NIC takes a detour through a router to an address that another NIC has on its own subnet.
  const NicAddress* source_for(const Nic& local, const std::string& to) const {
    const bool direct = any_address(here_, [&](const NicAddress& own) { return in_subnet(to, own); });
    const auto found = std::ranges::find_if(local.addresses, [&](const NicAddress& own) {
      return direct ? in_subnet(to, own) : is_ipv6(own.ip) == is_ipv6(to) && !is_link_local(own.ip);
    });
    return found == local.addresses.end() ? nullptr : &*found;
  }

  const Machine& here_;
  const Machine& there_;
  std::uint16_t port_;
  std::vector<Route> routes_;
};

}  // namespace

std::vector<Route> plan_routes(const Endpoint& self, const Endpoint& peer) {
  return Planner(self, peer).plan();
}

}  // namespace mixccl
