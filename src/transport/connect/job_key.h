#pragma once

#include <array>
#include <string_view>

namespace mixccl {

// The secret that the ranks of a job prove to each other.
struct JobKey {
  std::array<unsigned char, 32> bytes{};

  static JobKey random();
  // The key that a text stands for, such as the value of MIXCCL_JOB_KEY.
  static JobKey from_text(std::string_view text);

  bool operator==(const JobKey&) const = default;
};

}  // namespace mixccl
