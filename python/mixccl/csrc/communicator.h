#pragma once

#include <mixccl/mixccl.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace mixccl::pytorch {

// Owns a mixccl communicator. Any thread may use or close it, also while others are in calls.
class Communicator {
 public:
  // Keeps the handle valid for the length of a call. The last one to go destroys a closed communicator.
  using Lease = std::shared_ptr<mixccl_comm>;

  // Collective: waits for all ranks to arrive in `store`.
  Communicator(c10d::Store& store, int rank, int size, std::string name, std::chrono::milliseconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Throws once the communicator is closed, and in the child of a fork.
  Lease lease() const;

  // Lets this rank's pending collectives and sends finish first.
  void close();
  // Fails them instead.
  void abort();

  static void close_all();

 private:
  Lease take();

  const std::string name_;
  const unsigned generation_;
  mutable std::mutex mutex_;
  Lease handle_;
};

}  // namespace mixccl::pytorch
