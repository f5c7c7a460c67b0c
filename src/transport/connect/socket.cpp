#include "transport/connect/socket.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstring>

#include "base/error.h"

namespace mixccl {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kBacklog = 65535;  // the kernel lowers it to net.core.somaxconn
constexpr socklen_t kPathOffset = offsetof(sockaddr_un, sun_path);

template <class Raw>
Address wrap(const Raw& raw, socklen_t size = sizeof(Raw)) {
  return {reinterpret_cast<const sockaddr*>(&raw), size};
}

template <class Raw>
Raw unwrap(const Address& address) {
  Raw raw;
  std::memcpy(&raw, address.data(), sizeof raw);
  return raw;
}

Address ask(int (*call)(int, sockaddr*, socklen_t*), int fd) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  return call(fd, reinterpret_cast<sockaddr*>(&storage), &size) == 0 ? wrap(storage, size) : Address();
}

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

Fd open_listener(int family) {
  Fd listener(socket(family, SOCK_STREAM | kFlags, 0));
  if (!listener || family == AF_UNIX) return listener;
  if (family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);  // the last job's connections may still linger
  set_option(listener, IPPROTO_TCP, TCP_NODELAY, 1);  // callers inherit it
  return listener;
}

bool take(const Fd& listener, const Address& address) {
  return listener && bind(listener.get(), address.data(), address.size()) == 0 &&
         listen(listener.get(), kBacklog) == 0;
}

}  // namespace

Address::Address(const sockaddr* address, socklen_t size)
    : size_(std::min<socklen_t>(size, sizeof storage_)) {
  std::memcpy(&storage_, address, size_);
}

std::optional<Address> Address::numeric(std::string_view ip, std::uint16_t port) {
  if (ip.find('\0') != std::string_view::npos) return std::nullopt;
  sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port)};
  if (inet_pton(AF_INET, std::string(ip).c_str(), &four.sin_addr) == 1) return wrap(four);

  const std::size_t percent = ip.find('%');
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  if (inet_pton(AF_INET6, std::string(ip.substr(0, percent)).c_str(), &six.sin6_addr) != 1)
    return std::nullopt;
  if (percent != std::string_view::npos) {
    six.sin6_scope_id = if_nametoindex(std::string(ip.substr(percent + 1)).c_str());
    if (six.sin6_scope_id == 0) return std::nullopt;
  }
  return wrap(six);
}

Address Address::local(std::string_view name) {
  sockaddr_un raw{.sun_family = AF_UNIX};
  if (name.size() >= sizeof raw.sun_path) {
    fail(MIXCCL_INVALID_ARGUMENT, "\"{}\" is too long for a Unix socket", name);
  }
  name.copy(raw.sun_path, name.size());
  if (name.starts_with('@')) raw.sun_path[0] = '\0';
  return wrap(raw, kPathOffset + name.size());
}

Address Address::of_socket(int fd) { return ask(getsockname, fd); }
Address Address::of_peer(int fd) { return ask(getpeername, fd); }

std::uint16_t Address::port() const {
  if (family() == AF_INET) return ntohs(unwrap<sockaddr_in>(*this).sin_port);
  return family() == AF_INET6 ? ntohs(unwrap<sockaddr_in6>(*this).sin6_port) : 0;
}

std::string Address::ip() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (family() == AF_INET) {
    const in_addr four = unwrap<sockaddr_in>(*this).sin_addr;
    inet_ntop(AF_INET, &four, text.data(), text.size());
  } else if (family() == AF_INET6) {
    const in6_addr six = unwrap<sockaddr_in6>(*this).sin6_addr;
    const bool mapped = IN6_IS_ADDR_V4MAPPED(&six);
    inet_ntop(mapped ? AF_INET : AF_INET6, six.s6_addr + (mapped ? 12 : 0), text.data(), text.size());
  }
  return text.data();
}

std::string Address::text() const {
  if (family() == AF_UNIX) {
    std::string name(unwrap<sockaddr_un>(*this).sun_path, size_ - kPathOffset);
    if (name.starts_with('\0')) name[0] = '@';
    return name.substr(0, name.find('\0'));
  }
  const std::string host = ip();
  return fmt::format("{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]", port());
}

Fd listen_tcp(PortRange ports, std::uint16_t reserved) {
  int error = EADDRINUSE;
  for (int port = ports.first; port <= std::max(ports.first, ports.last); ++port) {
    if (port != 0 && port == reserved) continue;
    const std::uint16_t wire_port = htons(port);
    Address any = wrap(sockaddr_in6{.sin6_family = AF_INET6, .sin6_port = wire_port});
    Fd listener = open_listener(AF_INET6);
    if (!listener) {
      any = wrap(sockaddr_in{.sin_family = AF_INET, .sin_port = wire_port});
      listener = open_listener(AF_INET);
    }
    if (take(listener, any)) return listener;
    error = errno;
    if (error != EADDRINUSE && error != EACCES) break;
  }
  if (ports.first == 0) fail(MIXCCL_SYSTEM_ERROR, "cannot listen on a TCP port: {}", errno_text(error));
  if (ports.last <= ports.first) {
    fail(MIXCCL_SYSTEM_ERROR, "cannot listen on TCP port {}: {}", ports.first, errno_text(error));
  }
  fail(MIXCCL_SYSTEM_ERROR, "cannot listen on any TCP port from {} to {}: {}; widen MIXCCL_PORT_RANGE",
       ports.first, ports.last, errno_text(error));
}

Fd listen_beside_store(const Settings& settings) {
  const std::string& store = settings.store;
  std::uint16_t port = 0;  // A malformed MIXCCL_STORE is reported where it is used.
  std::from_chars(store.data() + (store.rfind(':') + 1), store.data() + store.size(), port);
  return listen_tcp(settings.ports, port);
}

Fd listen_at(const Address& address, const std::string& device) {
  Fd listener = open_listener(address.family());
  if (!device.empty()) set_option(listener, SOL_SOCKET, SO_REUSEPORT, 1);
  if ((device.empty() || bind_to_device(listener.get(), device)) && take(listener, address)) return listener;
  const int error = errno;
  fail(MIXCCL_SYSTEM_ERROR, "cannot listen at {}: {}", address.text(), errno_text(error));
}

Dialling start_connect(const Address& to, const std::string& device, const Address& source) {
  Fd line(socket(to.family(), SOCK_STREAM | kFlags, 0));
  if (!line) return {{}, errno};
  if (to.family() != AF_UNIX) {
    set_option(line, IPPROTO_TCP, TCP_NODELAY, 1);
    // Lets a listener of ours have the port that the kernel picks here, should it lie in the port range.
    set_option(line, SOL_SOCKET, SO_REUSEADDR, 1);
  }
  if (!device.empty() && !bind_to_device(line.get(), device)) return {{}, errno};
  if (source.size() != 0) {
    set_option(line, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);  // so that different peers share ports
    if (bind(line.get(), source.data(), source.size()) != 0) return {{}, errno};
  }
  if (connect(line.get(), to.data(), to.size()) != 0 && errno != EINPROGRESS) return {{}, errno};
  return {std::move(line), 0};
}

Fd accept_caller(int listener) { return Fd(accept4(listener, nullptr, nullptr, kFlags)); }

bool bind_to_device(int fd, const std::string& device) {
  return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device.c_str(), device.size()) == 0;
}

}  // namespace mixccl
