#include "cli/build_torch.h"

#include <unistd.h>

#include "base/error.h"
#include "cli/processes.h"

namespace mixccl::cli {

int build_torch_command(const std::vector<std::string>& arguments) {
  std::vector<std::string> command{"python3", "-m", "mixccl", "build-torch"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  execvp(command[0].c_str(), c_strings(command).data());
  fail_errno("cannot run python3");
}

}  // namespace mixccl::cli
