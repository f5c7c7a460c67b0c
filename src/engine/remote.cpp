#include "engine/remote.h"

#include "base/error.h"
#include "transport/shm/shm_channel.h"
#include "transport/tcp/tcp_channel.h"

namespace mixccl {

void Remote::attach(Connection connection, bool own, Poller& poller) {
  try {
    if (connection.kind == Connection::Kind::failed) {
      if (!connected()) closed(connection.reason);
    } else if (connection.kind == Connection::Kind::local) {
      if (connected() && !own) return;
      Channel* channel =
          channels_.emplace_back(make_shm_channel(poller, *this, std::move(connection.socket))).get();
      if (!own || connection.dialled) out_ = channel;
      if (!own || !connection.dialled) in_ = channel;
      if (!own) hatch_ = channel->hatch();
    } else {
      if (!connected()) {
        auto channel = make_tcp_channel(poller, *this);
        in_ = out_ = network_ = channel.get();
        channels_.push_back(std::move(channel));
      }
      if (over_network()) {
        network_->add_link(std::move(connection.socket), connection.local_nic, connection.remote_nic);
      }
    }
  } catch (const Error& error) {
    closed(fmt::format("connecting to it failed: {}", error.what()));
  }
  if (connected()) send_postponed();
}

bool Remote::postpone(const Header& header, std::span<const Bytes> pieces, Token token) {
  if (lost_) return token.owner == nullptr;
  Postponed& message = postponed_.emplace_back(Postponed{header, {pieces.begin(), pieces.end()}, {}, token});
  if (token.owner != nullptr) return false;
  for (const Bytes piece : pieces) message.copy.insert(message.copy.end(), piece.begin(), piece.end());
  message.pieces = {message.copy};
  return true;
}

void Remote::send_postponed() {
  while (!postponed_.empty()) {
    const Postponed message = std::move(postponed_.front());
    postponed_.pop_front();
    if (send(message.header, message.pieces, message.token) && message.token.owner != nullptr) {
      sent(message.token);
    }
  }
}

void Remote::forget(Sender* owner) {
  std::erase_if(postponed_, [&](const Postponed& message) { return message.token.owner == owner; });
  for (const auto& channel : channels_) channel->forget(owner);
}

bool Remote::dispose(const Fragment& fragment) {
  const bool intact = fragment.loan == 0 || in_->release(fragment.loan);
  if ((fragment.header.flags & kEager) != 0) owe(weight(fragment, kEagerOverhead));
  return intact;
}

void Remote::owe(std::size_t allowance) {
  owed_ += allowance;
  if (owed_ >= kLargestEager) {
    send({.kind = static_cast<std::uint8_t>(Kind::refund), .sequence = std::exchange(owed_, 0)});
  }
}

bool Remote::evict(Fragment& fragment, std::vector<std::byte>& copy) {
  copy.assign(fragment.data, fragment.data + fragment.size);
  fragment.data = copy.data();
  return fragment.loan == 0 || in_->release(std::exchange(fragment.loan, 0));
}

void Remote::deliver(const Fragment& fragment) {
  if (static_cast<Kind>(fragment.header.kind) == Kind::refund) {
    allowance_ += std::min<std::uint64_t>(fragment.header.sequence, kAllowance - allowance_);
    dispose(fragment);
  } else {
    router_.deliver(*this, fragment);
  }
}

void Remote::closed(const std::string& reason) {
  if (lost_) return;
  lost_ = reason;
  postponed_.clear();
  router_.lost(*this);
}

void Remote::arm(bool on) {
  for (const auto& channel : channels_) channel->arm(on);
}

void Remote::tick() {
  for (const auto& channel : channels_) channel->tick();
}

std::vector<LinkReport> Remote::links() const {
  return connected() ? out_->links() : std::vector<LinkReport>();
}

void Remote::disconnect() {
  in_ = out_ = network_ = nullptr;
  hatch_ = nullptr;
  channels_.clear();
}

}  // namespace mixccl
