#pragma once

#include <bitset>
#include <unordered_map>
#include <vector>

#include "transport/channel.h"
#include "transport/shm/lane.h"
#include "transport/shm/mapping.h"
#include "transport/shm/side_socket.h"

namespace mixccl {

// The receiving half of a shared-memory channel; see Channel for the meaning of its calls. It lends every
// fragment, so that a reduction can read it where it lies. It throws if the peer writes nonsense.
class LaneReader {
 public:
  LaneReader(SideSocket& socket, Inbox& inbox) : socket_(socket), inbox_(inbox) {}

  // Delivers at most one fragment, which is then still in the cache when the engine works on it.
  bool poll() { return lane_ == nullptr ? read_notes() : has_message() && deliver(); }
  bool has_message() const {
    return lane_ != nullptr && next().stamp.load() == static_cast<std::uint32_t>(read_ + 1);
  }
  const std::byte* peek(const Header& header, std::size_t size) const;
  void pop();
  bool release(std::uint64_t loan);
  void arm(bool on) {
    if (lane_ != nullptr) lane_->reader_asleep.store(on);
  }
  // Takes in what the socket holds. True if that was more than a wake-up.
  bool read_notes();
  std::uint64_t bytes() const { return bytes_; }

 private:
  const Cell& next() const { return lane_->cells[read_ % Lane::kCells]; }
  bool deliver();
  const std::byte* locate(const Cell::Elsewhere& reference);

  SideSocket& socket_;
  Inbox& inbox_;
  Mapping memory_;
  Lane* lane_ = nullptr;
  std::uint64_t read_ = 0;  // cells
  std::uint64_t released_ = 0;
  std::bitset<Lane::kCells> returned_;  // loans may end in any order, but cells are released in theirs
  std::bitset<Lane::kCells> referring_;
  std::unordered_map<std::uint64_t, Mapping> regions_;
  std::vector<Mapping> freed_;  // a revoked loan may still point into these
  std::uint64_t bytes_ = 0;
};

}  // namespace mixccl
