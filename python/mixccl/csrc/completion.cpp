#include "completion.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "interpreter.h"

namespace mixccl::pytorch {
namespace {

thread_local int current_lane = -1;

class Completions {
 public:
  // Never destroyed: its threads outlive static destructors, and a forked child must leave the parent's
  // alone.
  static Completions& instance() {
    static std::atomic<Completions*> shared{nullptr};
    Completions* current = shared;
    if (current != nullptr && current->generation_ == fork_generation()) return *current;
    auto fresh = std::make_unique<Completions>();
    return shared.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
  }

  void post(int lane, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    lanes_[lane].tasks.push_back(std::move(task));
    if (!stopped_) call_thread();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    drained_.wait(lock, [&] { return stopped_ || lanes_.empty(); });
    stopped_ = true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kOvertakeAfter{500};

  struct Lane {
    std::deque<std::function<void()>> tasks;
    int running = 0;
    Clock::time_point latest_start;
  };

  // Makes sure that some thread which runs no task looks at the lanes.
  void call_thread() {
    if (idle_ > 0) return posted_.notify_one();
    std::thread([this] { serve(); }).detach();
    ++idle_;
  }

  void serve() {
    pthread_setname_np(pthread_self(), "mixccl-futures");
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // They are meant to wake the program's own threads.

    const auto waiting = [](const auto& entry) { return !entry.second.tasks.empty(); };
    const auto ready = [&](const auto& entry) {
      const Lane& lane = entry.second;
      return waiting(entry) && (lane.running == 0 || Clock::now() - lane.latest_start >= kOvertakeAfter);
    };
    std::unique_lock lock(mutex_);
    while (!stopped_) {
      if (const auto lane = std::ranges::find_if(lanes_, ready); lane != lanes_.end()) {
        auto task = std::move(lane->second.tasks.front());
        lane->second.tasks.pop_front();
        --idle_;
        if (std::ranges::any_of(lanes_, waiting)) call_thread();
        run(lane->first, lane->second, std::move(task), lock);
        ++idle_;
      } else if (std::ranges::any_of(lanes_, waiting)) {
        posted_.wait_for(lock, kOvertakeAfter / 4);
      } else {
        posted_.wait(lock);
      }
    }
  }

  void run(int number, Lane& lane, std::function<void()>&& task, std::unique_lock<std::mutex>& lock) {
    current_lane = number;
    ++lane.running;
    lane.latest_start = Clock::now();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    if (--lane.running == 0 && lane.tasks.empty()) lanes_.erase(number);
    if (lanes_.empty()) drained_.notify_all();
  }

  const unsigned generation_ = fork_generation();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable drained_;
  std::map<int, Lane> lanes_;  // only those with tasks, waiting or running
  int idle_ = 0;
  bool stopped_ = false;
};

}  // namespace

int next_lane() { return current_lane + 1; }

bool on_completion_thread() { return current_lane >= 0; }

void post(int lane, std::function<void()> task) { Completions::instance().post(lane, std::move(task)); }

void stop_completions() { Completions::instance().stop(); }

}  // namespace mixccl::pytorch
