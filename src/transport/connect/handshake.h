// The first bytes of every connection: both ends prove that they know the job's key.
//
//   dialler   hello      version, nonce, the listener that it wants, MAC (which picks the listener's key)
//   listener  challenge  version, nonce, MAC of both nonces; or a refusal
//   dialler   proof      MAC of both nonces
//   listener  welcome    MAC of both nonces
//
// Messages have fixed sizes, and each MAC names its message, so none can be replayed or reflected.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "transport/connect/crypto.h"
#include "transport/connect/job_key.h"
#include "transport/wire.h"

namespace mixccl {

// Tells apart listeners that share a key. All zeros will do for a job's only store.
using ListenerId = std::array<unsigned char, 16>;

// One end of one handshake. It never blocks, raises no SIGPIPE, and reads no byte beyond its own.
class Handshake {
 public:
  enum class State {
    writing,  // call advance() when the socket is writable; so too while it connects
    reading,  // call advance() when the socket is readable
    done,
    failed,
  };
  enum class Failure {
    none,
    unreachable,     // the connection was never made; error() has the errno
    closed,          // a crowded listener hangs up on slow callers, so dialling again may work
    not_mixccl,      // another program is at the other end
    other_version,   // reason() has both numbers
    other_listener,  // the address led to another listener than the wanted one
    other_key,
  };

  static Handshake dialler(const JobKey& key, const ListenerId& wanted = {},
                           std::uint32_t version = kProtocolVersion);
  static Handshake listener(const ListenerId& self = {}, std::uint32_t version = kProtocolVersion);

  // Goes as far as the socket allows. A listener passes the keys that it admits now.
  State advance(int fd, std::span<const JobKey> keys = {});

  State state() const { return state_; }
  // What to wait for: POLLIN or POLLOUT, which equal EPOLLIN and EPOLLOUT.
  std::uint32_t events() const;
  // Whether the other end has taken the connection, though perhaps only its kernel has.
  bool connected() const { return connected_; }
  // Whether a listener's caller sent a valid hello. That proves nothing yet: it may be a replay.
  bool promising() const { return !dials_ && turn_ != Turn::hello && failure_ == Failure::none; }
  const JobKey& key() const { return key_; }

  Failure failure() const { return failure_; }
  int error() const { return error_; }
  std::string reason() const;  // of the failure, such as "it has another job's key"

 private:
  enum class Turn : std::uint8_t { hello, challenge, proof, welcome };

  // The magic and the version keep their places in all versions.
  struct Message {
    std::array<char, 8> magic{};
    std::uint32_t version = 0;
    Turn turn{};
    std::uint8_t refusal = 0;  // a Failure
    std::uint16_t unused = 0;
    ListenerId listener{};
    Digest nonce{};
    Digest mac{};
  };

  Handshake(bool dials, const ListenerId& listener, std::uint32_t version);

  Digest sign(const JobKey& key, const Message& message) const;
  void compose();
  bool write(int fd);
  bool read(int fd);
  Failure check(std::span<const JobKey> keys);
  void refuse(int fd, Failure failure);
  void give_up(Failure failure, int error = 0);

  bool dials_;
  ListenerId listener_;
  std::uint32_t version_;
  std::uint32_t other_version_ = 0;
  JobKey key_;
  std::array<Digest, 2> nonces_{};  // of the hello and of the challenge
  Turn turn_ = Turn::hello;
  Message message_;        // of this turn
  std::size_t moved_ = 0;  // bytes of it
  State state_ = State::reading;
  bool connected_ = false;
  Failure failure_ = Failure::none;
  int error_ = 0;
};

}  // namespace mixccl
