// Messages on standard error, filtered by MIXCCL_LOG. Any thread.
#pragma once

#include <string_view>

namespace mixccl {

enum class LogLevel { off, warn, info };

void set_log_level(LogLevel level);
void log_info(std::string_view message);
// Prints only the process's first warning on each topic.
void warn_once(std::string_view topic, std::string_view message);

}  // namespace mixccl
