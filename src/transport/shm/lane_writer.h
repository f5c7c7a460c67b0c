#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "transport/channel.h"
#include "transport/shm/lane.h"
#include "transport/shm/mapping.h"
#include "transport/shm/regions.h"
#include "transport/shm/side_socket.h"

namespace mixccl {

// The sending half of a shared-memory channel; see Channel for the meaning of its calls. It makes its lane
// and hands it to the peer, so it can send before the peer has looked.
class LaneWriter {
 public:
  LaneWriter(SideSocket& socket, Inbox& inbox);

  bool send(const Header& header, std::span<const Bytes> pieces, Token token);
  bool put(const Header& header, Bytes message);
  void forget(void* owner);
  bool poll() { return waiting() && catch_up(); }
  void arm(bool on) { lane_->writer_asleep.store(on && waiting()); }
  // Once the peer has ended: reports the messages that it had read, even if it never released their cells.
  void settle();
  // Tells the peer to unmap the regions that have been freed.
  void tick();
  bool flushed() const { return backlog_.empty(); }
  std::uint64_t bytes() const { return bytes_; }

 private:
  // How far a message has been written.
  struct Cursor {
    std::uint64_t total = 0;
    std::uint64_t offset = 0;
    std::size_t piece = 0;
    std::size_t within = 0;
    std::uint64_t lent_until = 0;  // its memory is in use until this many cells are released
  };
  struct Message {
    Header header;
    std::vector<Bytes> pieces;
    std::vector<std::byte> copy;  // of a message with no owner
    Token token;
    Cursor cursor;
  };
  // A written message that the reader still has to read from its owner's memory.
  struct Lent {
    Token token;
    std::uint64_t until = 0;
  };

  bool waiting() const { return !backlog_.empty() || !lent_.empty(); }
  bool catch_up();
  // Writes cells until the message is finished (true) or the lane is full.
  bool write(const Header& header, std::span<const Bytes> pieces, void* owner, Cursor& cursor);
  bool refer(Cell& cell, Bytes rest, Cursor& cursor);
  bool stage(Cell& cell, std::span<const Bytes> pieces, Cursor& cursor);
  void publish(Cell& cell, const Header& header, Cell::Form form);
  bool has_room(std::uint64_t stage_end);
  void read_released();

  SideSocket& socket_;
  Inbox& inbox_;
  Mapping memory_;
  Lane* lane_;
  std::uint64_t written_ = 0;   // cells
  std::uint64_t released_ = 0;  // as last read from the lane
  std::uint64_t staged_ = 0;    // bytes, with padding; the position in the stage is its remainder
  std::uint64_t unstaged_ = 0;
  std::array<std::uint64_t, Lane::kCells> staged_after_{};  // by cell
  std::array<void*, Lane::kCells> lender_{};                // by cell: the owner of a reference
  std::deque<Message> backlog_;
  std::deque<Lent> lent_;
  std::unordered_map<std::uint64_t, std::weak_ptr<const Region>> shown_;  // regions that the peer has
  std::uint64_t bytes_ = 0;
};

}  // namespace mixccl
