// The process's buffers that local peers may map and read in place. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/fd.h"
#include "transport/channel.h"
#include "transport/shm/mapping.h"

namespace mixccl {

struct Region {
  std::uint64_t id = 0;  // never used twice
  unsigned generation = fork_generation();
  Fd file;
  Mapping memory;
};

void* allocate_region(std::size_t bytes);
void free_region(void* start);
// The region that holds all of `bytes`, or null.
std::shared_ptr<const Region> find_region(Bytes bytes);

}  // namespace mixccl
