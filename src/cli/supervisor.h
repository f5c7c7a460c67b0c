#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace mixccl::cli {

// Owns the processes of one host's ranks, and all that they start. It takes over this process's signals and
// its waiting for children, so there is one at a time, on the main thread.
//
// The ranks stay in the caller's process group, so that the terminal's input and job control reach them.
class Supervisor {
 public:
  Supervisor();
  ~Supervisor();  // ends whatever still runs
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  void start(int rank, const std::vector<std::string>& command, const std::vector<std::string>& environment);

  // Forwards signals until all ranks have exited or one has failed. Returns 0, or the first failure's exit
  // status in the shell's form.
  int wait();

 private:
  using Time = std::chrono::steady_clock::time_point;

  void handle_signal(std::optional<Time> deadline);
  void reap();
  std::vector<pid_t> own_children() const;
  void end_all();

  sigset_t handled_{};
  sigset_t blocked_before_{};
  std::vector<pid_t> inherited_;  // children from before our exec, such as a shell's >(tee log)
  std::map<pid_t, int> ranks_;    // those that run
  int status_ = 0;
  int stop_signal_ = 0;  // the latest that asked the job to stop
  int stop_requests_ = 0;
  bool ending_ = false;
};

}  // namespace mixccl::cli
