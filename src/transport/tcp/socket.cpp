#include "transport/tcp/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace mixccl::tcp {
namespace {

void set(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

}  // namespace

void prepare_socket(int socket) {
  set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // Loopback has no congestion, and a pacing algorithm such as BBR only delays it. Anyone may choose Reno.
  constexpr std::string_view kUnpaced = "reno";
  if (is_loopback(socket)) setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
  // Not TCP_USER_TIMEOUT: it also ends a connection whose peer merely does not read.
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 2);
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, 10);
}

void limit_unsent(int socket, std::size_t bytes) {
  set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, static_cast<int>(bytes));
}

std::size_t unconfirmed_bytes(int socket) {
  int bytes = 0;
  return ioctl(socket, SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

bool nothing_unsent(int socket) {
  int bytes = 0;
  return ioctl(socket, SIOCOUTQNSD, &bytes) == 0 && bytes == 0;
}

bool is_loopback(int socket) {
  sockaddr_in6 peer{};
  socklen_t size = sizeof peer;
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return false;
  if (peer.sin6_family == AF_INET) {
    sockaddr_in old{};
    std::memcpy(&old, &peer, sizeof old);
    return ntohl(old.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  return IN6_IS_ADDR_LOOPBACK(&peer.sin6_addr) ||
         (IN6_IS_ADDR_V4MAPPED(&peer.sin6_addr) && peer.sin6_addr.s6_addr[12] == IN_LOOPBACKNET);
}

void drop_unread(int socket) {
  int unread = 0;
  if (ioctl(socket, SIOCINQ, &unread) != 0) return;
  std::array<char, 16384> sink;
  while (unread > 0) {
    const ssize_t count = recv(socket, sink.data(), sink.size(), MSG_DONTWAIT);
    if (count <= 0) return;
    unread -= static_cast<int>(count);
  }
}

void reset_on_close(int socket) {
  const linger none{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &none, sizeof(none));
}

void Pulse::take(int socket, Clock::time_point now) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  silence_ = Milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  // A peer with no room may refuse the same packet for ever, so only attempts since its last word count.
  const int attempts = info.tcpi_retransmits + info.tcpi_probes;
  if (now - silence_ > taken_ || attempts < attempts_when_heard_) attempts_when_heard_ = attempts;
  failing_ = attempts >= attempts_when_heard_ + 2;
  taken_ = now;
}

}  // namespace mixccl::tcp
