// The loops that carry a format and an operator over memory of any alignment.

// Highway includes this once for each target.
#if defined(MIXCCL_DEVICE_HOST_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MIXCCL_DEVICE_HOST_LOOPS_INL_H
#undef MIXCCL_DEVICE_HOST_LOOPS_INL_H
#else
#define MIXCCL_DEVICE_HOST_LOOPS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "device/device.h"

HWY_BEFORE_NAMESPACE();
namespace mixccl::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Below this, reaching an aligned address lane by lane costs more than aligned stores save.
constexpr std::size_t kLeastBytesToAlign = 2048;

HWY_INLINE std::size_t bytes_to_boundary(const std::byte* address, std::size_t alignment) {
  return -reinterpret_cast<std::uintptr_t>(address) % alignment;
}

// Data that is streamed out comes from memory too, and the hardware's own prefetching stops at every page.
template <std::size_t kBytes>
HWY_INLINE void prefetch_ahead(const std::byte* from) {
  constexpr std::size_t kAhead = 2048;
  for (std::size_t line = 0; line < kBytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + kAhead + line));
  }
}

// Memory is read and written as bytes, because it need not be aligned even for one element.
template <class Format, class D>
HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
  using Stored = hn::Rebind<typename Format::Stored, D>;
  if constexpr (hn::MaxLanes(D()) == 1) {
    typename Format::Stored value;
    std::memcpy(&value, from, sizeof value);
    return Format::widen(d, hn::Set(Stored(), value));
  } else {
    const auto raw =
        hn::LoadU(hn::Repartition<std::uint8_t, Stored>(), reinterpret_cast<const std::uint8_t*>(from));
    return Format::widen(d, hn::BitCast(Stored(), raw));
  }
}

// Streaming needs `to` aligned to the stored vector.
template <class Format, class D>
HWY_INLINE void store(D d, hn::Vec<D> lanes, std::byte* to, [[maybe_unused]] bool streaming) {
  const auto stored = Format::narrow(d, lanes);
  if constexpr (hn::MaxLanes(D()) == 1) {
    const typename Format::Stored value = hn::GetLane(stored);
    std::memcpy(to, &value, sizeof value);
  } else {
    constexpr hn::Repartition<std::uint8_t, hn::Rebind<typename Format::Stored, D>> raw;
    // No streaming store is narrower than 16 bytes.
    if constexpr (hn::MaxLanes(raw) >= 16) {
      if (streaming) return hn::Stream(hn::BitCast(raw, stored), raw, reinterpret_cast<std::uint8_t*>(to));
    }
    hn::StoreU(hn::BitCast(raw, stored), raw, reinterpret_cast<std::uint8_t*>(to));
  }
}

// Reduces from byte `at` towards `end`, kVectors vectors at a time, and returns how far it came. A step reads
// all inputs before it writes, which is why the output may be any of them.
template <class Format, std::size_t kVectors, class D, class Operator>
HWY_INLINE std::size_t sweep(D d, const Operator& op, const Reduction& reduction, std::size_t at,
                             std::size_t end, bool streaming) {
  constexpr std::size_t kWidth = hn::MaxLanes(D()) * sizeof(typename Format::Stored);
  // Copies, since the compiler must assume that a store of bytes changes `reduction`.
  const auto inputs = reduction.inputs;
  std::byte* const output = reduction.output;
  for (; at + kVectors * kWidth <= end; at += kVectors * kWidth) {
    if (streaming) {
      for (const std::byte* input : inputs) prefetch_ahead<kVectors * kWidth>(input + at);
    }
    hn::Vec<D> totals[kVectors];
    for (std::size_t v = 0; v < kVectors; ++v)
      totals[v] = op.start(d, load<Format>(d, inputs[0] + at + v * kWidth));
    for (std::size_t input = 1; input < inputs.size(); ++input) {
      for (std::size_t v = 0; v < kVectors; ++v) {
        totals[v] = op.combine(d, totals[v], load<Format>(d, inputs[input] + at + v * kWidth), input);
      }
    }
    for (std::size_t v = 0; v < kVectors; ++v) {
      store<Format>(d, op.finish(d, totals[v]), output + at + v * kWidth, streaming);
    }
  }
  return at;
}

// The ends of a buffer go through the same code as its middle, on vectors of one lane.
template <class Format, class Operator>
HWY_NOINLINE void reduce_lanes(const Reduction& reduction, std::size_t at, std::size_t end) {
  sweep<Format, 1>(hn::CappedTag<typename Format::Lane, 1>(), Operator(reduction), reduction, at, end, false);
}

template <class Format, class Operator, std::size_t kUnroll = 1>
void reduce(const Reduction& reduction, std::size_t bytes) {
  constexpr hn::ScalableTag<typename Format::Lane> d;
  constexpr std::size_t kElement = sizeof(typename Format::Stored);
  constexpr std::size_t kWidth = hn::MaxLanes(d) * kElement;
  std::size_t at = 0;
  if constexpr (kWidth > kElement) {
    if (bytes >= kWidth) {
      const std::size_t head = bytes_to_boundary(reduction.output, kWidth);
      if (head != 0 && head % kElement == 0 && bytes >= kLeastBytesToAlign) {
        reduce_lanes<Format, Operator>(reduction, 0, head);
        at = head;
      }
      const bool streaming = reduction.streaming && at == head;
      const Operator op(reduction);
      if constexpr (kUnroll > 1) at = sweep<Format, kUnroll>(d, op, reduction, at, bytes, streaming);
      at = sweep<Format, 1>(d, op, reduction, at, bytes, streaming);
    }
  }
  if (at < bytes) reduce_lanes<Format, Operator>(reduction, at, bytes);
}

// By the schoolbook formula, as in PyTorch. `Part` is the format of the real and the imaginary part.
template <class Part>
void complex_product(const Reduction& reduction, std::size_t bytes) {
  constexpr hn::CappedTag<typename Part::Lane, 1> d;
  constexpr std::size_t kPart = sizeof(typename Part::Stored);
  for (std::size_t at = 0; at < bytes; at += 2 * kPart) {
    auto real = load<Part>(d, reduction.inputs[0] + at);
    auto imaginary = load<Part>(d, reduction.inputs[0] + at + kPart);
    for (const std::byte* input : reduction.inputs.subspan(1)) {
      const auto other_real = load<Part>(d, input + at);
      const auto other_imaginary = load<Part>(d, input + at + kPart);
      const auto next_real = hn::Sub(hn::Mul(real, other_real), hn::Mul(imaginary, other_imaginary));
      imaginary = hn::Add(hn::Mul(real, other_imaginary), hn::Mul(imaginary, other_real));
      real = next_real;
    }
    store<Part>(d, real, reduction.output + at, false);
    store<Part>(d, imaginary, reduction.output + at + kPart, false);
  }
}

// Streams whole cache lines only: a partly streamed line is written to memory in pieces.
inline void stream_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  constexpr hn::ScalableTag<std::uint8_t> d;
  std::size_t at = 0;
  if constexpr (hn::MaxLanes(d) >= 16) {
    at = std::min(bytes, bytes_to_boundary(to, kLine));
    std::memcpy(to, from, at);
    for (const std::size_t end = bytes - (bytes - at) % kLine; at < end; at += hn::Lanes(d)) {
      prefetch_ahead<1>(from + at);
      hn::Stream(hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + at)), d,
                 reinterpret_cast<std::uint8_t*>(to + at));
    }
  }
  std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace mixccl::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
