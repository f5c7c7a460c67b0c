#include "transport/connect/handshake.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <type_traits>

#include "base/error.h"
#include "transport/connect/socket.h"

namespace mixccl {
namespace {

constexpr std::array<char, 8> kMagic{'m', 'i', 'x', 'c', 'c', 'l', '\r', '\n'};

template <class Plain>
std::string_view bytes_of(const Plain& value) {
  static_assert(std::has_unique_object_representations_v<Plain>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// TCP joins a socket to itself when it dials a closed local port from that same port.
bool talks_to_itself(int fd) {
  const Address own = Address::of_socket(fd);
  return own.port() != 0 && own.text() == Address::of_peer(fd).text();
}

}  // namespace

Handshake::Handshake(bool dials, const ListenerId& listener, std::uint32_t version)
    : dials_(dials), listener_(listener), version_(version), connected_(!dials) {}

Handshake Handshake::dialler(const JobKey& key, const ListenerId& wanted, std::uint32_t version) {
  Handshake handshake(true, wanted, version);
  handshake.key_ = key;
  handshake.compose();
  return handshake;
}

Handshake Handshake::listener(const ListenerId& self, std::uint32_t version) {
  return {false, self, version};
}

std::uint32_t Handshake::events() const { return state_ == State::writing ? POLLOUT : POLLIN; }

Handshake::State Handshake::advance(int fd, std::span<const JobKey> keys) {
  while (state_ == State::writing || state_ == State::reading) {
    const bool writing = state_ == State::writing;
    if (!(writing ? write(fd) : read(fd))) break;
    if (const Failure failure = writing ? Failure::none : check(keys); failure != Failure::none) {
      refuse(fd, failure);
    } else if (turn_ == Turn::welcome) {
      state_ = State::done;
    } else {
      turn_ = static_cast<Turn>(static_cast<int>(turn_) + 1);
      moved_ = 0;
      state_ = State::reading;
      if (!writing) compose();
    }
  }
  return state_;
}

Digest Handshake::sign(const JobKey& key, const Message& message) const {
  return mac(key, {bytes_of(message).substr(0, offsetof(Message, mac)), bytes_of(nonces_)});
}

void Handshake::compose() {
  message_ = {.magic = kMagic, .version = version_, .turn = turn_, .listener = listener_};
  if (turn_ <= Turn::challenge) {
    fill_random(message_.nonce);
    nonces_[static_cast<int>(turn_)] = message_.nonce;
  }
  message_.mac = sign(key_, message_);
  state_ = State::writing;
}

bool Handshake::write(int fd) {
  while (moved_ < sizeof message_) {
    const std::string_view rest = bytes_of(message_).substr(moved_);
    const ssize_t count = send(fd, rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0) {
      if (errno == EINTR) continue;
      const bool was_up = connected_ || errno == ECONNRESET || errno == EPIPE;
      if (errno != EAGAIN) give_up(was_up ? Failure::closed : Failure::unreachable, errno);
      return false;
    }
    if (!connected_ && talks_to_itself(fd)) {
      give_up(Failure::unreachable, ECONNREFUSED);
      return false;
    }
    connected_ = true;
    moved_ += count;
  }
  return true;
}

bool Handshake::read(int fd) {
  while (moved_ < sizeof message_) {
    const ssize_t count =
        recv(fd, reinterpret_cast<char*>(&message_) + moved_, sizeof message_ - moved_, MSG_DONTWAIT);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      if (count == 0 || errno != EAGAIN) give_up(Failure::closed, count == 0 ? 0 : errno);
      return false;
    }
    moved_ += count;
    // Judged early, since a stranger's message, or another version's, may be shorter than ours.
    if (!std::equal(kMagic.begin(), kMagic.begin() + std::min(moved_, kMagic.size()),
                    message_.magic.begin())) {
      give_up(Failure::not_mixccl);
      return false;
    }
    if (moved_ >= offsetof(Message, turn) && message_.version != version_) {
      other_version_ = message_.version;
      refuse(fd, Failure::other_version);
      return false;
    }
  }
  return true;
}

Handshake::Failure Handshake::check(std::span<const JobKey> keys) {
  const auto refusal = static_cast<Failure>(message_.refusal);
  if (dials_ && (refusal == Failure::other_key || refusal == Failure::other_listener)) return refusal;
  if (message_.turn != turn_ || refusal != Failure::none) return Failure::not_mixccl;
  if (message_.listener != listener_) return Failure::other_listener;
  if (turn_ <= Turn::challenge) nonces_[static_cast<int>(turn_)] = message_.nonce;

  const auto fits = [&](const JobKey& key) {
    return (turn_ == Turn::hello || key == key_) && same_digest(sign(key, message_), message_.mac);
  };
  if (dials_) return fits(key_) ? Failure::none : Failure::other_key;
  const auto found = std::find_if(keys.begin(), keys.end(), fits);
  if (found == keys.end()) return Failure::other_key;
  key_ = *found;
  return Failure::none;
}

// A listener says why, so that the person at the other end gets a useful error.
void Handshake::refuse(int fd, Failure failure) {
  if (!dials_) {
    const Message message{
        .magic = kMagic, .version = version_, .refusal = static_cast<std::uint8_t>(failure)};
    send(fd, &message, sizeof message, MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  give_up(failure);
}

void Handshake::give_up(Failure failure, int error) {
  state_ = State::failed;
  failure_ = failure;
  error_ = error;
}

std::string Handshake::reason() const {
  switch (failure_) {
    case Failure::none:
      break;
    case Failure::unreachable:
      return errno_text(error_);
    case Failure::closed:
      return "it hung up during the handshake";
    case Failure::not_mixccl:
      return "it does not speak mixccl's protocol";
    case Failure::other_version:
      return fmt::format("it speaks protocol version {}, and this process version {}", other_version_,
                         version_);
    case Failure::other_listener:
      return "another mixccl process answered";
    case Failure::other_key:
      return "it has another job's key";
  }
  return {};
}

}  // namespace mixccl
