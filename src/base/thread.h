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

// One turn of a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Starts a thread that never takes the application's signals. `name` has at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace mixccl
