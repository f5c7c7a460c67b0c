#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <string>
#include <unordered_map>

#include "device/device.h"
#include "engine/parcels.h"
#include "engine/request.h"
#include "engine/roster.h"

namespace mixccl {

// One rank's sends and receives on one communicator. Letters are numbered for each pair and matched in that
// order, however the links shuffle them. Its calls throw when the communicator has failed. Under the engine's
// lock.
class Mailbox final : public Sender {
 public:
  Mailbox(Roster& roster, std::string communicator, const Device& device, Ledger& ledger)
      : roster_(roster), communicator_(std::move(communicator)), device_(device), ledger_(ledger) {}

  void submit(MessageRequest& request);
  bool idle() const { return sends_.empty() && posted_.empty() && matched_ == 0; }

  // Takes the fragment over, even if it throws.
  void deliver(Remote& from, const Fragment& fragment);
  Landing landing(const Fragment& fragment);
  void evict();
  void check_departed();
  void check_age(Clock::time_point now, Milliseconds timeout);

  // Cancels the unmatched receives, and declines every letter that would wait for one.
  void stop_receiving();
  // Ends all calls, and drops what has arrived.
  void abandon(const Status& cause);
  // 'recv from rank 3 with tag 7 on "pp": <cause>'
  Status refuse(const MessageRequest& request, const Status& cause) const;

 private:
  using Key = std::pair<int, std::uint64_t>;  // the peer, and the letter's number
  struct Outgoing {
    MessageRequest* request = nullptr;
    bool handed = false;  // to the channel
  };
  struct Incoming {
    int tag = 0;
    Fingerprint contents;
    bool offered = false;       // the sender waits for an accept
    std::uint64_t arrived = 0;  // bytes in the receive's buffer, plus one for the first fragment
    MessageRequest* receive = nullptr;
    Parcels early;
  };
  using Letters = std::map<Key, Incoming>;
  struct Counters {
    std::uint64_t sent = 0;
    std::uint64_t sorted = 0;  // letters that have had their turn at the posted receives
  };

  void sent(std::uint64_t detail) override;

  Header header(Kind kind, const Key& key, const MessageRequest& request) const;
  void hand_over(const Key& key, std::uint8_t flags);
  void post(MessageRequest& receive);
  void sort(int source);
  void match(Letters::iterator letter, MessageRequest& receive);
  void copy_in(Incoming& incoming, const Fragment& fragment);
  void finish_if_whole(Letters::iterator letter);
  template <class Visit>
  void for_each_request(Visit visit);
  void leave_unmatched(Letters::iterator letter);
  // Finishes a request whose peer has left, and then returns true. Throws if the peer was lost instead.
  bool end_if_gone(MessageRequest& request);

  Roster& roster_;
  std::string communicator_;
  const Device& device_;
  Ledger& ledger_;
  std::unordered_map<int, Counters> counters_;
  std::map<Key, Outgoing> sends_;
  Letters letters_;
  std::list<Letters::iterator> unmatched_;  // in the order of their turns
  std::list<MessageRequest*> posted_;
  std::size_t matched_ = 0;
  bool receiving_ = true;
};

}  // namespace mixccl
