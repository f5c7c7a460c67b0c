#include "topology/topology.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "base/error.h"

namespace mixccl {
namespace {

// Adds the NIC unless the host has it. Ranks in different containers may each have an "eth0" of their own.
int index_of(Host& host, const Nic& nic) {
  const auto shares_address = [&](const NicAddress& address) {
    return std::ranges::any_of(nic.addresses, [&](const NicAddress& own) { return own.ip == address.ip; });
  };
  const auto found = std::ranges::find_if(host.nics, [&](const Nic& known) {
    return known.name == nic.name &&
           (nic.addresses.empty() || std::ranges::any_of(known.addresses, shares_address));
  });
  const int index = static_cast<int>(found - host.nics.begin());
  if (found == host.nics.end()) host.nics.push_back(nic);
  return index;
}

}  // namespace

Topology make_topology(const std::vector<const Machine*>& machines, const std::vector<std::string>& vendors) {
  if (machines.size() != vendors.size()) {
    fail(MIXCCL_INVALID_ARGUMENT, "a topology of {} ranks was given {} vendors", machines.size(),
         vendors.size());
  }
  Topology topology;
  std::map<std::string_view, int> host_by_key;
  std::vector<std::set<int>> cpus;  // by host
  for (int rank = 0; rank < static_cast<int>(machines.size()); ++rank) {
    const Machine& machine = *machines[rank];
    const auto [entry, is_new] = host_by_key.emplace(machine.host_key, topology.hosts.size());
    if (is_new) {
      topology.hosts.push_back({.name = machine.hostname});
      cpus.emplace_back();
    }
    Host& host = topology.hosts[entry->second];
    host.ranks.push_back(rank);
    cpus[entry->second].insert(machine.cpus.begin(), machine.cpus.end());
    host.cores = static_cast<int>(cpus[entry->second].size());

    Place place{.host = entry->second, .vendor = vendors[rank]};
    for (int own = 0; own < static_cast<int>(machine.nics.size()); ++own) {
      const int shared = index_of(host, machine.nics[own]);
      if (std::ranges::count(machine.near_nics, own) != 0) place.near_nics.push_back(shared);
    }
    std::ranges::sort(place.near_nics);
    topology.places.push_back(std::move(place));
  }
  return topology;
}

}  // namespace mixccl
