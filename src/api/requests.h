// Whether a call blocks, joins the thread's group, or hands back a request.
#pragma once

#include <memory>

#include "api/boundary.h"

namespace mixccl {

bool in_group();
// Gives a started call to the caller's request, or else to the thread's group.
void hand_out(Communicator& communicator, std::shared_ptr<Request> request, const mixccl_options_t& options);

// `describe` fills in the request, or throws if an argument is bad.
template <class AnyRequest, class Describe>
mixccl_result_t make_call(const char* function, mixccl_comm_t comm, const mixccl_options_t* given,
                          Describe describe) {
  return guarded(function, [&] {
    const mixccl_options_t options = read_options(given);
    if (options.request != nullptr) *options.request = nullptr;
    Communicator& communicator = communicator_of(comm);
    const Milliseconds timeout = read_limit(options.timeout_ms, "options.timeout_ms");
    if (options.request == nullptr && !in_group()) {
      AnyRequest request;
      request.timeout = timeout;
      describe(request, communicator, options);
      communicator.run(request);
    } else {
      const auto request = std::make_shared<AnyRequest>();
      request->timeout = timeout;
      describe(*request, communicator, options);
      communicator.start(request);
      hand_out(communicator, request, options);
    }
  });
}

}  // namespace mixccl
