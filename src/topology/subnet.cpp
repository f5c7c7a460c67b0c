#include "topology/subnet.h"

#include <arpa/inet.h>

#include <array>

namespace mixccl {

bool is_ipv6(const std::string& ip) { return ip.find(':') != std::string::npos; }

bool is_link_local(const std::string& ip) { return in_subnet(ip, {"fe80::", 10}); }

bool in_subnet(const std::string& ip, const NicAddress& subnet) {
  const int family = is_ipv6(subnet.ip) ? AF_INET6 : AF_INET;
  std::array<unsigned char, 16> a{};
  std::array<unsigned char, 16> b{};
  if (inet_pton(family, ip.c_str(), a.data()) != 1) return false;
  if (inet_pton(family, subnet.ip.c_str(), b.data()) != 1) return false;
  for (int bit = 0; bit < subnet.prefix && bit < 128; ++bit) {
    if (((a[bit / 8] ^ b[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

bool has_twin(const Machine& machine, const Nic& nic, const NicAddress& address) {
  if (is_link_local(address.ip)) return false;
  for (const Nic& other : machine.nics) {
    for (const NicAddress& theirs : other.addresses) {
      if (other.name != nic.name && in_subnet(theirs.ip, address)) return true;
    }
  }
  return false;
}

}  // namespace mixccl
