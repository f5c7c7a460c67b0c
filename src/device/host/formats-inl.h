// How each data type is kept in memory, and how it turns into the lanes that are computed with.
//
// A format has `Stored` and `Lane` types, `widen(d, stored)` and `narrow(d, lanes)`; `d` describes the lanes.
// The conversions are spelled out in integer arithmetic because Highway's own differ between its releases
// and targets. Every NaN is narrowed to one pattern, because CPUs disagree on which payload survives.

// Highway includes this once for each target.
#if defined(MIXCCL_DEVICE_HOST_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MIXCCL_DEVICE_HOST_FORMATS_INL_H
#undef MIXCCL_DEVICE_HOST_FORMATS_INL_H
#else
#define MIXCCL_DEVICE_HOST_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace mixccl::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
HWY_INLINE hn::Vec<D> with_standard_nan(D d, hn::Vec<D> lanes) {
  return hn::IfThenElse(hn::IsNaN(lanes), hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN()), lanes);
}

// Drops the low bits of each lane, rounding to nearest and ties to even.
template <int kBits, class D>
HWY_INLINE hn::Vec<D> round_off(D d, hn::Vec<D> lanes) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(lanes), hn::Set(d, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(lanes, hn::Set(d, (1 << (kBits - 1)) - 1)), odd));
}

template <class T>
struct Native {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D, hn::Vec<D> stored) {
    return stored;
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> narrow([[maybe_unused]] D d, hn::Vec<D> lanes) {
    if constexpr (std::is_floating_point_v<T>) return with_standard_nan(d, lanes);
    return lanes;
  }
};

// Any byte but 0 is true.
struct Boolean : Native<std::uint8_t> {
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<D> stored) {
    return hn::Min(stored, hn::Set(d, 1));
  }
};

// For products, since x86 cannot multiply bytes.
struct WideByte {
  using Stored = std::uint8_t;
  using Lane = std::uint16_t;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V stored) {
    return hn::PromoteTo(d, stored);
  }
  template <class D>
  static HWY_INLINE auto narrow(D, hn::Vec<D> lanes) {
    return hn::TruncateTo(hn::Rebind<Stored, D>(), lanes);
  }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V stored) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), stored)));
  }
  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> lanes) {
    const hn::RebindToUnsigned<D> du;
    const auto rounded = round_off<16>(du, hn::BitCast(du, with_standard_nan(d, lanes)));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::BitCast(hn::RebindToSigned<D>(), rounded));
  }
};

// What a small float does with its highest codes, and with values that are too large for it.
enum class Limits {
  infinite,       // as in IEEE 754
  saturating,     // "fn": only the highest code is NaN, and overflow gives the largest number
  unsigned_zero,  // "fnuz": the code of -0 is the only NaN, and overflow gives that
};

// A float with fewer exponent bits than float32. `kNan` is the code that is written for NaN.
template <class Bits, int kMantissa, int kBias, Limits kLimits, std::int32_t kNan>
struct SmallFloat {
  using Stored = Bits;
  using Lane = float;

  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr std::int32_t kSign = 1 << (8 * sizeof(Bits) - 1);
  static constexpr std::int32_t kLeastNormal = 1 << kMantissa;
  static constexpr std::int32_t kInfinity = kSign - kLeastNormal;
  static constexpr std::int32_t kOverflow = kLimits == Limits::infinite     ? kInfinity
                                            : kLimits == Limits::saturating ? kSign - 2
                                                                            : kNan;
  // The rest are float32's bits.
  static constexpr std::int32_t kRebias = (127 - kBias) << 23;
  static constexpr std::int32_t kExponentOnes = 0xff << 23;
  // The power of two whose last place is worth one subnormal step. Added to it, a value is rounded to a
  // whole number of steps, and that number is its code.
  static constexpr std::int32_t kStepCounter = (127 + 24 - kBias - kMantissa) << 23;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V stored) {
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    const auto code = hn::PromoteTo(di, stored);
    const auto magnitude = hn::And(code, hn::Set(di, kSign - 1));
    const auto counter = hn::Set(di, kStepCounter);
    const auto subnormal = hn::Sub(hn::BitCast(d, hn::Or(counter, magnitude)), hn::BitCast(d, counter));
    const auto normal = hn::Add(hn::ShiftLeft<23 - kMantissa>(magnitude), hn::Set(di, kRebias));
    auto bits =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kLeastNormal)), hn::BitCast(di, subnormal), normal);

    // Setting every exponent bit gives infinity where the mantissa is empty, and NaN elsewhere.
    const auto special = hn::Or(normal, hn::Set(di, kExponentOnes));
    if constexpr (kLimits == Limits::infinite) {
      bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kInfinity)), bits, special);
    } else if constexpr (kLimits == Limits::saturating) {
      bits = hn::IfThenElse(hn::Eq(magnitude, hn::Set(di, kNan)), special, bits);
    } else {
      bits = hn::IfThenElse(hn::Eq(code, hn::Set(di, kNan)), hn::Set(di, -1), bits);
    }
    const auto sign = hn::ShiftLeft<kSignShift>(hn::BitCast(du, hn::Xor(code, magnitude)));
    return hn::BitCast(d, hn::Or(hn::BitCast(du, bits), sign));
  }

  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> lanes) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::BitCast(di, lanes);
    const auto magnitude = hn::And(bits, hn::Set(di, std::numeric_limits<std::int32_t>::max()));
    const auto counter = hn::Set(di, kStepCounter);
    const auto counted = hn::Add(hn::BitCast(d, magnitude), hn::BitCast(d, counter));
    const auto subnormal = hn::Sub(hn::BitCast(di, counted), counter);
    const auto normal = round_off<23 - kMantissa>(di, hn::Sub(magnitude, hn::Set(di, kRebias)));
    const auto code = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kRebias + (1 << 23))), subnormal,
                                     hn::Min(normal, hn::Set(di, kOverflow)));

    auto sign = hn::And(hn::ShiftRight<kSignShift>(bits), hn::Set(di, kSign));
    if constexpr (kLimits == Limits::unsigned_zero)
      sign = hn::IfThenZeroElse(hn::Eq(code, hn::Zero(di)), sign);
    const auto nan = hn::Gt(magnitude, hn::Set(di, kExponentOnes));
    return hn::DemoteTo(hn::Rebind<Stored, D>(), hn::IfThenElse(nan, hn::Set(di, kNan), hn::Or(code, sign)));
  }
};

using Float8E4M3Fn = SmallFloat<std::uint8_t, 3, 7, Limits::saturating, 0x7f>;
using Float8E4M3Fnuz = SmallFloat<std::uint8_t, 3, 8, Limits::unsigned_zero, 0x80>;
using Float8E5M2 = SmallFloat<std::uint8_t, 2, 15, Limits::infinite, 0x7f>;
using Float8E5M2Fnuz = SmallFloat<std::uint8_t, 2, 16, Limits::unsigned_zero, 0x80>;

#if (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) && !defined(HWY_DISABLE_F16C)
// Here Highway's conversions are single instructions, and exact.
struct Float16 {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V stored) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), stored));
  }
  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> lanes) {
    const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), with_standard_nan(d, lanes));
    return hn::BitCast(hn::Rebind<Stored, D>(), halves);
  }
};
#else
using Float16 = SmallFloat<std::uint16_t, 10, 15, Limits::infinite, 0x7e00>;
#endif

}  // namespace mixccl::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
