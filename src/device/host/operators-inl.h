// The reduction operations, on vectors of lanes.
//
// A result is finish(combine(combine(start(input 0), input 1, 1), input 2, 2) ...).

// Highway includes this once for each target.
#if defined(MIXCCL_DEVICE_HOST_OPERATORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MIXCCL_DEVICE_HOST_OPERATORS_INL_H
#undef MIXCCL_DEVICE_HOST_OPERATORS_INL_H
#else
#define MIXCCL_DEVICE_HOST_OPERATORS_INL_H
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstddef>
#include <span>
#include <type_traits>

#include "device/device.h"

HWY_BEFORE_NAMESPACE();
namespace mixccl::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// torch.sum starts from +0, so it never gives -0.
template <class D>
HWY_INLINE hn::Vec<D> added_to_zero([[maybe_unused]] D d, hn::Vec<D> lanes) {
  if constexpr (std::is_floating_point_v<hn::TFromD<D>>) return hn::Add(hn::Zero(d), lanes);
  return lanes;
}

// NaN wins, as in torch.minimum. Which zero torch picks depends on the tensor's length; here -0 is below +0,
// so that the order of the inputs does not matter.
template <bool kLeast, class V>
HWY_INLINE V extreme(V a, V b) {
  if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
    const V better = hn::IfThenElse(hn::Or(kLeast ? hn::Lt(b, a) : hn::Gt(b, a), hn::IsNaN(b)), b, a);
    return hn::IfThenElse(hn::Eq(a, b), kLeast ? hn::Or(a, b) : hn::And(a, b), better);
  } else {
    return kLeast ? hn::Min(a, b) : hn::Max(a, b);
  }
}

template <Op kOp>
struct Plain {
  explicit Plain(const Reduction&) {}

  template <class D>
  HWY_INLINE hn::Vec<D> start(D d, hn::Vec<D> first) const {
    return kOp == MIXCCL_SUM ? added_to_zero(d, first) : first;
  }
  template <class D>
  HWY_INLINE hn::Vec<D> combine(D, hn::Vec<D> a, hn::Vec<D> b, std::size_t) const {
    if constexpr (kOp == MIXCCL_SUM) return hn::Add(a, b);
    if constexpr (kOp == MIXCCL_PROD) return hn::Mul(a, b);
    if constexpr (kOp == MIXCCL_MIN || kOp == MIXCCL_MAX) return extreme<kOp == MIXCCL_MIN>(a, b);
    if constexpr (kOp == MIXCCL_BAND) return hn::And(a, b);
    if constexpr (kOp == MIXCCL_BOR) return hn::Or(a, b);
    if constexpr (kOp == MIXCCL_BXOR) return hn::Xor(a, b);
  }
  template <class D>
  HWY_INLINE hn::Vec<D> finish(D, hn::Vec<D> total) const {
    return total;
  }
};

// The sum of floats with factors, a divisor or both.
template <class Lane>
class ScaledSum {
 public:
  explicit ScaledSum(const Reduction& reduction)
      : factors_(reduction.factors),
        divisor_(static_cast<Lane>(reduction.divisor)),
        exact_reciprocal_(std::has_single_bit(reduction.divisor)) {}

  template <class D>
  HWY_INLINE hn::Vec<D> start(D d, hn::Vec<D> first) const {
    return added_to_zero(d, term(d, first, 0));
  }
  template <class D>
  HWY_INLINE hn::Vec<D> combine(D d, hn::Vec<D> total, hn::Vec<D> next, std::size_t input) const {
    return hn::Add(total, term(d, next, input));
  }
  template <class D>
  HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> total) const {
    if (exact_reciprocal_) return hn::Mul(total, hn::Set(d, reciprocal_));
    return hn::Div(total, hn::Set(d, divisor_));
  }

 private:
  template <class D>
  HWY_INLINE hn::Vec<D> term(D d, hn::Vec<D> lanes, std::size_t input) const {
    return factors_.empty() ? lanes : hn::Mul(lanes, hn::Set(d, static_cast<Lane>(factors_[input])));
  }

  std::span<const double> factors_;
  Lane divisor_;
  Lane reciprocal_ = 1 / divisor_;
  bool exact_reciprocal_;
};

}  // namespace mixccl::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
