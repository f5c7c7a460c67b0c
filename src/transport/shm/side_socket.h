#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "base/fd.h"

namespace mixccl {

// The Unix socket beside a pair of lanes. It passes memory files, wakes a sleeping peer, and ends when the
// peer does.
class SideSocket {
 public:
  struct Note {
    enum class Kind : std::uint64_t { wake, lane, region, region_freed };
    Kind kind = Kind::wake;
    std::uint64_t region = 0;
  };

  explicit SideSocket(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  // False if the socket is full or has ended.
  bool send(Note note, const Fd& file = Fd()) const;
  // The next note that has arrived, with its file if it has one.
  std::optional<std::pair<Note, Fd>> receive();
  bool ended() const { return ended_; }
  void shut_down() const;

 private:
  Fd socket_;
  bool ended_ = false;
};

}  // namespace mixccl
