#include "transport/connect/routing.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "base/fd.h"
#include "topology/subnet.h"
#include "transport/connect/socket.h"

namespace mixccl {
namespace {

std::string device_name(unsigned index) {
  std::array<char, IF_NAMESIZE> name{};
  return if_indextoname(index, name.data()) != nullptr ? name.data() : "";
}

struct RouteMessage {
  nlmsghdr header{
      .nlmsg_len = NLMSG_LENGTH(sizeof(rtmsg)), .nlmsg_type = RTM_GETROUTE, .nlmsg_flags = NLM_F_REQUEST};
  rtmsg route{};
  std::array<char, 1024> attributes{};

  std::size_t used() const { return header.nlmsg_len - NLMSG_LENGTH(sizeof(rtmsg)); }
  void add(unsigned short type, const void* data, std::size_t size) {
    const rtattr attribute{static_cast<unsigned short>(RTA_LENGTH(size)), type};
    std::memcpy(&attributes[used()], &attribute, sizeof attribute);
    std::memcpy(&attributes[used() + sizeof attribute], data, size);
    header.nlmsg_len += RTA_SPACE(size);
  }
  // Returns the address's length in bits.
  unsigned char add_address(unsigned short type, const std::string& ip) {
    const std::size_t size = route.rtm_family == AF_INET ? 4 : 16;
    in6_addr raw{};
    inet_pton(route.rtm_family, ip.c_str(), &raw);
    add(type, &raw, size);
    return size * 8;
  }
};

}  // namespace

Egress look_up_route(const std::string& to, const std::string& from, const std::string& device) {
  RouteMessage message;
  message.route.rtm_family = is_ipv6(to) ? AF_INET6 : AF_INET;
  message.route.rtm_dst_len = message.add_address(RTA_DST, to);
  if (!from.empty()) message.route.rtm_src_len = message.add_address(RTA_SRC, from);
  if (!device.empty()) {
    const unsigned index = if_nametoindex(device.c_str());
    message.add(RTA_OIF, &index, sizeof index);
  }
  // The kernel answers before send returns.
  const Fd kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  if (send(kernel.get(), &message, message.header.nlmsg_len, 0) < 0) return {};
  const ssize_t size = recv(kernel.get(), &message, sizeof message, 0);
  if (size != message.header.nlmsg_len || message.header.nlmsg_type != RTM_NEWROUTE) return {};

  Egress egress;
  rtattr attribute{};
  for (std::size_t at = 0; at + RTA_LENGTH(4) <= message.used(); at += RTA_ALIGN(attribute.rta_len)) {
    std::memcpy(&attribute, &message.attributes[at], sizeof attribute);
    if (attribute.rta_len < sizeof attribute) break;
    if (attribute.rta_type == RTA_GATEWAY || attribute.rta_type == RTA_VIA) egress.gateway = true;
    if (attribute.rta_type == RTA_OIF) {
      unsigned index = 0;
      std::memcpy(&index, &message.attributes[at + sizeof attribute], sizeof index);
      egress.device = device_name(index);
    }
  }
  return egress;
}

bool has_gateway(const std::string& to, const std::string& from, const std::string& device) {
  // IPv6 takes the interface as a mere hint once it is given a source address.
  const Egress egress = look_up_route(to, is_ipv6(to) ? "" : from, device);
  return egress.gateway && egress.device == device;
}

std::string arrival_device(int fd) {
  const bool six = is_ipv6(Address::of_socket(fd).ip());
  const int level = six ? IPPROTO_IPV6 : IPPROTO_IP;
  const auto want_details = [&](int on) {
    setsockopt(fd, level, six ? IPV6_RECVPKTINFO : IP_PKTINFO, &on, sizeof on);
  };
  struct {
    std::array<char, CMSG_LEN(0)> header;
    union {
      in_pktinfo four;
      in6_pktinfo six;
    };
    std::array<char, 64> rest;
  } details{};
  socklen_t size = sizeof details;
  want_details(1);
  const int result = getsockopt(fd, level, six ? IPV6_2292PKTOPTIONS : IP_PKTOPTIONS, &details, &size);
  want_details(0);
  if (result != 0 || size == 0) return {};
  return device_name(six ? details.six.ipi6_ifindex : details.four.ipi_ifindex);
}

}  // namespace mixccl
