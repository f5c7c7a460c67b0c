#include "transport/connect/steering.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/error.h"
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

// The twin may be a NIC that the settings leave out.
bool shares_subnet(const Machine& machine, const Nic& nic, const NicAddress& address) {
  return has_twin(machine, nic, address) || is_shadowed(nic, address);
}

bool share_port(const Fd& socket, int on) {
  return setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof on) == 0;
}

}  // namespace

ExtraListeners listen_on_shadowed_nics(const Fd& listener, const Machine& machine) {
  const std::uint16_t port = Address::of_socket(listener.get()).port();
  ExtraListeners listeners;
  // Shared only now that it is bound, so that another switchboard still finds the port taken.
  share_port(listener, 1);
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      const auto address = Address::numeric(own.ip, port);
      if (!address || !is_shadowed(nic, own)) continue;
      try {
        listeners.sockets.push_back(listen_at(*address, nic.name));
      } catch (const Error& error) {
        if (std::ranges::any_of(nic.addresses, is_link_local, &NicAddress::ip)) continue;
        listeners.handicap =
            fmt::format("{} shares its subnet with another NIC, and may stay unused: {}; enable IPv6 on both",
                        nic.name, error.what());
      }
    }
  }
  share_port(listener, 0);
  return listeners;
}

// A gratuitous ARP needs a privilege, but any request names its sender. So each NIC asks who has the
// subnet's own number. No host does, so the kernel repeats the request past the second for which neighbours
// cling to a new entry, and never sends the datagram.
void announce_twins(const Machine& machine) {
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      const auto from = Address::numeric(own.ip, 0);
      if (!from || is_ipv6(own.ip) || own.prefix < 1 || own.prefix > 30 || !shares_subnet(machine, nic, own))
        continue;
      sockaddr_in subnet{.sin_family = AF_INET, .sin_port = htons(kDiscardPort)};
      inet_pton(AF_INET, own.ip.c_str(), &subnet.sin_addr);
      subnet.sin_addr.s_addr &= htonl(~0U << (32 - own.prefix));
      const Fd line(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
      if (bind_to_device(line.get(), nic.name) && bind(line.get(), from->data(), from->size()) == 0) {
        sendto(line.get(), "", 0, MSG_DONTROUTE, reinterpret_cast<const sockaddr*>(&subnet), sizeof subnet);
      }
    }
  }
}

bool steer(const Fd& socket, const Machine& machine, const std::string& nic_name) {
  const std::string own_ip = Address::of_socket(socket.get()).ip();
  for (const Nic& nic : machine.nics) {
    for (const NicAddress& own : nic.addresses) {
      // A link-local connection is tied to its interface already.
      if (nic.name != nic_name || own.ip != own_ip || is_link_local(own.ip)) continue;
      const std::string arrival = arrival_device(socket.get());
      if (shares_subnet(machine, nic, own)) {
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
