#include "transport/shm/regions.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/sysinfo.h>

#include <atomic>
#include <map>
#include <mutex>

#include "base/error.h"

namespace mixccl {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<const std::byte*, std::shared_ptr<const Region>> by_start;
};

// Lets programs without regions skip the lock.
std::atomic<std::uint64_t> regions_made{0};

// Never destroyed: the engine's thread may still run while the process exits.
Registry& registry() {
  static Registry* const instance = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *instance;
}

// The kernel does not account for a memory file until it is touched, and then kills instead of failing.
void require_possible(std::size_t bytes) {
  struct sysinfo system {};
  if (sysinfo(&system) == 0 && bytes / system.mem_unit > system.totalram + system.totalswap) {
    fail(MIXCCL_SYSTEM_ERROR, "cannot allocate {} bytes: this host has less memory", bytes);
  }
}

}  // namespace

void* allocate_region(std::size_t bytes) {
  require_possible(bytes);
  auto region = std::make_shared<Region>();
  region->id = ++regions_made;
  region->file = make_memory_file(std::max<std::size_t>(bytes, 1));
  region->memory = Mapping(region->file, Mapping::Access::write);
  const std::lock_guard lock(registry().mutex);
  registry().by_start[region->memory.data()] = region;
  return region->memory.data();
}

void free_region(void* start) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().by_start.find(static_cast<const std::byte*>(start));
  if (found == registry().by_start.end()) {
    fail(MIXCCL_INVALID_ARGUMENT, "pointer is not from mixccl_mem_alloc, or was freed already");
  }
  // Peers unmap it later; its pages go back now. In the child of a fork the file is /dev/null.
  const Region& region = *found->second;
  fallocate(region.file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
            static_cast<off_t>(region.memory.size()));
  registry().by_start.erase(found);
}

std::shared_ptr<const Region> find_region(Bytes bytes) {
  if (regions_made.load(std::memory_order_relaxed) == 0) return nullptr;
  const std::lock_guard lock(registry().mutex);
  auto above = registry().by_start.upper_bound(bytes.data());
  if (above == registry().by_start.begin()) return nullptr;
  const auto& [start, region] = *--above;
  const bool inside = bytes.data() + bytes.size() <= start + region->memory.size();
  return inside && region->generation == fork_generation() ? region : nullptr;
}

}  // namespace mixccl
