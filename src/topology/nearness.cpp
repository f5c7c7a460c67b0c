#include "topology/nearness.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <memory>

#ifdef MIXCCL_HAVE_HWLOC
#include <hwloc.h>
#endif

namespace mixccl {
namespace {

constexpr int kUnknown = INT_MAX;

#ifdef MIXCCL_HAVE_HWLOC

using Hardware = std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)>;

// Loading takes tens of milliseconds on a large machine.
bool can_matter(const std::vector<Nic>& nics, const std::vector<int>& cpus) {
  const bool pinned = std::ssize(cpus) < sysconf(_SC_NPROCESSORS_ONLN);
  return nics.size() > 1 && pinned && access("/sys/devices/system/node/node1", F_OK) == 0;
}

Hardware load_hardware(const std::string& xml) {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) return {nullptr, hwloc_topology_destroy};
  Hardware hardware(raw, hwloc_topology_destroy);
  // These would start GPU runtimes, or move the calling thread from core to core.
  for (const char* component : {"x86", "pci", "cuda", "nvml", "rsmi", "levelzero", "opencl", "gl"}) {
    hwloc_topology_set_components(raw, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // Firmware that misdescribes its caches is what makes hwloc print complaints.
  hwloc_topology_set_cache_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_io_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  const bool described = xml.empty() || hwloc_topology_set_xml(raw, xml.c_str()) == 0;
  if (!described || hwloc_topology_load(raw) != 0) hardware.reset();
  return hardware;
}

// The number of CPUs in the smallest part of the machine that holds the NIC and one of `cpus`. A part no
// larger than `cpus` is as near as can be, so that a process which spans two packages is near the NICs of
// both.
int distance(hwloc_topology_t hardware, const Nic& nic, const std::vector<int>& cpus) {
  hwloc_obj_t part = hwloc_get_next_osdev(hardware, nullptr);
  while (part != nullptr && (part->name == nullptr || nic.name != part->name)) part = part->next_cousin;
  for (; part != nullptr; part = part->parent) {
    const auto inside = [&](int cpu) { return hwloc_bitmap_isset(part->cpuset, cpu) != 0; };
    if (part->cpuset == nullptr || std::ranges::none_of(cpus, inside)) continue;
    return std::max(hwloc_bitmap_weight(part->cpuset), static_cast<int>(cpus.size()));
  }
  return kUnknown;
}

#endif

}  // namespace

std::vector<int> nearest_nics(const std::vector<Nic>& nics, [[maybe_unused]] const std::vector<int>& cpus,
                              [[maybe_unused]] const std::string& xml) {
  std::vector<int> distances(nics.size(), kUnknown);
#ifdef MIXCCL_HAVE_HWLOC
  if (!xml.empty() || can_matter(nics, cpus)) {
    if (const Hardware hardware = load_hardware(xml)) {
      for (std::size_t i = 0; i < nics.size(); ++i) distances[i] = distance(hardware.get(), nics[i], cpus);
    }
  }
#endif
  std::vector<int> nearest;
  for (int i = 0; i < std::ssize(nics); ++i) {
    if (distances[i] == kUnknown || distances[i] == std::ranges::min(distances)) nearest.push_back(i);
  }
  return nearest;
}

}  // namespace mixccl
