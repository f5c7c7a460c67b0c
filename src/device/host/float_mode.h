#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace mixccl::host {

// Holds the thread to IEEE 754's defaults for its lifetime. An application may flush subnormals to zero
// (torch.set_flush_denormal, -ffast-math), round another way or trap, and the bits of a result must not
// depend on which thread of which rank computed it.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if (differs()) [[unlikely]] {
      write((before_ & ~kModeBits) | kStandard);
    }
  }
  ~StandardFloatMode() {
    if (differs()) [[unlikely]] {
      write(before_);
    }
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kModeBits = 0xffc0;  // all of MXCSR but the exception flags
  static constexpr std::uint64_t kStandard = _MM_MASK_MASK;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits = ~std::uint64_t{0};
  static constexpr std::uint64_t kStandard = 0;
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else  // The mode stays as the application set it.
  static constexpr std::uint64_t kModeBits = 0;
  static constexpr std::uint64_t kStandard = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif

  bool differs() const { return (before_ & kModeBits) != kStandard; }

  const std::uint64_t before_ = read();
};

}  // namespace mixccl::host
