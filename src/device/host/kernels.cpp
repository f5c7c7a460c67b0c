#include "device/host/kernels.h"

#include <cstdint>
#include <type_traits>

#include "device/host/integer_sum.h"

// The loops are bound by memory, so further targets would only lengthen the build. These all have vectors of
// a fixed size, which the loops rely on.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/host/kernels.cpp"
#include <hwy/foreach_target.h>  // before any other of Highway's headers

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "device/host/formats-inl.h"
#include "device/host/loops-inl.h"
#include "device/host/operators-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mixccl::host::HWY_NAMESPACE {
namespace {

// Only the order of integers depends on their sign, and bitwise operations do not even depend on their width.
template <class T>
constexpr Row integer_row() {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  using Byte = Native<std::uint8_t>;
  Row row{};
  row[MIXCCL_SUM] = reduce<Wrapping, Plain<MIXCCL_SUM>>;
  row[MIXCCL_PROD] = reduce<std::conditional_t<sizeof(T) == 1, WideByte, Wrapping>, Plain<MIXCCL_PROD>>;
  row[MIXCCL_MIN] = reduce<Native<T>, Plain<MIXCCL_MIN>>;
  row[MIXCCL_MAX] = reduce<Native<T>, Plain<MIXCCL_MAX>>;
  row[kScaledSum] = scaled_integer_sum<T>;
  row[MIXCCL_BAND] = reduce<Byte, Plain<MIXCCL_BAND>>;
  row[MIXCCL_BOR] = reduce<Byte, Plain<MIXCCL_BOR>>;
  row[MIXCCL_BXOR] = reduce<Byte, Plain<MIXCCL_BXOR>>;
  return row;
}

constexpr Row boolean_row() {
  Row row{};
  row[MIXCCL_SUM] = row[MIXCCL_MAX] = row[MIXCCL_BOR] = reduce<Boolean, Plain<MIXCCL_BOR>>;
  row[MIXCCL_PROD] = row[MIXCCL_MIN] = row[MIXCCL_BAND] = reduce<Boolean, Plain<MIXCCL_BAND>>;
  row[MIXCCL_BXOR] = reduce<Boolean, Plain<MIXCCL_BXOR>>;
  return row;
}

template <class Format>
constexpr Row sums_row() {
  // Unrolling pays where a vector takes few instructions, and 8-bit floats take dozens.
  constexpr std::size_t kUnroll = sizeof(typename Format::Stored) == 1 ? 1 : 4;
  Row row{};
  row[MIXCCL_SUM] = reduce<Format, Plain<MIXCCL_SUM>, kUnroll>;
  row[kScaledSum] = reduce<Format, ScaledSum<typename Format::Lane>, kUnroll>;
  return row;
}

template <class Format>
constexpr Row real_row() {
  Row row = sums_row<Format>();
  row[MIXCCL_PROD] = reduce<Format, Plain<MIXCCL_PROD>>;
  row[MIXCCL_MIN] = reduce<Format, Plain<MIXCCL_MIN>>;
  row[MIXCCL_MAX] = reduce<Format, Plain<MIXCCL_MAX>>;
  return row;
}

template <class Part>
constexpr Row complex_row() {
  Row row = sums_row<Part>();
  row[MIXCCL_PROD] = complex_product<Part>;
  return row;
}

constexpr KernelSet make_kernels() {
  KernelSet set;
  set.reduce[MIXCCL_INT8] = integer_row<std::int8_t>();
  set.reduce[MIXCCL_UINT8] = integer_row<std::uint8_t>();
  set.reduce[MIXCCL_INT16] = integer_row<std::int16_t>();
  set.reduce[MIXCCL_UINT16] = integer_row<std::uint16_t>();
  set.reduce[MIXCCL_INT32] = integer_row<std::int32_t>();
  set.reduce[MIXCCL_UINT32] = integer_row<std::uint32_t>();
  set.reduce[MIXCCL_INT64] = integer_row<std::int64_t>();
  set.reduce[MIXCCL_UINT64] = integer_row<std::uint64_t>();
  set.reduce[MIXCCL_BOOL] = boolean_row();
  set.reduce[MIXCCL_FLOAT16] = real_row<Float16>();
  set.reduce[MIXCCL_BFLOAT16] = real_row<BFloat16>();
  set.reduce[MIXCCL_FLOAT32] = real_row<Native<float>>();
  set.reduce[MIXCCL_FLOAT64] = real_row<Native<double>>();
  set.reduce[MIXCCL_FLOAT8_E4M3FN] = real_row<Float8E4M3Fn>();
  set.reduce[MIXCCL_FLOAT8_E4M3FNUZ] = real_row<Float8E4M3Fnuz>();
  set.reduce[MIXCCL_FLOAT8_E5M2] = real_row<Float8E5M2>();
  set.reduce[MIXCCL_FLOAT8_E5M2FNUZ] = real_row<Float8E5M2Fnuz>();
  set.reduce[MIXCCL_COMPLEX32] = complex_row<Float16>();
  set.reduce[MIXCCL_COMPLEX64] = complex_row<Native<float>>();
  set.reduce[MIXCCL_COMPLEX128] = complex_row<Native<double>>();
  set.stream_copy = stream_copy;
  return set;
}

const KernelSet* kernels() {
  static constexpr KernelSet kKernels = make_kernels();
  return &kKernels;
}

}  // namespace
}  // namespace mixccl::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mixccl::host {

HWY_EXPORT(kernels);

const KernelSet& best_kernels() { return *HWY_DYNAMIC_DISPATCH(kernels)(); }

void fence_streaming_stores() { hwy::FlushStream(); }

}  // namespace mixccl::host
#endif
