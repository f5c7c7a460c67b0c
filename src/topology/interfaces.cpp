#include "topology/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <memory>
#include <span>

#include "base/fd.h"
#include "base/log.h"
#include "base/text.h"
#include "topology/subnet.h"

namespace mixccl {
namespace {

// IFF_LOWER_UP, whose header clashes with <net/if.h>. IFF_RUNNING follows it up to a second later.
constexpr unsigned kHasCarrier = 1U << 16;
// Of one family on one NIC. Each address costs every peer a connection attempt.
constexpr int kMaxAddresses = 4;

// What container and VM runtimes make. Such addresses tend to repeat on every host, or to be tunnels over
// a NIC that is in use already.
constexpr auto kPlumbing = std::to_array<std::string_view>(
    {"docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "flannel", "cali", "cilium", "weave",
     "tunl", "vxlan.calico", "kube-", "nodelocaldns", "vmnet", "vboxnet"});

std::span<const unsigned char> bytes_of(const sockaddr& address, int family) {
  if (family == AF_INET6) return reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr;
  return {reinterpret_cast<const unsigned char*>(&reinterpret_cast<const sockaddr_in&>(address).sin_addr), 4};
}

void add_address(Nic& nic, const ifaddrs& entry) {
  if (entry.ifa_addr == nullptr || entry.ifa_netmask == nullptr) return;
  const int family = entry.ifa_addr->sa_family;
  if (family != AF_INET && family != AF_INET6) return;
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(family, bytes_of(*entry.ifa_addr, family).data(), text.data(), text.size());
  NicAddress address{.ip = text.data()};
  for (const unsigned char byte : bytes_of(*entry.ifa_netmask, family)) address.prefix += std::popcount(byte);
  const auto alike = [&](const NicAddress& other) {
    return is_ipv6(other.ip) == is_ipv6(address.ip) && is_link_local(other.ip) == is_link_local(address.ip);
  };
  if (std::ranges::count_if(nic.addresses, alike) < kMaxAddresses) nic.addresses.push_back(address);
}

// Asks the driver, because /sys may show another network namespace than ours.
double speed_of(const std::string& name) {
  const Fd handle(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ethtool_cmd command{.cmd = ETHTOOL_GSET};
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&command);
  if (ioctl(handle.get(), SIOCETHTOOL, &request) != 0) return 0;
  const auto megabits = static_cast<std::int32_t>(ethtool_cmd_speed(&command));  // -1: unknown
  return std::max(megabits, 0) * 1e6 / 8;
}

bool usable(const Interface& interface) { return interface.up && !interface.nic.addresses.empty(); }

enum class Grade { ordinary, plumbing, link_local };

Grade grade(const Nic& nic) {
  if (std::ranges::all_of(nic.addresses, is_link_local, &NicAddress::ip)) return Grade::link_local;
  const auto names_it = [&](std::string_view prefix) { return nic.name.starts_with(prefix); };
  return std::ranges::any_of(kPlumbing, names_it) ? Grade::plumbing : Grade::ordinary;
}

// NCCL's syntax: prefixes separated by commas. A leading ^ excludes them, and then = makes them whole names.
struct Filter {
  explicit Filter(std::string_view text) : excludes(text.empty() || text.starts_with('^')) {
    if (text.starts_with('^')) text.remove_prefix(1);
    exact = text.starts_with('=');
    for (const std::string& entry : split(text.substr(exact ? 1 : 0), ',')) {
      const std::string_view name = trim(std::string_view(entry).substr(0, entry.find(':')));
      if (!name.empty()) names.emplace_back(name);
    }
  }
  bool matches(const std::string& name, const Nic& nic) const {
    return exact ? nic.name == name : nic.name.starts_with(name);
  }
  bool allows(const Nic& nic) const {
    return excludes !=
           std::ranges::any_of(names, [&](const std::string& name) { return matches(name, nic); });
  }

  bool excludes;
  bool exact = false;
  std::vector<std::string> names;
};

std::string complaint(const std::vector<Interface>& interfaces, const Settings& settings,
                      std::string_view problem) {
  std::vector<std::string> known;
  for (const auto& [nic, up, loopback] : interfaces) {
    const std::string state = nic.addresses.empty() ? "no address" : nic.addresses.front().ip;
    known.push_back(fmt::format("{} ({})", nic.name, up ? state : "down"));
  }
  return fmt::format("{} is \"{}\", but {}; the interfaces here are: {}", settings.interfaces_setting,
                     settings.interfaces, problem, join(known));
}

void check_names(const Filter& filter, const std::vector<Interface>& interfaces, const Settings& settings,
                 bool found_any) {
  for (const std::string& name : filter.names) {
    const auto fits = [&](const Interface& one) { return usable(one) && filter.matches(name, one.nic); };
    if (std::ranges::any_of(interfaces, fits)) continue;
    const std::string message =
        complaint(interfaces, settings, fmt::format("\"{}\" matches no usable interface", name));
    // Clusters give NCCL lists such as "en,eth,bond", of which each host has only some.
    const bool alternatives =
        found_any && !filter.exact && settings.interfaces_setting == "NCCL_SOCKET_IFNAME";
    if (!alternatives) throw Error(MIXCCL_INVALID_ARGUMENT, message);
    log_info(message);
  }
  if (!found_any) throw Error(MIXCCL_INVALID_ARGUMENT, complaint(interfaces, settings, "that names nothing"));
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    warn_once("interfaces", fmt::format("cannot list the network interfaces, so only this host's ranks can "
                                        "be reached: {}",
                                        errno_text(errno)));
    return {};
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string_view label = entry->ifa_name;
    const std::string name(label.substr(0, label.find(':')));  // "eth0:1" is a further address of eth0
    auto known = std::ranges::find_if(interfaces, [&](const Interface& one) { return one.nic.name == name; });
    if (known == interfaces.end()) {
      const unsigned flags = entry->ifa_flags;
      known =
          interfaces.insert(known, {.nic = {.name = name},
                                    .up = (flags & IFF_UP) != 0 && (flags & (IFF_RUNNING | kHasCarrier)) != 0,
                                    .loopback = (flags & IFF_LOOPBACK) != 0});
    }
    add_address(known->nic, *entry);
  }
  for (Interface& interface : interfaces) {
    if (usable(interface)) interface.nic.bytes_per_second = speed_of(interface.nic.name);
  }
  return interfaces;
}

std::vector<Nic> choose_nics(const std::vector<Interface>& interfaces, const Settings& settings) {
  const Filter filter(settings.interfaces);
  std::vector<Nic> nics;
  for (const Interface& interface : interfaces) {
    const bool unasked_loopback = interface.loopback && filter.excludes;
    if (usable(interface) && filter.allows(interface.nic) && !unasked_loopback) nics.push_back(interface.nic);
  }
  if (!filter.excludes) {
    check_names(filter, interfaces, settings, !nics.empty());
  } else if (!nics.empty()) {
    const Grade best = grade(*std::ranges::min_element(nics, {}, grade));
    std::erase_if(nics, [&](const Nic& nic) { return grade(nic) != best; });
  }
  return nics;
}

}  // namespace mixccl
