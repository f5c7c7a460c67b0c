#include "order.h"

#include "operation.h"

namespace mixccl::pytorch {
namespace {

std::atomic<Order::Mark> calls_outside_callbacks{0};
thread_local const Order::Mark* running_future = nullptr;

}  // namespace

Order::Mark Order::now() { return calls_outside_callbacks; }

Order::InCallbacks::InCallbacks(Mark mark) : mark_(mark), outer_(std::exchange(running_future, &mark_)) {}

Order::InCallbacks::~InCallbacks() { running_future = outer_; }

void Order::note_call() {
  if (running_future == nullptr) latest_ = ++calls_outside_callbacks;
}

bool Order::was_overtaken() const { return running_future != nullptr && latest_ > *running_future; }

void Order::defer(const std::shared_ptr<Operation>& operation) {
  const std::lock_guard lock(mutex_);
  deferred_.push_back(operation);
  any_deferred_ = true;
}

void Order::deliver_ended() {
  if (!any_deferred_) return;
  for (;;) {
    std::shared_ptr<Operation> oldest;  // Outlives the locks: dropping tensors may need the GIL.
    {
      const std::lock_guard lock(mutex_);
      while (!deferred_.empty() && !(oldest = deferred_.front().lock())) deferred_.pop_front();
      any_deferred_ = oldest != nullptr;
    }
    if (!oldest || !oldest->deliver_if_ended()) return;
    const std::lock_guard lock(mutex_);
    if (!deferred_.empty() && !deferred_.front().owner_before(oldest) &&
        !oldest.owner_before(deferred_.front())) {
      deferred_.pop_front();
    }
  }
}

}  // namespace mixccl::pytorch
