// Blocking use of non-blocking sockets.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <string>

#include "base/fd.h"
#include "transport/connect/handshake.h"
#include "transport/connect/socket.h"

namespace mixccl {

inline bool await(const Fd& socket, std::uint32_t events, int milliseconds = 30'000) {
  pollfd entry{socket.get(), static_cast<short>(events), 0};
  return poll(&entry, 1, milliseconds) == 1;
}

inline Address loopback(std::uint16_t port) {
  return Address::numeric("127.0.0.1", port).value_or(Address());
}
inline std::uint16_t port_of(const Fd& listener) { return Address::of_socket(listener.get()).port(); }

inline Fd call(std::uint16_t port) {
  Fd socket = start_connect(loopback(port)).socket;
  await(socket, POLLOUT);
  return socket;
}

inline void say(const Fd& socket, const std::string& text) {
  send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

// What arrives next; empty if the other end hung up.
inline std::string hear(const Fd& socket) {
  if (!await(socket, POLLIN)) return "(silence)";
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(recv(socket.get(), text.data(), text.size(), 0), 0));
  return text;
}

inline Handshake::State finish(Handshake& handshake, const Fd& socket) {
  while (handshake.advance(socket.get()) < Handshake::State::done && await(socket, handshake.events())) {
  }
  return handshake.state();
}

}  // namespace mixccl
