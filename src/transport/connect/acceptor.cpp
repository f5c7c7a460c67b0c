#include "transport/connect/acceptor.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "transport/connect/socket.h"

namespace mixccl {
namespace {

// Far below kMaxStrangers, so that a caller's hello gets its turn before newer callers push it out.
constexpr int kAcceptsPerTurn = 8;
constexpr Milliseconds kRest{100};

}  // namespace

struct Acceptor::Door final : Poller::Watcher {
  Door(Acceptor& acceptor, Fd listener) : owner(acceptor), socket(std::move(listener)) {}
  bool ready(std::uint32_t) override { return owner.accept_from(*this); }

  Acceptor& owner;
  Fd socket;
  std::optional<Clock::time_point> resting_until;
};

struct Acceptor::Caller final : Poller::Watcher {
  Caller(Acceptor& acceptor, Fd line)
      : owner(acceptor),
        socket(std::move(line)),
        handshake(Handshake::listener(acceptor.self_)),
        deadline(Clock::now() + acceptor.stranger_time_),
        list(&acceptor.strangers_) {}
  bool ready(std::uint32_t) override {
    owner.advance(*this);
    return true;
  }

  Acceptor& owner;
  Fd socket;
  Handshake handshake;
  Clock::time_point deadline;
  std::list<Caller>* list;
  std::list<Caller>::iterator place;
};

Acceptor::Acceptor(Poller& poller, const ListenerId& self, Welcome welcome, Milliseconds stranger_time)
    : poller_(poller), self_(self), welcome_(std::move(welcome)), stranger_time_(stranger_time) {}

Acceptor::~Acceptor() {
  for (const Door& door : doors_) poller_.unwatch(door.socket.get());
  while (!strangers_.empty()) remove(strangers_.front());
  while (!promising_.empty()) remove(promising_.front());
}

void Acceptor::listen(Fd listener) {
  Door& door = doors_.emplace_back(*this, std::move(listener));
  poller_.watch(door.socket.get(), EPOLLIN, door);
}

void Acceptor::admit(const JobKey& key) {
  if (std::ranges::find(keys_, key) == keys_.end()) keys_.push_back(key);
}

Milliseconds Acceptor::tend() {
  const Clock::time_point now = Clock::now();
  while (!strangers_.empty() && strangers_.front().deadline <= now) remove(strangers_.front());
  Clock::time_point next = strangers_.empty() ? now + kForever : strangers_.front().deadline;
  for (Door& door : doors_) {
    if (!door.resting_until) continue;
    if (*door.resting_until > now) {
      next = std::min(next, *door.resting_until);
    } else {
      door.resting_until.reset();
      poller_.watch(door.socket.get(), EPOLLIN, door);
    }
  }
  return std::chrono::ceil<Milliseconds>(next - now);
}

bool Acceptor::accept_from(Door& door) {
  for (int i = 0; i < kAcceptsPerTurn; ++i) {
    Fd socket = accept_caller(door.socket.get());
    if (socket) {
      if (strangers_.size() == kMaxStrangers) remove(strangers_.front());
      Caller& caller = strangers_.emplace_back(*this, std::move(socket));
      caller.place = std::prev(strangers_.end());
      advance(caller);
      continue;
    }
    const int error = errno;
    // Out of descriptors, accept fails even with nobody waiting; only the first try is sure to have a caller.
    if (i > 0 || error == EAGAIN || error == ECONNABORTED || error == EINTR) return i > 0;
    if (!strangers_.empty()) {
      remove(strangers_.front());
      return true;
    }
    // The listener stays readable, and watching it would spin.
    warn_once("accept",
              fmt::format("cannot accept a connection, and will keep trying: {}", errno_text(error)));
    poller_.unwatch(door.socket.get());
    door.resting_until = Clock::now() + kRest;
    return false;
  }
  return true;
}

void Acceptor::advance(Caller& caller) {
  const Handshake::State state = caller.handshake.advance(caller.socket.get(), keys_);
  if (state == Handshake::State::done) {
    const JobKey key = caller.handshake.key();
    welcome_(remove(caller), key);
  } else if (state == Handshake::State::failed) {
    if (caller.handshake.failure() == Handshake::Failure::other_version) {
      warn_once("version", fmt::format("refused a caller: {}", caller.handshake.reason()));
    }
    remove(caller);
  } else {
    if (caller.handshake.promising() && caller.list == &strangers_) {
      if (promising_.size() == kMaxPromising) remove(promising_.front());
      promising_.splice(promising_.end(), strangers_, caller.place);
      caller.list = &promising_;
    }
    poller_.watch(caller.socket.get(), caller.handshake.events(), caller);
  }
}

Fd Acceptor::remove(Caller& caller) {
  poller_.unwatch(caller.socket.get());
  Fd socket = std::move(caller.socket);
  caller.list->erase(caller.place);
  return socket;
}

}  // namespace mixccl
