#include "transport/connect/steering.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "base/log.h"
#include "topology/subnet.h"
#include "transport/connect/routing.h"
#include "transport/connect/socket.h"

namespace mixccl {
namespace {

constexpr std::uint16_t kDiscardPort = 9;

// Another address of the same subnet, to ask the routing table about.
std::string neighbour_of(const NicAddress& address) {
  const int family = is_ipv6(address.ip) ? AF_INET6 : AF_INET;
  std::array<unsigned char, 16> raw{};
  inet_pton(family, address.ip.c_str(), raw.data());
  raw[address.prefix / 8] ^= 0x80 >> (address.prefix % 8);
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(family, raw.data(), text.data(), text.size());
}

bool is_shadowed(const Nic& nic, const NicAddress& address) {
  if (is_link_local(address.ip) || address.prefix >= (is_ipv6(address.ip) ? 127 : 31)) return false;
  const Egress egress = look_up_route(neighbour_of(address), address.ip);
  return !egress.device.empty() && egress.device != nic.name && !egress.gateway;
}

bool share_port(const Fd& socket, int on) {
  return setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof on) == 0;
}

// Corrects the neighbours' ARP caches, which takes them up to two seconds. A gratuitous ARP needs a
// privilege, but any request names its sender: so each NIC asks the wire for the address of its own twin.
// Nobody answers that, and the datagram is never sent.
void announce_twins(const Machine& machine) {
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      const std::string twin = twin_address(machine, nic, own);
      if (twin.empty() || is_ipv6(twin)) continue;
      const auto from = Address::numeric(own.ip, 0);
      const auto to = Address::numeric(twin, kDiscardPort);
      const Fd line(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
      if (from && to && bind_to_device(line.get(), nic.name) &&
          bind(line.get(), from->data(), from->size()) == 0) {
        sendto(line.get(), "", 0, 0, to->data(), to->size());
      }
    }
  }
}

}  // namespace

std::vector<Fd> listen_on_shadowed_nics(const Fd& listener, const Machine& machine) {
  const std::uint16_t port = Address::of_socket(listener.get()).port();
  std::vector<Fd> listeners;
  // Shared only now that it is bound, so that another switchboard still finds the port taken.
  share_port(listener, 1);
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      const auto address = Address::numeric(own.ip, port);
      if (!address || !is_shadowed(nic, own)) continue;
      try {
        listeners.push_back(listen_at(*address, nic.name));
      } catch (const Error& error) {
        log_info(fmt::format("{} may stay unused: {}", nic.name, error.what()));
      }
    }
  }
  share_port(listener, 0);
  return listeners;
}

bool steer(const Fd& socket, const Machine& machine, const std::string& nic_name) {
  const std::string own_ip = Address::of_socket(socket.get()).ip();
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      // A link-local connection is tied to its interface already.
      if (nic.name != nic_name || own.ip != own_ip || is_link_local(own.ip)) continue;
      const std::string arrival = arrival_device(socket.get());
      if (!twin_address(machine, nic, own).empty()) {
        if (arrival.empty() || arrival == nic.name) return true;
        announce_twins(machine);
        return !is_shadowed(nic, own);
      }
      const std::string caller = Address::of_peer(socket.get()).ip();
      if (arrival == nic.name && look_up_route(caller, own.ip).device != nic.name &&
          has_gateway(caller, own.ip, nic.name)) {
        bind_to_device(socket.get(), nic.name);
      }
    }
  }
  return true;
}

}  // namespace mixccl
