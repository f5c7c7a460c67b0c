#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace mixccl {

// Lends scratch memory to running calls, so that an engine holds as much as its concurrent calls need,
// however many communicators it has. Under the engine's lock.
class ScratchPool {
 public:
  struct Buffer {
    struct Free {
      void operator()(std::byte* memory) const { std::free(memory); }
    };
    std::unique_ptr<std::byte, Free> data;
    std::size_t size = 0;
  };

  // `bytes` is a multiple of a cache line.
  Buffer take(std::size_t bytes) {
    Buffer buffer;
    if (!spare_.empty()) {
      buffer = std::move(spare_.back());
      spare_.pop_back();
    }
    if (buffer.size < bytes) {
      buffer.data.reset();
      buffer.data.reset(static_cast<std::byte*>(std::aligned_alloc(64, bytes)));
      if (buffer.data == nullptr) throw std::bad_alloc();
      buffer.size = bytes;
    }
    return buffer;
  }

  void give_back(Buffer buffer) {
    if (buffer.data != nullptr) spare_.push_back(std::move(buffer));
  }

 private:
  std::vector<Buffer> spare_;
};

}  // namespace mixccl
