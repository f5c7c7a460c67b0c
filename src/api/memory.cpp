#include "api/boundary.h"
#include "transport/shm/regions.h"

using namespace mixccl;

mixccl_result_t mixccl_mem_alloc(void** pointer, size_t bytes) {
  return guarded(__func__, [&] {
    required(pointer, "pointer") = nullptr;
    *pointer = allocate_region(bytes);
  });
}

mixccl_result_t mixccl_mem_free(void* pointer) {
  return guarded(__func__, [&] {
    if (pointer != nullptr) free_region(pointer);
  });
}
