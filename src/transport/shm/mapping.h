#pragma once

#include <cstddef>
#include <utility>

#include "base/fd.h"

namespace mixccl {

// Anonymous shared memory of a fixed size. It has no name, so nothing is left when its users are gone, and
// it does not count against /dev/shm.
Fd make_memory_file(std::size_t bytes);

// Owns a shared mapping of a whole memory file.
class Mapping {
 public:
  enum class Access { read, write };

  Mapping() = default;
  // Refuses a file that could shrink, since touching its lost pages would raise SIGBUS.
  Mapping(const Fd& file, Access access);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace mixccl
