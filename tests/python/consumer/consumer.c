/* A program outside the project: it sums rank + 1 over all ranks. */
#include <mixccl/mixccl.h>
#include <stdio.h>

int main(void) {
  mixccl_comm_t comm = NULL;
  int value = 0;
  mixccl_result_t result = mixccl_comm_init_env(&comm, NULL);
  if (result == MIXCCL_SUCCESS) result = mixccl_comm_rank(comm, &value);
  value += 1;
  if (result == MIXCCL_SUCCESS)
    result = mixccl_all_reduce(&value, &value, 1, MIXCCL_INT32, MIXCCL_SUM, comm, NULL);
  if (result == MIXCCL_SUCCESS) result = mixccl_comm_destroy(comm);
  if (result != MIXCCL_SUCCESS) {
    fprintf(stderr, "%s\n", mixccl_last_error());
    return 1;
  }
  printf("sum %d\n", value);
  return 0;
}
