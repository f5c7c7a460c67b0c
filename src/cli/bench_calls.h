// The calls that `mixccl bench` measures: how each lays out its buffers, and what it must deliver.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace mixccl::cli {

struct Seat {
  int rank = 0;
  int ranks = 1;
  int root = 0;
};

// A run of elements from one rank's input, or from the reduction of all (Values::kReduced).
struct Piece {
  int source = 0;
  std::size_t first = 0;
  std::size_t count = 0;
};

// One rank's side of one call, in elements.
struct Shape {
  std::size_t total = 0;            // the size that is reported: the larger buffer
  std::size_t count = 0;            // the call's argument; the mean of `counts` for an uneven call
  std::vector<std::size_t> counts;  // by rank
  std::size_t input_count = 0;
  std::vector<Piece> output;
  // Where each starts when both share one buffer.
  std::size_t input_in_place = 0;
  std::size_t output_in_place = 0;
};

struct Arguments {
  const void* input;
  void* output;
  const Shape& shape;
  DType type;
  Op op;
  Seat seat;
  mixccl_comm_t comm;
  const mixccl_options_t* options;
};

struct BenchCall {
  enum Trait : unsigned { reduces = 1, rooted = 2, never_in_place = 4, no_data = 8 };

  std::string_view name;
  unsigned traits;
  // Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
  double (*bus_factor)(double ranks);
  Shape (*shape)(std::size_t most_elements, const Seat& seat);
  mixccl_result_t (*make)(const Arguments& arguments);

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

std::span<const BenchCall> bench_calls();
// Also takes nccl-tests' spellings, such as alltoall and all_reduce_perf.
const BenchCall& find_bench_call(std::string_view name);

}  // namespace mixccl::cli
