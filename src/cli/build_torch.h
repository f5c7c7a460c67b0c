// `mixccl build-torch`, which the Python package implements.
#pragma once

#include <string>
#include <vector>

namespace mixccl::cli {

// Replaces this process, or throws.
int build_torch_command(const std::vector<std::string>& arguments);

}  // namespace mixccl::cli
