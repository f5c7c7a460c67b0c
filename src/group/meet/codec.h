// Numbers and strings as bytes, the same on every machine.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace mixccl::meet {

class Writer {
 public:
  // The low `width` bytes, least significant first.
  Writer& number(std::uint64_t value, std::size_t width = 8) {
    for (std::size_t i = 0; i < width; ++i) bytes_.push_back(static_cast<char>(value >> (8 * i)));
    return *this;
  }
  Writer& raw(std::string_view bytes) {
    bytes_.append(bytes);
    return *this;
  }
  Writer& text(std::string_view bytes) { return number(bytes.size(), 4).raw(bytes); }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Reads what a Writer wrote, and throws at the end of the input. What it returns points into the input.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t number(std::size_t width = 8) {
    const std::string_view bytes = raw(width);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < width; ++i) {
      value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    return value;
  }
  std::string_view raw(std::size_t count) {
    if (count > rest_.size()) fail(MIXCCL_SYSTEM_ERROR, "a value from the store is damaged");
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }
  std::string_view text() { return raw(number(4)); }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

// Views an array of bytes, such as a key.
template <class Array>
std::string_view as_text(const Array& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace mixccl::meet
