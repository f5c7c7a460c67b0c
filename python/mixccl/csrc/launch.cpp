#include "launch.h"

namespace mixccl::pytorch {

Launch::Launch(Backend& backend, c10d::OpType type, bool asynchronous, std::chrono::milliseconds timeout)
    : backend_(backend),
      comm_(backend.communicator_.lease()),
      coalescing_(backend.coalescing_thread_.load() == std::this_thread::get_id()),
      has_own_timeout_(timeout.count() > 0) {
  // Ranks make different numbers of sends and receives, and the sequence number is for comparing ranks.
  const std::uint64_t sequence = c10d::isP2POp(type) ? backend.collectives_.load() : ++backend.collectives_;
  if (coalescing_) {
    work_ = backend.coalesced_;
  } else if (asynchronous) {
    work_ = c10::make_intrusive<Work>(backend.getRank(), type, sequence);
  }
  // A call keeps the timeout that its communicator had when it was made.
  if (has_own_timeout_) check(mixccl_comm_set_timeout(comm_.get(), timeout.count()));
}

Launch::~Launch() {
  if (has_own_timeout_) mixccl_comm_set_timeout(comm_.get(), backend_.timeout_.load().count());
}

Backend::WorkPtr Launch::finish(at::TensorList results) {
  if (work_) work_->operation().add_results(results);
  return coalescing_ ? nullptr : std::move(work_);
}

}  // namespace mixccl::pytorch
