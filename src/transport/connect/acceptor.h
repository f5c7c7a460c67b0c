#pragma once

#include <functional>
#include <list>
#include <vector>

#include "base/fd.h"
#include "base/waiting.h"
#include "transport/connect/handshake.h"
#include "transport/poller.h"

namespace mixccl {

// Answers the callers of any number of listening sockets, and hands over those that prove a key. It holds a
// bounded number of unproven callers and makes room by hanging up on the oldest, so strangers cannot crowd
// out the job. It belongs to the thread that dispatches the poller, whose loop is:
//
//   poller.wait(acceptor.tend());
//   poller.dispatch();
class Acceptor {
 public:
  static constexpr std::size_t kMaxStrangers = 64;    // callers that have shown nothing
  static constexpr std::size_t kMaxPromising = 4096;  // callers that have sent a valid hello
  static constexpr Milliseconds kStrangerTime{10'000};

  // Runs inside Poller::dispatch(). The socket is not watched any more.
  using Welcome = std::function<void(Fd socket, const JobKey& key)>;

  Acceptor(Poller& poller, const ListenerId& self, Welcome welcome,
           Milliseconds stranger_time = kStrangerTime);
  ~Acceptor();
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

  void listen(Fd listener);
  // Lets in callers that know the key from now on. A known key changes nothing.
  void admit(const JobKey& key);

  // Hangs up on callers whose time is up. Returns how long the thread may sleep.
  Milliseconds tend();
  std::size_t unproven() const { return strangers_.size() + promising_.size(); }

 private:
  struct Door;
  struct Caller;

  bool accept_from(Door& door);
  void advance(Caller& caller);
  Fd remove(Caller& caller);

  Poller& poller_;
  ListenerId self_;
  Welcome welcome_;
  Milliseconds stranger_time_;
  std::vector<JobKey> keys_;
  std::list<Door> doors_;
  std::list<Caller> strangers_;  // oldest first
  std::list<Caller> promising_;  // oldest first; not timed, because a rank may be slow or stopped
};

}  // namespace mixccl
