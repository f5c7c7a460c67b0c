#pragma once

#include <chrono>
#include <optional>

#include "backend.h"
#include "buffers.h"
#include "interpreter.h"

namespace mixccl::pytorch {

// One c10d call while it makes its calls of the library: blocking ones if it is synchronous, and otherwise
// the parts of a Work. Lives on the caller's stack.
class Launch {
 public:
  // A send or a receive.
  Launch(Backend& backend, c10d::OpType type) : Launch(backend, type, true, c10d::kUnsetTimeout) {}
  // A collective, with any of c10d's option structs.
  template <typename Options>
  Launch(Backend& backend, c10d::OpType type, const Options& options)
      : Launch(backend, type, options.asyncOp, options.timeout) {}
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  // Makes `call(input, output, comm, options)`.
  template <typename Call>
  void run(Buffers buffers, Call call, double factor = 1) {
    mixccl_options_t options = MIXCCL_OPTIONS_INIT;
    options.factor = factor;
    options.timeout_ms = timeout_ms_;
    const auto checked = [&](const Buffers& memory, const mixccl_options_t* final_options) {
      check(call(memory.input(), memory.output(), comm_.get(), final_options));
    };
    if (work_) return work_->operation().start(std::move(buffers), options, checked);
    checked(buffers, &options);
    backend_.order_->deliver_ended();  // Earlier outputs first: they may be the same tensors.
    buffers.deliver();
  }

  // What the c10d call returns. `results` become the value of its future.
  Backend::WorkPtr finish(at::TensorList results);

 private:
  Launch(Backend& backend, c10d::OpType type, bool asynchronous, std::chrono::milliseconds timeout);

  Backend& backend_;
  const Communicator::Lease comm_;
  const bool coalescing_;

  const bool collective_;
  std::int64_t timeout_ms_ = 0;  // as in mixccl_options_t
  c10::intrusive_ptr<Work> work_;
};

}  // namespace mixccl::pytorch
