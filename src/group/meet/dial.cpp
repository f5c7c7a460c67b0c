#include "group/meet/dial.h"

#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <optional>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"

namespace mixccl::meet {
namespace {

constexpr Milliseconds kFirstPause{5};
constexpr Milliseconds kLongestPause{500};
// The kernel's own retries of a lost SYN grow to a minute apart.
constexpr Milliseconds kConnectTime{4000};
constexpr Milliseconds kLookupPause{2000};

struct Lookup {
  std::vector<std::string> ips;
  std::string failure;
};

Lookup look_up(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    return {.failure = fmt::format("cannot resolve \"{}\": {}", host, gai_strerror(error))};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  Lookup found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    char ip[NI_MAXHOST];
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, ip, sizeof ip, nullptr, 0, NI_NUMERICHOST) == 0) {
      found.ips.emplace_back(ip);
    }
  }
  return found;
}

// A lookup can take many seconds and cannot be interrupted, so it gets a thread that nobody has to wait for.
std::future<Lookup> start_lookup(const std::string& host) {
  auto task = std::make_shared<std::packaged_task<Lookup()>>([host] { return look_up(host); });
  std::future<Lookup> result = task->get_future();
  start_thread("mixccl-lookup", [task] { (*task)(); }).detach();
  return result;
}

// The calls to one address.
struct Attempt {
  Address address;
  Fd socket;  // empty between calls
  Handshake handshake = Handshake::dialler({});
  Clock::time_point due;  // of the next call, or of the end of a connect
  Milliseconds pause = kFirstPause;
  std::string failure = "no answer";
  bool refused = false;  // calling again helps only if something changes there
};

class Search {
 public:
  Search(const Whereabouts& where, const Credentials& credentials)
      : where_(where), credentials_(credentials) {
    for (const Address& address : where.addresses) attempts_.push_back({.address = address});
    // Known addresses go first: they usually spare the name server a question.
    next_lookup_ = Clock::now() + (attempts_.empty() ? Milliseconds(0) : kLookupPause);
  }

  Fd run(Absence absence, const Patience& patience, Clock::duration time_left) {
    while (true) {
      resolve();
      for (Attempt& attempt : attempts_) {
        if (advance(attempt)) return std::move(attempt.socket);
      }
      if ((absence == Absence::final && hopeless()) || time_left <= Clock::duration::zero()) {
        fail(MIXCCL_PEER_LOST, "cannot reach {} ({})", where_.name, findings());
      }
      const Clock::time_point start = Clock::now();
      sleep(patience.slice(fmt::format("{} ({})", where_.name, findings())));
      if (std::ranges::none_of(attempts_, is_connected)) time_left -= Clock::now() - start;
    }
  }

 private:
  void resolve() {
    if (where_.host.empty() || resolved_) return;
    if (!lookup_.valid() && Clock::now() >= next_lookup_) lookup_ = start_lookup(where_.host);
    if (!lookup_.valid() || lookup_.wait_for(kFirstPause) != std::future_status::ready) return;
    const Lookup found = lookup_.get();
    // A scheduler may register the name only after the ranks have started.
    next_lookup_ = Clock::now() + kLookupPause;
    lookup_failure_ = found.failure;
    resolved_ = !found.ips.empty();
    for (const std::string& ip : found.ips) {
      for (const std::uint16_t port : where_.ports) {
        if (const auto address = Address::numeric(ip, port)) attempts_.push_back({.address = *address});
      }
    }
  }

  // True if the attempt has found the store.
  bool advance(Attempt& attempt) {
    const bool due = Clock::now() >= attempt.due;
    if (!attempt.socket) {
      if (!due) return false;
      Dialling call = start_connect(attempt.address);
      if (!call.socket) return postpone(attempt, errno_text(call.error), call.error != EAGAIN);
      attempt.socket = std::move(call.socket);
      attempt.handshake = Handshake::dialler(credentials_.key, credentials_.job);
      attempt.due = Clock::now() + kConnectTime;
    } else if (due && !attempt.handshake.connected() && !is_ready(attempt)) {
      return postpone(attempt, "no answer", false);
    }
    switch (attempt.handshake.advance(attempt.socket.get())) {
      case Handshake::State::done:
        return trusts_peer(attempt.socket.get()) || postpone(attempt, "another user listens there", true);
      case Handshake::State::failed:
        check_for_mismatch(attempt);
        return postpone(attempt, attempt.handshake.reason(),
                        attempt.handshake.failure() != Handshake::Failure::closed);
      default:
        return false;
    }
  }

