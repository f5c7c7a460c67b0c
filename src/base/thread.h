#pragma once

#include <csignal>
#include <functional>
#include <thread>

namespace mixccl {

// Blocks the calling thread's signals for its lifetime.
class SignalsBlocked {
 public:
  SignalsBlocked();
  ~SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

  // Drops one pending signal of this number.
  void discard(int number) const;

 private:
  sigset_t before_{};
};

// Starts a thread that never takes the application's signals. `name` has at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace mixccl
