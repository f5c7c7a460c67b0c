#include "cli/bench.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/text.h"
#include "cli/bench_calls.h"
#include "cli/bench_output.h"
#include "cli/bench_values.h"
#include "cli/run.h"
#include "group/meet/meeting.h"

namespace mixccl::cli {
namespace {

using Comm = std::unique_ptr<mixccl_comm, decltype(&mixccl_comm_destroy)>;
using Buffer = std::unique_ptr<void, void (*)(void*)>;

struct Kind {
  DType type;
  std::optional<Op> op;
};

void check(mixccl_result_t result) {
  if (result != MIXCCL_SUCCESS) throw Error(result, mixccl_last_error());
}

std::vector<std::size_t> chosen_sizes(const BenchOptions& options) {
  constexpr std::size_t kMostSizes = 1 << 20;
  std::size_t least = options.min_bytes.empty() ? 8 : parse_bytes(options.min_bytes, "-b");
  std::size_t most = options.max_bytes.empty() ? 32 << 20 : parse_bytes(options.max_bytes, "-e");
  if (options.min_bytes.empty()) least = std::min(least, most);
  if (options.max_bytes.empty()) most = std::max(least, most);
  if (least > most)
    fail(MIXCCL_INVALID_ARGUMENT, "-b {} is more than -e {}", options.min_bytes, options.max_bytes);
  const std::size_t step = parse_bytes(options.step_bytes, "-i");
  if (options.step_factor == 1 && (step == 0 || (most - least) / step > kMostSizes)) {
    fail(MIXCCL_INVALID_ARGUMENT, "-i {} is too small a step from {} to {}", options.step_bytes,
         format_bytes(least), format_bytes(most));
  }
  std::vector<std::size_t> sizes;
  for (__uint128_t size = least; size <= most;) {
    sizes.push_back(static_cast<std::size_t>(size));
    size = options.step_factor == 1 ? size + step : std::max<__uint128_t>(1, size * options.step_factor);
  }
  return sizes;
}

// "all" leaves out the pairs that have no meaning.
std::vector<Kind> chosen_kinds(const BenchOptions& options, const BenchCall& call) {
  const bool all_types = lower(options.type) == "all";
  const bool all_ops = lower(options.op) == "all";
  const DType one_type = all_types ? MIXCCL_FLOAT32 : parse_dtype(options.type);
  const Op one_op = all_ops ? MIXCCL_SUM : parse_op(options.op);
  if (call.has(BenchCall::no_data)) return {{one_type}};
  std::vector<Kind> kinds;
  for (const DTypeInfo& type : kDTypes) {
    if (!all_types && type.type != one_type) continue;
    if (!call.has(BenchCall::reduces)) kinds.push_back({type.type});
    for (const OpInfo& op : kOps) {
      if (call.has(BenchCall::reduces) && (all_ops || op.op == one_op) && supports(type.type, op.op)) {
        kinds.push_back({type.type, op.op});
      }
    }
  }
  if (kinds.empty())
    fail(MIXCCL_INVALID_ARGUMENT, "-o {} is not defined for -d {}", options.op, options.type);
  return kinds;
}

void check_root(int root, int ranks) {
  if (root >= ranks) fail(MIXCCL_INVALID_ARGUMENT, "-r is {}, but the ranks are 0 to {}", root, ranks - 1);
}

Comm join_job() {
  mixccl_config_t config = MIXCCL_CONFIG_INIT;
  config.name = "bench";
  mixccl_comm_t comm = nullptr;
  check(mixccl_comm_init_env(&comm, &config));
  return {comm, mixccl_comm_destroy};
}

Buffer allocate(std::size_t bytes, bool mem_alloc) {
  bytes = std::max<std::size_t>(bytes, 1);
  void* memory = nullptr;
  if (mem_alloc) {
    check(mixccl_mem_alloc(&memory, bytes));
    return {memory, [](void* owned) { mixccl_mem_free(owned); }};
  }
  memory = std::malloc(bytes);
  if (memory == nullptr) fail(MIXCCL_SYSTEM_ERROR, "cannot allocate a buffer of {}", format_bytes(bytes));
  return {memory, std::free};
}

// One rank's part in all measurements.
class Bench {
 public:
  Bench(const BenchOptions& options, const BenchCall& call, std::size_t most_bytes)
      : options_(options),
        call_(call),
        input_(allocate(most_bytes, options.mem_alloc)),
        output_(allocate(most_bytes, options.mem_alloc)),
        comm_(join_job()) {
    seat_.root = options.root;
    check(mixccl_comm_rank(comm_.get(), &seat_.rank));
    check(mixccl_comm_size(comm_.get(), &seat_.ranks));
    check_root(seat_.root, seat_.ranks);
  }

  const Seat& seat() const { return seat_; }

