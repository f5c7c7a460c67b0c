/* Sums the ranks' numbers. Start it with `mixccl run`, torchrun, mpirun or srun. */
#include <mixccl/mixccl.h>
#include <stdio.h>
#include <stdlib.h>

static void check(mixccl_result_t result) {
  if (result == MIXCCL_SUCCESS) return;
  fprintf(stderr, "%s\n", mixccl_last_error());
  exit(1);
}

int main(void) {
  mixccl_comm_t comm = NULL;
  int rank = 0;
  check(mixccl_comm_init_env(&comm, NULL));
  check(mixccl_comm_rank(comm, &rank));

  float value = (float)rank + 1;
  check(mixccl_all_reduce(&value, &value, 1, MIXCCL_FLOAT32, MIXCCL_SUM, comm, NULL));
  if (rank == 0) printf("sum: %g\n", value);

  check(mixccl_comm_destroy(comm));
  return 0;
}
