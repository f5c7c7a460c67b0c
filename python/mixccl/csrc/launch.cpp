#include "launch.h"

namespace mixccl::pytorch {

// The library has one timeout for all calls of a communicator. Shortening it for one call would fail older
// calls that are pending, so a short timeout is kept by waiting on a Work instead.
Launch::Launch(Backend& backend, c10d::OpType type, bool asynchronous, std::chrono::milliseconds timeout)
    : backend_(backend),
      comm_(backend.communicator_.lease()),
      coalescing_(backend.coalescing_thread_.load() == std::this_thread::get_id()),
      asynchronous_(asynchronous) {
  // Ranks make different numbers of sends and receives, and the sequence number is for comparing ranks.
  const std::uint64_t sequence = c10d::isP2POp(type) ? backend.collectives_.load() : ++backend.collectives_;
  if (coalescing_) {
    work_ = backend.coalesced_;
  } else if (!asynchronous && timeout >= backend.timeout_.load()) {
    check(mixccl_comm_set_timeout(comm_.get(), timeout.count()));
    extends_timeout_ = true;
  } else if (asynchronous || timeout > kNoTimeout) {
    work_ = c10::make_intrusive<Work>(backend.getRank(), type, sequence, timeout);
  }
}

Launch::~Launch() {
  if (extends_timeout_) mixccl_comm_set_timeout(comm_.get(), backend_.timeout_.load().count());
}

Backend::WorkPtr Launch::finish(at::TensorList results) {
  if (!work_) return nullptr;
  work_->operation().add_results(results);
  if (coalescing_) return nullptr;
  if (asynchronous_) return std::move(work_);
  try {
    work_->wait(kNoTimeout);
  } catch (const std::exception&) {
    if (!work_->isCompleted()) mixccl_comm_abort(comm_.get());  // A blocking call never outlives its return.
    throw;
  }
  return nullptr;
}

}  // namespace mixccl::pytorch
