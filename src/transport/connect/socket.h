// Stream sockets. Each is non-blocking and closed on exec, and TCP ones have no Nagle delay.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "base/settings.h"

namespace mixccl {

// An IPv4, IPv6 or Unix socket address.
class Address {
 public:
  Address() = default;
  Address(const sockaddr* address, socklen_t size);

  // Never looks a name up. A link-local IPv6 address may end in %INTERFACE.
  static std::optional<Address> numeric(std::string_view ip, std::uint16_t port);
  // A path, or with a leading '@' an abstract name. Throws if it is too long.
  static Address local(std::string_view name);
  static Address of_socket(int fd);
  static Address of_peer(int fd);

  int family() const { return storage_.ss_family; }
  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }
  std::uint16_t port() const;
  std::string ip() const;    // an IPv4 caller of a dual-stack socket reads as IPv4
  std::string text() const;  // "10.0.0.1:80", "[fd00::1]:80", "@name"

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

// Listens on all addresses of both families, or of IPv4 on a kernel without IPv6, at the first free port of
// the range. Throws if none is free. Address::of_socket gives the port.
Fd listen_tcp(PortRange ports, std::uint16_t reserved = 0);
// The same within MIXCCL_PORT_RANGE, but not at the port of MIXCCL_STORE, which rank 0 may have yet to take.
Fd listen_beside_store(const Settings& settings);
// Listens at exactly this address, or throws. With a `device`, it hears only callers that come in through
// that interface, and may share its port with a listener of this user that allows it.
Fd listen_at(const Address& address, const std::string& device = {});

// A socket that is connected or connecting, or else the errno of the failure. A later failure is reported by
// the first send. A Unix listener whose queue is full gives EAGAIN.
struct Dialling {
  Fd socket;
  int error = 0;
};
// A `device` confines the socket to that interface, and a `source` is its own address.
Dialling start_connect(const Address& to, const std::string& device = {}, const Address& source = {});

// The next caller, or an empty Fd with errno set.
Fd accept_caller(int listener);

// Sends and receives only through this interface. Needs no privilege from Linux 5.7 on.
bool bind_to_device(int fd, const std::string& device);

}  // namespace mixccl
