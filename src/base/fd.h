#pragma once

#include <string_view>
#include <utility>

namespace mixccl {

// Owns a descriptor, which its maker opens with CLOEXEC. The child of a fork gets /dev/null in its place:
// a data loader that outlives its rank would otherwise keep that rank's connections open, and hide its death.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number);  // a negative number gives an empty Fd
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(number_, other.number_);
    other.reset();
    return *this;
  }
  ~Fd() { reset(); }

  // Takes a system call's result, and throws with errno's text if it failed.
  static Fd checked(int number, std::string_view what);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  void reset();

 private:
  int number_ = -1;
};

// Changes in the child of every fork. An object with threads or descriptors that was made under another
// value belongs to the parent, and must be neither used nor destroyed.
unsigned fork_generation();

}  // namespace mixccl
