// The command line of `mixccl`. CLI11 is slow to compile, so it appears only here: a subcommand is a struct
// of options and a function, in files of its own.
#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <memory>

#include "base/error.h"
#include "cli/build_torch.h"
#include "cli/path.h"
#include "cli/run.h"

namespace mixccl::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

// What to do once the command line has been read. It returns the exit status.
using Action = std::function<int()>;

Action declare_run(CLI::App& command) {
  const auto options = std::make_shared<RunOptions>();
  command.add_option("-n,--ranks", options->ranks, "Number of ranks")
      ->required()
      ->check(CLI::Range(1, kMostLocalRanks));
  command.add_option("PROGRAM", options->command, "The program and its arguments")->required();
  command.positionals_at_end();
  return [options] { return run_command(*options); };
}

Action declare_path(CLI::App& command) {
  const auto options = std::make_shared<PathOptions>();
  command.add_option("PART", options->part, "include, lib or cmake")->required();
  return [options] { return path_command(*options); };
}

Action declare_build_torch(CLI::App& command) {
  command.set_help_flag();
  command.prefix_command();
  return [&command] { return build_torch_command(command.remaining()); };
}

struct Subcommand {
  const char* name;
  const char* summary;
  Action (*declare)(CLI::App& command);
};

constexpr Subcommand kSubcommands[] = {
    {"run", "Start a program as the ranks of one host", declare_run},
    {"path", "Print the folder of the headers, the library or the CMake package", declare_path},
    {"build-torch", "Compile the PyTorch backend for the installed torch", declare_build_torch},
};

int dispatch(int argc, char** argv) {
  CLI::App app("Collective communication for training on mixed clusters.", "mixccl");
  app.set_version_flag("--version", fmt::format("mixccl {}.{}.{}", MIXCCL_VERSION_MAJOR, MIXCCL_VERSION_MINOR,
                                                MIXCCL_VERSION_PATCH));
  app.require_subcommand(0, 1);
  std::map<const CLI::App*, Action> actions;
  for (const Subcommand& subcommand : kSubcommands) {
    CLI::App* command = app.add_subcommand(subcommand.name, subcommand.summary);
    actions[command] = subcommand.declare(*command);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadUsage;
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace
}  // namespace mixccl::cli

int main(int argc, char** argv) {
  try {
    return mixccl::cli::dispatch(argc, argv);
  } catch (...) {
    const mixccl::Status status = mixccl::current_exception_status();
    std::fprintf(stderr, "mixccl: %s\n", status.message.c_str());
    return status.code == MIXCCL_INVALID_ARGUMENT ? mixccl::cli::kBadUsage : mixccl::cli::kFailed;
  }
}
