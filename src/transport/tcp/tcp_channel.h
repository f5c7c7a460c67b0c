#pragma once

#include <memory>
#include <string>

#include "base/fd.h"
#include "transport/channel.h"
#include "transport/poller.h"

namespace mixccl {

// A channel over any number of TCP connections. It is closed once it has lost all of them.
class TcpChannel : public Channel {
 public:
  // Takes a connected, authenticated socket at any time. The names are those of the two interfaces.
  virtual void add_link(Fd socket, const std::string& local, const std::string& remote) = 0;
};

// Add a link before sending.
std::unique_ptr<TcpChannel> make_tcp_channel(Poller& poller, Inbox& inbox);

}  // namespace mixccl
