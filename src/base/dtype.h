// The tables of data types and of reduction operations.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "mixccl/mixccl.h"

namespace mixccl {

using DType = mixccl_dtype_t;
using Op = mixccl_op_t;

enum class Family { integer, boolean, real, complex };

struct DTypeInfo {
  DType type;
  std::string_view name;
  std::size_t size;
  Family family;
  bool narrow;  // a float that is computed in float32 and rounded when it is stored
};

inline constexpr std::array<DTypeInfo, 20> kDTypes{{
    {MIXCCL_INT8, "int8", 1, Family::integer, false},
    {MIXCCL_UINT8, "uint8", 1, Family::integer, false},
    {MIXCCL_INT16, "int16", 2, Family::integer, false},
    {MIXCCL_UINT16, "uint16", 2, Family::integer, false},
    {MIXCCL_INT32, "int32", 4, Family::integer, false},
    {MIXCCL_UINT32, "uint32", 4, Family::integer, false},
    {MIXCCL_INT64, "int64", 8, Family::integer, false},
    {MIXCCL_UINT64, "uint64", 8, Family::integer, false},
    {MIXCCL_BOOL, "bool", 1, Family::boolean, false},
    {MIXCCL_FLOAT16, "float16", 2, Family::real, true},
    {MIXCCL_BFLOAT16, "bfloat16", 2, Family::real, true},
    {MIXCCL_FLOAT32, "float32", 4, Family::real, false},
    {MIXCCL_FLOAT64, "float64", 8, Family::real, false},
    {MIXCCL_FLOAT8_E4M3FN, "float8_e4m3fn", 1, Family::real, true},
    {MIXCCL_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz", 1, Family::real, true},
    {MIXCCL_FLOAT8_E5M2, "float8_e5m2", 1, Family::real, true},
    {MIXCCL_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz", 1, Family::real, true},
    {MIXCCL_COMPLEX32, "complex32", 4, Family::complex, true},
    {MIXCCL_COMPLEX64, "complex64", 8, Family::complex, false},
    {MIXCCL_COMPLEX128, "complex128", 16, Family::complex, false},
}};

struct OpInfo {
  Op op;
  std::string_view name;
  std::array<bool, 4> takes;  // by Family
};

inline constexpr std::array<OpInfo, 9> kOps{{
    {MIXCCL_SUM, "sum", {true, true, true, true}},
    {MIXCCL_PROD, "prod", {true, true, true, true}},
    {MIXCCL_MIN, "min", {true, true, true, false}},
    {MIXCCL_MAX, "max", {true, true, true, false}},
    {MIXCCL_AVG, "avg", {true, false, true, true}},
    {MIXCCL_PREMUL_SUM, "premul_sum", {true, false, true, true}},
    {MIXCCL_BAND, "band", {true, true, false, false}},
    {MIXCCL_BOR, "bor", {true, true, false, false}},
    {MIXCCL_BXOR, "bxor", {true, true, false, false}},
}};

constexpr bool is_valid(DType type) { return static_cast<std::size_t>(type) < kDTypes.size(); }
constexpr bool is_valid(Op op) { return static_cast<std::size_t>(op) < kOps.size(); }
constexpr const DTypeInfo& info(DType type) { return kDTypes[type]; }
constexpr const OpInfo& info(Op op) { return kOps[op]; }
constexpr bool supports(DType type, Op op) { return info(op).takes[static_cast<int>(info(type).family)]; }
constexpr bool is_float8(DType type) { return info(type).narrow && info(type).size == 1; }

// These also take nccl-tests' spellings, and throw an error that lists the known names.
DType parse_dtype(std::string_view name);
Op parse_op(std::string_view name);

}  // namespace mixccl
