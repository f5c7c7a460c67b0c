#include "base/log.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <functional>

#include "base/thread.h"

namespace mixccl {
namespace {

std::atomic<LogLevel> level_in_force{LogLevel::warn};

void print(std::string_view kind, std::string_view message) {
  const std::string line = fmt::format("mixccl[{}] {}: {}\n", getpid(), kind, message);
  // One write keeps the lines of several ranks whole. A closed stderr must not raise SIGPIPE.
  const SignalsBlocked blocked;
  if (write(STDERR_FILENO, line.data(), line.size()) < 0 && errno == EPIPE) blocked.discard(SIGPIPE);
}

// Lock-free, so that it also works in the child of a fork and while the process exits.
bool is_new(std::string_view topic) {
  static std::array<std::atomic<std::size_t>, 256> seen;
  const std::size_t mark = std::hash<std::string_view>()(topic) | 1U;
  for (auto& slot : seen) {
    std::size_t found = 0;
    if (slot.compare_exchange_strong(found, mark)) return true;
    if (found == mark) return false;
  }
  return false;
}

}  // namespace

void set_log_level(LogLevel level) { level_in_force = level; }

void log_info(std::string_view message) {
  if (level_in_force >= LogLevel::info) print("info", message);
}

void warn_once(std::string_view topic, std::string_view message) {
  if (level_in_force >= LogLevel::warn && is_new(topic)) print("warning", message);
}

}  // namespace mixccl
