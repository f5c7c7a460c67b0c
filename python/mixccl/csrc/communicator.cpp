#include "communicator.h"

#include <pthread.h>

#include <set>
#include <vector>

#include "interpreter.h"
#include "store.h"

namespace mixccl::pytorch {
namespace {

// The process's communicators, for its exit. Never destroyed, since they may outlive static destructors.
struct Registry {
  static Registry& instance() {
    static Registry* const registry = [] {
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new Registry;
    }();
    return *registry;
  }

  std::mutex mutex;
  std::set<Communicator*> members;
};

}  // namespace

Communicator::Communicator(c10d::Store& store, int rank, int size, std::string name,
                           std::chrono::milliseconds timeout)
    : name_(std::move(name)), generation_(fork_generation()) {
  mixccl_config_t config = MIXCCL_CONFIG_INIT;
  config.name = name_.c_str();
  config.timeout_ms = timeout.count();
  config.interrupted = poll_interruption;

  StoreAdapter adapter(store);
  const mixccl_store_t callbacks = adapter.callbacks();
  mixccl_comm_t comm = nullptr;
  const mixccl_result_t result = mixccl_comm_init_store(&comm, size, &callbacks, rank, &config);
  if (result != MIXCCL_SUCCESS) adapter.throw_if_failed();
  check(result);
  handle_ = Lease(comm, [generation = generation_](mixccl_comm_t handle) {
    if (generation == fork_generation()) mixccl_comm_destroy(handle);
  });

  const std::lock_guard lock(Registry::instance().mutex);
  Registry::instance().members.insert(this);
}

Communicator::~Communicator() {
  const std::lock_guard lock(Registry::instance().mutex);
  Registry::instance().members.erase(this);
}

Communicator::Lease Communicator::lease() const {
  TORCH_CHECK_WITH(DistBackendError, generation_ == fork_generation(), "mixccl: the group \"", name_,
                   "\" belongs to the process that this one was forked from");
  const std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, handle_, "mixccl: the group \"", name_, "\" was destroyed or aborted");
  return handle_;
}

Communicator::Lease Communicator::take() {
  if (generation_ != fork_generation()) return nullptr;  // The mutex may be held by a thread of the parent.
  const std::lock_guard lock(mutex_);
  return std::move(handle_);
}

void Communicator::close() {
  take().reset();
  throw_if_interrupted();
}

void Communicator::abort() {
  if (const Lease handle = take()) mixccl_comm_abort(handle.get());
}

void Communicator::close_all() {
  std::vector<Lease> handles;  // Destroyed after the lock is released, since that waits for peers.
  const std::lock_guard lock(Registry::instance().mutex);
  for (Communicator* member : Registry::instance().members) handles.push_back(member->take());
}

}  // namespace mixccl::pytorch
