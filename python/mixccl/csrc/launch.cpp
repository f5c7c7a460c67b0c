#include "launch.h"

namespace mixccl::pytorch {

Launch::Launch(Backend& backend, c10d::OpType type, bool asynchronous, std::chrono::milliseconds timeout)
    : backend_(backend),
      comm_(backend.communicator_.lease()),
      coalescing_(backend.coalescing_thread_.load() == std::this_thread::get_id()),
      collective_(!c10d::isP2POp(type)) {
  // Ranks make different numbers of sends and receives, and the sequence number is for comparing ranks.
  const std::uint64_t sequence = collective_ ? ++backend.collectives_ : backend.collectives_.load();
  if (collective_) backend.order_->note_call();
  if (coalescing_) {
    work_ = backend.coalesced_;
  } else if (asynchronous) {
    if (!collective_ && type != c10d::OpType::SEND) {
      // A receive may stand for a whole job, so its time counts only while someone waits for it.
      timeout_ms_ = -1;
      timeout = backend.timeout_;
    }
    work_ = c10::make_intrusive<Work>(backend.order_, backend.getRank(), type, sequence, timeout);
  } else if (timeout > kNoTimeout) {
    timeout_ms_ = timeout.count();
  }
}

Backend::WorkPtr Launch::finish(at::TensorList results) {
  if (collective_ && backend_.order_->was_overtaken()) {
    mixccl_comm_abort(comm_.get());
    C10_THROW_ERROR(
        DistBackendError,
        "mixccl: a future's callback made a collective call after the program had made another on the "
        "same group, so the ranks may have made the two in different orders. Wait for the future before "
        "the next call, or give the callbacks a group of their own. For a DDP hook such as PowerSGD's, "
        "wait for the future inside the hook, or use one bucket.");
  }
  if (!work_) return nullptr;
  Operation& operation = work_->operation();
  operation.add_results(results);
  if (coalescing_) return nullptr;
  if (collective_ && operation.has_delivery()) backend_.order_->defer(operation.shared_from_this());
  return std::move(work_);
}

}  // namespace mixccl::pytorch
