#include "base/dtype.h"

#include <utility>

#include "base/text.h"

namespace mixccl {

DType parse_dtype(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, DType>, 5> kOtherSpellings{{
      {"half", MIXCCL_FLOAT16},
      {"float", MIXCCL_FLOAT32},
      {"double", MIXCCL_FLOAT64},
      {"f8e4m3", MIXCCL_FLOAT8_E4M3FN},
      {"f8e5m2", MIXCCL_FLOAT8_E5M2},
  }};
  for (const auto& [spelling, type] : kOtherSpellings) {
    if (lower(name) == spelling) return type;
  }
  return find_named(kDTypes, name, "data type").type;
}

Op parse_op(std::string_view name) {
  return lower(name) == "mulsum" ? MIXCCL_PREMUL_SUM : find_named(kOps, name, "operation").op;
}

}  // namespace mixccl
