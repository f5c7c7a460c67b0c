#include "base/text.h"

#include <array>
#include <charconv>
#include <cmath>

namespace mixccl {

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
  }
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string result;
  for (const std::string& part : parts) {
    if (&part != parts.data()) result += separator;
    result += part;
  }
  return result;
}

std::int64_t parse_integer(std::string_view text, std::int64_t least, std::int64_t most,
                           std::string_view what) {
  const std::string_view digits = trim(text);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value < least || value > most) {
    fail(MIXCCL_INVALID_ARGUMENT, "{} is \"{}\"; expected a whole number from {} to {}", what, text, least,
         most);
  }
  return value;
}

std::size_t parse_bytes(std::string_view text, std::string_view what) {
  const std::string_view number = trim(text);
  double value = 0;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), value, std::chars_format::fixed);
  std::string unit = lower(trim({end, number.end()}));
  if (const std::size_t prefix = std::string_view("kmgt").find(unit.c_str()[0]);
      prefix != std::string_view::npos) {
    value = std::ldexp(value, 10 * static_cast<int>(prefix + 1));
    unit.erase(0, unit.substr(1) == "ib" ? 2 : 1);
  }
  const bool in_range = value >= 0 && value < 0x1p53;
  if (error != std::errc() || !(unit.empty() || unit == "b") || !in_range || value != std::floor(value)) {
    fail(MIXCCL_INVALID_ARGUMENT, "{} is \"{}\"; expected a size such as 4096, 64K or 1.5M", what, text);
  }
  return static_cast<std::size_t>(value);
}

std::string format_bytes(std::size_t bytes) {
  constexpr std::array<std::string_view, 5> kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.4g} {}", value, kUnits[unit]);
}

}  // namespace mixccl