  void check_for_mismatch(const Attempt& attempt) const {
    if (attempt.handshake.failure() == Handshake::Failure::other_key) {
      fail(MIXCCL_MISMATCH, "{} refuses this rank's key; all ranks need the same MIXCCL_JOB_KEY",
           where_.name);
    }
    if (attempt.handshake.failure() != Handshake::Failure::other_version) return;
    const std::string difference = attempt.handshake.reason();
    if (!where_.guessed) fail(MIXCCL_MISMATCH, "cannot use {}: {}", where_.name, difference);
    warn_once("store version", fmt::format("passing over {}: {}", attempt.address.text(), difference));
  }

  static bool postpone(Attempt& attempt, std::string failure, bool refused) {
    attempt.socket.reset();
    attempt.failure = std::move(failure);
    attempt.refused = refused;
    attempt.due = Clock::now() + attempt.pause;
    attempt.pause = std::min(attempt.pause * 3 / 2, kLongestPause);
    return false;
  }

  static pollfd interest(const Attempt& attempt) {
    return {attempt.socket.get(), static_cast<short>(attempt.handshake.events()), 0};
  }

  static bool is_connected(const Attempt& attempt) { return attempt.socket && attempt.handshake.connected(); }

  static bool is_ready(const Attempt& attempt) {
    pollfd socket = interest(attempt);
    return poll(&socket, 1, 0) > 0;
  }

  void sleep(Milliseconds limit) const {
    std::vector<pollfd> sockets;
    for (const Attempt& attempt : attempts_) {
      if (attempt.socket) {
        sockets.push_back(interest(attempt));
      } else {
        limit = std::min(limit, std::chrono::ceil<Milliseconds>(attempt.due - Clock::now()));
      }
    }
    poll(sockets.data(), sockets.size(), static_cast<int>(std::max<std::int64_t>(limit.count(), 0)));
  }

  bool hopeless() const {
    // Where there are known addresses, the name is only a second way to the same host.
    const bool looked_up =
        where_.host.empty() || !where_.addresses.empty() || resolved_ || !lookup_failure_.empty();
    return looked_up && std::all_of(attempts_.begin(), attempts_.end(), std::mem_fn(&Attempt::refused));
  }

  // Each different failure once, with the first address that had it.
  std::string findings() const {
    std::vector<std::string> parts;
    if (!lookup_failure_.empty()) parts.push_back(lookup_failure_);
    for (auto attempt = attempts_.begin(); attempt != attempts_.end(); ++attempt) {
      const auto alike = [&](const Attempt& other) { return other.failure == attempt->failure; };
      if (std::none_of(attempts_.begin(), attempt, alike)) {
        parts.push_back(fmt::format("{}: {}", attempt->address.text(), attempt->failure));
      }
    }
    return parts.empty() ? "no address is known" : join(parts, "; ");
  }

  const Whereabouts& where_;
  const Credentials& credentials_;
  std::vector<Attempt> attempts_;
  std::future<Lookup> lookup_;
  Clock::time_point next_lookup_;
  std::string lookup_failure_;
  bool resolved_ = false;
};

}  // namespace

Fd dial_store(const Whereabouts& where, const Credentials& credentials, Absence absence,
              const Patience& patience, Milliseconds search_time) {
  return Search(where, credentials).run(absence, patience, search_time);
}

Address loopback(std::uint16_t port) { return Address::numeric("127.0.0.1", port).value_or(Address()); }

}  // namespace mixccl::meet
