#include "transport/shm/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace mixccl {

Fd make_memory_file(std::size_t bytes) {
  Fd file = Fd::checked(memfd_create("mixccl", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail_errno(fmt::format("cannot make {} bytes of shared memory", bytes));
  }
  return file;
}

Mapping::Mapping(const Fd& file, Access access) {
  struct stat status {};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || fstat(file.get(), &status) != 0) fail_errno("cannot inspect shared memory");
  if ((seals & F_SEAL_SHRINK) == 0)
    fail(MIXCCL_SYSTEM_ERROR, "shared memory is not sealed against shrinking");
  const int protection = access == Access::write ? PROT_READ | PROT_WRITE : PROT_READ;
  void* address = mmap(nullptr, status.st_size, protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) fail_errno(fmt::format("cannot map {} bytes of shared memory", status.st_size));
  data_ = static_cast<std::byte*>(address);
  size_ = status.st_size;
  madvise(data_, size_, MADV_HUGEPAGE);  // where the system allows it for shared memory
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace mixccl
