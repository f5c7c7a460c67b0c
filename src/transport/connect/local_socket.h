#pragma once

#include <string>
#include <vector>

#include "base/fd.h"
#include "transport/connect/endpoint.h"
#include "transport/connect/socket.h"

namespace mixccl {

// Where the engines of one host find each other: at abstract Unix sockets, which leave nothing behind, and
// from other network namespaces at socket files in MIXCCL_SHARED_DIR. Owns this engine's file.
class LocalSockets {
 public:
  // `self` must outlive it.
  LocalSockets(const Endpoint& self, std::string shared_dir);
  ~LocalSockets();
  LocalSockets(const LocalSockets&) = delete;
  LocalSockets& operator=(const LocalSockets&) = delete;

  // Also removes the files of engines that were killed. Warns of a socket that cannot be made.
  std::vector<Fd> listen();
  // For a peer with our host key.
  Address address_of(const Endpoint& peer) const;

 private:
  Address file_address(const std::string& name) const;
  void sweep() const;

  const Endpoint& self_;
  std::string shared_dir_;
  Fd directory_;
  std::string prefix_;  // of the files that were made under this kernel
};

}  // namespace mixccl
