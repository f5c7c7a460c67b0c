/* The timing loop of c_api.py: one source, built for mixccl and, with -DWITH_MPI, for each MPI.
 *
 * usage: c_api_loop CORE,CORE... malloc|mem_alloc OP:BYTES:WARMUPS:ITERATIONS...
 *
 * OP is all_reduce, all_gather, reduce_scatter or memcpy; all are float32 and out of place, and BYTES is the
 * whole vector. Each rank prints "result POINT MICROSECONDS BEFORE AFTER" for each point, and "memory BYTES":
 * how far the library raised its peak resident memory. BEFORE and AFTER are the nanoseconds of a round trip
 * between the first two cores, through the zeroed file PROBE_FILE. A wrong result ends it with status 1.
 */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static _Noreturn void die(const char* what, const char* detail) {
  fprintf(stderr, "c_api_loop: %s: %s\n", what, detail);
  exit(1);
}

static int rank;
static int ranks;

#ifdef WITH_MPI
#include <mpi.h>

/* MPI ends the job itself when a call fails. */
static void start(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}
static void stop(void) { MPI_Finalize(); }
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void all_reduce(const float* input, float* output, size_t count) {
  MPI_Allreduce(input, output, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
static void all_gather(const float* input, float* output, size_t part) {
  MPI_Allgather(input, (int)part, MPI_FLOAT, output, (int)part, MPI_FLOAT, MPI_COMM_WORLD);
}
static void reduce_scatter(const float* input, float* output, size_t part) {
  MPI_Reduce_scatter_block(input, output, (int)part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
static void* mem_alloc(size_t bytes) {
  (void)bytes;
  die("mem_alloc", "only mixccl has it");
}

#else
#include <mixccl/mixccl.h>

static mixccl_comm_t comm;

static void check(mixccl_result_t result) {
  if (result != MIXCCL_SUCCESS) die(mixccl_result_string(result), mixccl_last_error());
}
static void start(void) {
  check(mixccl_comm_init_env(&comm, NULL));
  check(mixccl_comm_size(comm, &ranks));
}
static void stop(void) { check(mixccl_comm_destroy(comm)); }
static void barrier(void) { check(mixccl_barrier(comm, NULL)); }
static void all_reduce(const float* input, float* output, size_t count) {
  check(mixccl_all_reduce(input, output, count, MIXCCL_FLOAT32, MIXCCL_SUM, comm, NULL));
}
static void all_gather(const float* input, float* output, size_t part) {
  check(mixccl_all_gather(input, output, part, MIXCCL_FLOAT32, comm, NULL));
}
static void reduce_scatter(const float* input, float* output, size_t part) {
  check(mixccl_reduce_scatter(input, output, part, MIXCCL_FLOAT32, MIXCCL_SUM, comm, NULL));
}
static void* mem_alloc(size_t bytes) {
  void* memory = NULL;
  check(mixccl_mem_alloc(&memory, bytes));
  return memory;
}
#endif

static void copy(const float* input, float* output, size_t count) {
  memcpy(output, input, count * sizeof(float));
}

/* Whole numbers that float32 adds exactly. The period is prime, so that it matches no chunk size. */
static float input_value(int of_rank, size_t index) {
  return (float)((uint32_t)index % 262139U * (uint32_t)(of_rank + 1) + 1);
}

static float summed_value(size_t index) {
  float sum = 0;
  for (int other = 0; other < ranks; ++other) sum += input_value(other, index);
  return sum;
}

typedef struct {
  char op[32];
  size_t bytes;
  long warmups;
  long iterations;
  double microseconds;
  double round_trips[2];
} Point;

typedef void (*Call)(const float* input, float* output, size_t count);

static Call call_named(const char* op) {
  if (strcmp(op, "all_reduce") == 0) return all_reduce;
  if (strcmp(op, "all_gather") == 0) return all_gather;
  if (strcmp(op, "reduce_scatter") == 0) return reduce_scatter;
  if (strcmp(op, "memcpy") == 0) return copy;
  die("unknown operation", op);
}

static size_t count_wrong(Call call, const float* output, size_t count) {
  size_t wrong = 0;
  if (call == all_gather) {
    for (int from = 0; from < ranks; ++from) {
      for (size_t i = 0; i < count; ++i) wrong += output[from * count + i] != input_value(from, i);
    }
  } else {
    const size_t first = call == reduce_scatter ? rank * count : 0;
    for (size_t i = 0; i < count; ++i) {
      wrong += output[i] != (call == copy ? input_value(rank, i) : summed_value(first + i));
    }
  }
  return wrong;
}

static double now_in_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* Ranks 0 and 1 take turns at one counter, with no library in between. */
static double round_trip_ns(void) {
  enum { kBatches = 10, kTrips = 50 };
  static atomic_long* counter;
  static long turn;
  if (counter == NULL) {
    const char* path = getenv("PROBE_FILE");
    counter =
        mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, open(path ? path : "", O_RDWR), 0);
    if (counter == MAP_FAILED) die("cannot map", "PROBE_FILE");
  }
  double shortest = 1e9;
  for (int batch = 0; rank < 2 && ranks > 1 && batch < kBatches; ++batch) {
    const double began = now_in_microseconds();
    for (int trip = 0; trip < kTrips; ++trip, turn += 2) {
      while (atomic_load(counter) != turn + rank) continue;
      atomic_store(counter, turn + rank + 1);
    }
    const double each = (now_in_microseconds() - began) * 1e3 / kTrips;
    if (each < shortest) shortest = each;
  }
  barrier();
  return shortest;
}

static void measure(Point* point, const float* input, float* output) {
  /* Volatile, or the compiler may merge the repeated copies. */
  const volatile Call call = call_named(point->op);
  const size_t elements = point->bytes / sizeof(float);
  const size_t count = call == all_gather || call == reduce_scatter ? elements / ranks : elements;
  memset(output, 0, point->bytes);

  for (long i = 0; i < point->warmups; ++i) call(input, output, count);
  point->round_trips[0] = round_trip_ns();
  const double began = now_in_microseconds();
  for (long i = 0; i < point->iterations; ++i) call(input, output, count);
  point->microseconds = (now_in_microseconds() - began) / (double)point->iterations;
  barrier();
  point->round_trips[1] = round_trip_ns();
  if (count_wrong(call, output, count) != 0) die("wrong result", point->op);
}

/* Before the library starts, as a launcher would, so that its threads are bound too. */
static void bind_to_core(char* cores) {
  const char* number = getenv("MIXCCL_RANK");
  if (number == NULL) number = getenv("OMPI_COMM_WORLD_RANK");
  if (number == NULL) number = getenv("PMI_RANK");
  if (number == NULL) die("no rank", "start this under a launcher");
  rank = atoi(number);

  const char* core = strtok(cores, ",");
  for (int i = 0; i < rank && core != NULL; ++i) core = strtok(NULL, ",");
  if (core == NULL) die("no core for rank", number);
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(atoi(core), &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) die("cannot bind to core", core);
}

static long peak_resident_bytes(void) {
  FILE* status = fopen("/proc/self/status", "r");
  if (status == NULL) die("cannot read", "/proc/self/status");
  long kibibytes = 0;
  char line[256];
  while (fgets(line, sizeof line, status) != NULL && sscanf(line, "VmHWM: %ld", &kibibytes) != 1) continue;
  fclose(status);
  return kibibytes * 1024;
}

int main(int argc, char** argv) {
  if (argc < 4) die("usage", "CORE,CORE... malloc|mem_alloc OP:BYTES:WARMUPS:ITERATIONS...");
  bind_to_core(argv[1]);
  void* (*allocate)(size_t) = strcmp(argv[2], "mem_alloc") == 0 ? mem_alloc : malloc;

  const int point_count = argc - 3;
  Point points[point_count];
  size_t most_bytes = 0;
  for (int i = 0; i < point_count; ++i) {
    Point* point = &points[i];
    if (sscanf(argv[3 + i], "%31[^:]:%zu:%ld:%ld", point->op, &point->bytes, &point->warmups,
               &point->iterations) != 4) {
      die("not a point", argv[3 + i]);
    }
    if (point->bytes > most_bytes) most_bytes = point->bytes;
  }

  float* input = allocate(most_bytes);
  float* output = allocate(most_bytes);
  if (input == NULL || output == NULL) die("cannot allocate", "the buffers");
  for (size_t i = 0; i < most_bytes / sizeof(float); ++i) output[i] = input[i] = input_value(rank, i);
  const long resident_before = peak_resident_bytes();

  start();
  for (int i = 0; i < point_count; ++i) measure(&points[i], input, output);
  const long extra_bytes = peak_resident_bytes() - resident_before;
  stop();

  /* Only now, since printing wakes the launcher, which shares the cores. */
  for (int i = 0; i < point_count; ++i) {
    printf("result %d %.4f %.1f %.1f\n", i, points[i].microseconds, points[i].round_trips[0],
           points[i].round_trips[1]);
  }
  printf("memory %ld\n", extra_bytes);
  return 0;
}
