#pragma once

#include <list>
#include <optional>
#include <vector>

#include "transport/channel.h"
#include "transport/tcp/frame.h"

namespace mixccl::tcp {

// Up to this size a copy costs less than waiting for an acknowledgement.
inline constexpr std::size_t kSmallMessage = 16 << 10;
// Of one fragment, so that one system call can take it.
inline constexpr std::size_t kMaxPieces = 255;

struct Message {
  Header header;
  Token token;
  std::vector<Bytes> rest;  // from `next` on, what no parcel has yet
  std::size_t next = 0;
  std::uint64_t total = 0;
  std::uint64_t offset = 0;
  std::size_t parcels = 0;  // that it still waits for
  bool finished = false;
};
// Lists, because their nodes move between stages and are used again without an allocation.
using Messages = std::list<Message>;

// A fragment, from when it is cut until it is acknowledged.
struct Parcel {
  Frame frame;
  std::vector<Bytes> pieces;  // in the sender's memory, or in `copy`
  std::vector<std::byte> copy;
  bool bulk = false;                          // cut from a large message
  std::optional<Messages::iterator> message;  // while one waits for it
};
using Parcels = std::list<Parcel>;

// What a channel has yet to give to a link, and the fate of each message. Under the engine's lock.
class Outbox {
 public:
  Messages::iterator add(const Header& header, std::span<const Bytes> pieces, Token token);
  // Copies a message that has no owner. It overtakes those that have one.
  void add_urgent(const Header& header, std::span<const Bytes> pieces);
  // Takes back the parcels of a lost link. They overtake everything.
  void resend(Parcels& parcels);

  bool empty() const { return urgent_.empty() && queued_.empty(); }
  std::uint64_t queued_bytes() const { return queued_bytes_; }
  // The size of the large message that is next in line, or 0 if something small is.
  std::uint64_t next_bulk() const;
  // Moves the next parcel to the end of `to`. A large message gives at most `limit` bytes.
  // True if the parcel was on another link before.
  bool cut(std::size_t limit, Parcels& to);

  // Its message no longer waits for this parcel.
  void settle(Parcel& parcel);
  // Settles all, and lets go of the memory that they borrow, so that they can never be resent.
  void finish_early(Parcels& parcels);
  // Removes the first parcel of `from`.
  void acknowledged(Parcels& from);

  // True if the message has finished. It is then not reported.
  bool claim(Messages::iterator message);
  bool has_report() const { return !finished_.empty(); }
  Token take_report();

  // To forget an owner: detach() every link's parcels from it, then drop() it.
  bool holds(void* owner) const;
  static void detach(Parcels& parcels, void* owner);
  void drop(void* owner);

 private:
  Parcel& new_parcel(Parcels& to);
  void recycle(Messages& from, Messages::iterator message);

  Messages queued_;   // only the first may be partly cut
  Messages waiting_;  // wholly cut
  Messages finished_;
  Messages spare_messages_;
  Parcels urgent_;
  Parcels spare_parcels_;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t last_number_ = 0;
};

}  // namespace mixccl::tcp
