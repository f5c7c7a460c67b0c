#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <utility>

#include "base/error.h"
#include "base/fd.h"

namespace mixccl::test {

// Both ends of a new TCP connection.
inline std::pair<Fd, Fd> loopback_pair() {
  const Fd listener = Fd::checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  Fd caller = Fd::checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  if (bind(listener.get(), generic, size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), generic, &size) != 0 || connect(caller.get(), generic, size) != 0) {
    fail_errno("connecting over loopback");
  }
  return {std::move(caller), Fd::checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept4")};
}

}  // namespace mixccl::test