  BenchRow measure(const Kind& kind, std::size_t bytes) {
    const DTypeInfo& type = info(kind.type);
    const Shape shape = call_.shape(bytes / type.size, seat_);
    BenchRow row{.bytes = shape.total * type.size,
                 .count = shape.count,
                 .type = call_.has(BenchCall::no_data) ? "none" : type.name,
                 .op = kind.op ? info(*kind.op).name : "none",
                 .root = call_.has(BenchCall::rooted) ? seat_.root : -1};
    row.out_of_place = measure(kind, shape, false);
    if (!call_.has(BenchCall::never_in_place)) row.in_place = measure(kind, shape, true);
    return row;
  }

 private:
  Measurement measure(const Kind& kind, const Shape& shape, bool in_place) {
    const std::size_t size = info(kind.type).size;
    auto* input = static_cast<std::byte*>(input_.get());
    auto* output = static_cast<std::byte*>(output_.get());
    std::memset(output, 0xa5, shape.total * size);
    if (in_place) {
      input = output + shape.input_in_place * size;
      output += shape.output_in_place * size;
    }
    // A new seed each time, so that nothing left over from an earlier call can pass.
    const Values values(kind.type, kind.op, seat_.ranks, ++seed_);
    values.write(seat_.rank, 0, shape.input_count, input);

    mixccl_options_t call_options = MIXCCL_OPTIONS_INIT;
    call_options.factor = Values::factor(seat_.rank);
    const Arguments arguments{input,
                              output,
                              shape,
                              kind.type,
                              kind.op.value_or(MIXCCL_SUM),
                              seat_,
                              comm_.get(),
                              kind.op == MIXCCL_PREMUL_SUM ? &call_options : nullptr};
    const auto count_wrong = [&] {
      std::uint64_t wrong = 0;
      const std::byte* at = output;
      for (const Piece& piece : shape.output) {
        wrong += values.count_wrong(piece.source, piece.first, piece.count, at);
        at += piece.count * size;
      }
      return wrong;
    };

    check(call_.make(arguments));
    std::uint64_t wrong = count_wrong();
    const double microseconds = time_calls(arguments);
    // In place, each call starts from the result of the one before.
    if (!in_place) wrong = std::max(wrong, count_wrong());
    return combine_ranks({microseconds, wrong});
  }

  double time_calls(const Arguments& arguments) const {
    for (int i = 0; i < options_.warmups; ++i) check(call_.make(arguments));
    check(mixccl_barrier(comm_.get(), nullptr));
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < options_.iterations; ++i) check(call_.make(arguments));
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    // A rank that went on to check its output would take a core from one that is still being timed.
    check(mixccl_barrier(comm_.get(), nullptr));
    return elapsed.count() / options_.iterations;
  }

  // Gathered rather than reduced, so that a faulty reduction cannot hide its own errors.
  Measurement combine_ranks(const Measurement& own) const {
    std::vector<Measurement> all(seat_.ranks);
    check(mixccl_all_gather(&own, all.data(), sizeof own, MIXCCL_UINT8, comm_.get(), nullptr));
    Measurement combined;
    for (const Measurement& one : all) {
      combined.microseconds = std::max(combined.microseconds, one.microseconds);
      combined.wrong += one.wrong;
    }
    combined.wrong = std::max(combined.wrong, own.wrong);
    return combined;
  }

  const BenchOptions& options_;
  const BenchCall& call_;
  Buffer input_;
  Buffer output_;
  Comm comm_;  // destroyed first, since a failed call may still refer to the buffers
  Seat seat_;
  std::uint64_t seed_ = 0;
};

}  // namespace

int bench_command(const BenchOptions& options) {
  const BenchCall& call = find_bench_call(options.call);
  const std::vector<Kind> kinds = chosen_kinds(options, call);
  std::vector<std::size_t> sizes = chosen_sizes(options);
  if (call.has(BenchCall::no_data)) sizes = {0};
  if (options.ranks > 0) {
    check_root(options.root, options.ranks);
    return run_self(options.ranks);
  }
  if (!under_launcher()) {
    fail(MIXCCL_INVALID_ARGUMENT,
         "bench needs --ranks N, or a launcher such as mixccl run, torchrun, mpirun or srun");
  }

  Bench bench(options, call, sizes.back());
  const int ranks = bench.seat().ranks;
  std::optional<BenchOutput> output;
  if (bench.seat().rank == 0) {
    output.emplace(BenchHeading{call.name, ranks, options.warmups, options.iterations, options.mem_alloc,
                                call.bus_factor(ranks)},
                   options.json);
  }
  std::uint64_t wrong = 0;
  for (const Kind& kind : kinds) {
    for (const std::size_t bytes : sizes) {
      const BenchRow row = bench.measure(kind, bytes);
      wrong += row.wrong();
      if (output) output->add(row);
    }
  }
  if (output) output->finish();
  if (output && wrong != 0) fmt::print(stderr, "mixccl: {} gave {} wrong elements\n", call.name, wrong);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace mixccl::cli
