// Reading and writing the small values that people type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace mixccl {

std::string lower(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

// `what` names the setting or flag in the error.
std::int64_t parse_integer(std::string_view text, std::int64_t least, std::int64_t most,
                           std::string_view what);
// "4096", "64K", "1.5 MiB", "2GB": every suffix is a power of 1024, as in nccl-tests.
std::size_t parse_bytes(std::string_view text, std::string_view what);
std::string format_bytes(std::size_t bytes);

// The row of `table` with this name, in any letter case. The error lists the known names.
template <class Table>
const auto& find_named(const Table& table, std::string_view name, std::string_view what) {
  std::vector<std::string> known;
  for (const auto& row : table) {
    if (row.name == lower(name)) return row;
    known.emplace_back(row.name);
  }
  fail(MIXCCL_INVALID_ARGUMENT, "unknown {} \"{}\"; known: {}", what, name, join(known));
}

}  // namespace mixccl
