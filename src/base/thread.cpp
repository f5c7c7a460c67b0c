#include "base/thread.h"

#include <pthread.h>

namespace mixccl {

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

void SignalsBlocked::discard(int number) const {
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, number);
  const timespec at_once{};
  sigtimedwait(&one, nullptr, &at_once);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked inherited;
  return std::thread([name, run = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    run();
  });
}

}  // namespace mixccl
