#include "base/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "base/error.h"

namespace mixccl {
namespace {

constexpr int kTracked = 1 << 20;  // Linux's default limit on descriptors
std::array<std::atomic<std::uint64_t>, kTracked / 64> owned;
std::atomic<unsigned> generation{0};

void disown_in_child() {
  ++generation;
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int word = 0; word < kTracked / 64; ++word) {
    for (std::uint64_t bits = owned[word]; bits != 0; bits &= bits - 1) {
      dup3(null, word * 64 + std::countr_zero(bits), O_CLOEXEC);
    }
  }
  close(null);
}

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, disown_in_child);

std::uint64_t bit(int number) { return std::uint64_t{1} << (number % 64); }

}  // namespace

Fd::Fd(int number) : number_(number < 0 ? -1 : number) {
  if (number >= 0 && number < kTracked) owned[number / 64] |= bit(number);
}

Fd Fd::checked(int number, std::string_view what) {
  if (number < 0) fail_errno(what);
  return Fd(number);
}

void Fd::reset() {
  if (number_ < 0) return;
  if (number_ < kTracked) owned[number_ / 64] &= ~bit(number_);
  close(std::exchange(number_, -1));
}

unsigned fork_generation() { return generation.load(std::memory_order_relaxed); }

}  // namespace mixccl
