#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/protocol.h"
#include "transport/channel.h"
#include "transport/connect/switchboard.h"
#include "transport/poller.h"

namespace mixccl {

class Remote;
class TcpChannel;

// Where a remote's news goes.
class Router {
 public:
  virtual ~Router() = default;
  virtual Landing landing(Remote& from, const Fragment& fragment) = 0;
  virtual void deliver(Remote& from, const Fragment& fragment) = 0;
  virtual void lost(Remote& remote) = 0;
};

// Another engine, or this one seen as its own peer. All communicators share its channel and its allowance.
// Under the engine's lock.
class Remote final : Inbox, public std::enable_shared_from_this<Remote> {
 public:
  Remote(const EndpointId& id, Router& router) : id_(id), router_(router) {}

  const EndpointId& id() const { return id_; }
  bool connected() const { return out_ != nullptr; }
  bool over_network() const { return network_ != nullptr; }
  // Why nothing more can be sent or will arrive.
  const std::optional<std::string>& lost() const { return lost_; }

  // `own` says that the connection leads back to this engine, which then gets both of its ends.
  void attach(Connection connection, bool own, Poller& poller);

  // As Channel::send. Until there is a channel, messages wait here.
  bool send(const Header& header, std::span<const Bytes> pieces = {}, Token token = {}) {
    return out_ != nullptr && !lost_ ? out_->send(header, pieces, token) : postpone(header, pieces, token);
  }
  void forget(Sender* owner);
  bool flushed() { return lost_ || (out_ != nullptr ? out_->flushed() : postponed_.empty()); }

  // Takes a message's share of the allowance, if it may go without credit.
  bool spend(std::size_t bytes) {
    if (bytes > kLargestEager || bytes + kEagerOverhead > allowance_) return false;
    allowance_ -= bytes + kEagerOverhead;
    return true;
  }
  // Every delivered fragment ends here, once. False if the sender has taken its bytes back.
  bool dispose(const Fragment& fragment);
  // Copies a lent fragment into `copy` and ends its loan. False as above.
  bool evict(Fragment& fragment, std::vector<std::byte>& copy);

  // Sends an eager message through the hatch, if there is one and the allowance has room.
  bool put(const Header& header, Bytes message) {
    if (hatch_ == nullptr || !spend(message.size())) return false;
    if (hatch_->put(header, message)) return true;
    allowance_ += message.size() + kEagerOverhead;
    return false;
  }
  // Only once a put() has succeeded.
  Hatch& hatch() { return *hatch_; }
  void pop(std::size_t bytes) {
    hatch_->pop();
    owe(bytes + kEagerOverhead);
  }

  bool poll() {
    bool moved = false;
    for (const auto& channel : channels_) moved |= channel->poll();
    return moved;
  }
  void arm(bool on);
  void tick();
  std::vector<LinkReport> links() const;
  // Frees the channels of a lost remote. No fragment may be on loan.
  void disconnect();

 private:
  struct Postponed {
    Header header;
    std::vector<Bytes> pieces;
    std::vector<std::byte> copy;
    Token token;
  };

  bool postpone(const Header& header, std::span<const Bytes> pieces, Token token);
  void send_postponed();
  void owe(std::size_t allowance);

  Landing landing(const Fragment& fragment) override { return router_.landing(*this, fragment); }
  void deliver(const Fragment& fragment) override;
  void sent(Token token) override { static_cast<Sender*>(token.owner)->sent(token.detail); }
  void closed(const std::string& reason) override;

  EndpointId id_;
  Router& router_;
  std::vector<std::unique_ptr<Channel>> channels_;
  Channel* out_ = nullptr;
  Channel* in_ = nullptr;  // the same as out_, except between an engine and itself
  TcpChannel* network_ = nullptr;
  Hatch* hatch_ = nullptr;
  std::deque<Postponed> postponed_;
  std::optional<std::string> lost_;
  std::size_t allowance_ = kAllowance;
  std::size_t owed_ = 0;
};

}  // namespace mixccl
