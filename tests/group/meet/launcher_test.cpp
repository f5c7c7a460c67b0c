#include <unistd.h>

#include <map>

#include "group/meet/ranks.h"
#include "group/meet/seat.h"
#include "group/meet/store_server.h"
#include "group/meet/venue.h"

namespace mixccl::meet {
namespace {

using testing::Each;
using Variables = std::map<std::string, std::string>;

Environment environment(const Variables& variables) {
  return [variables](const char* name) { return variables.contains(name) ? variables.at(name) : ""; };
}

Variables operator+(Variables base, Variables more) {
  more.merge(base);
  return more;
}

Launch launch_of(const Variables& variables) { return read_launch(environment(variables)); }

Variables torchrun(int rank, int size, int port = 29500) {
  return {{"RANK", std::to_string(rank)},
          {"WORLD_SIZE", std::to_string(size)},
          {"MASTER_ADDR", "127.0.0.1"},
          {"MASTER_PORT", std::to_string(port)}};
}

Variables open_mpi(int rank, int size, const std::string& job = "job") {
  return {{"OMPI_COMM_WORLD_RANK", std::to_string(rank)},
          {"OMPI_COMM_WORLD_SIZE", std::to_string(size)},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", std::to_string(size)},
          {"PMIX_NAMESPACE", fmt::format("{}-{}", job, getpid())}};
}

Variables srun(int rank, int size) {
  return {{"SLURM_PROCID", std::to_string(rank)},
          {"SLURM_NTASKS", "99"},
          {"SLURM_STEP_NUM_TASKS", std::to_string(size)},
          {"SLURM_JOB_ID", "4711"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_JOB_NODELIST", "gpu[01-20]"},
          {"SLURM_STEP_NODELIST", "gpu[08-11,15]"}};
}

TEST(Launchers, TheInnermostOneCounts) {
  Variables all = srun(1, 2) + Variables{{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}};
  EXPECT_EQ(launch_of(all).launcher, "srun");
  all = all + Variables{{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}, {"MPI_LOCALNRANKS", "3"}};
  EXPECT_EQ(launch_of(all).rank, 2);
  all = all + open_mpi(3, 4);
  EXPECT_EQ(launch_of(all).rank, 3);
  all = all + torchrun(4, 5);
  EXPECT_EQ(launch_of(all).rank, 4);
  EXPECT_EQ(launch_of(all + Variables{{"MIXCCL_RANK", "5"}, {"MIXCCL_WORLD_SIZE", "6"}}).size, 6);
}

TEST(Launchers, ABatchScriptOrTheShellOfSallocIsNoRank) {
  EXPECT_TRUE(is_launched(environment(srun(0, 2) + Variables{{"ENVIRONMENT", "BATCH"}})));
  EXPECT_FALSE(
      is_launched(environment({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "2"}, {"ENVIRONMENT", "BATCH"}})));
  EXPECT_FALSE(is_launched(environment(srun(0, 2) + Variables{{"SLURM_STEP_ID", "4294967290"}})));
}

TEST(Launchers, SlurmStepsMeetOnTheirFirstHostAtTheirOwnPorts) {
  const Launch launch = launch_of(srun(3, 4));
  EXPECT_EQ(launch.size, 4);
  EXPECT_EQ(launch.host, "gpu08");
  const auto ports = [](const Variables& variables) {
    return choose_venue(launch_of(variables), {}).where.ports;
  };
  EXPECT_EQ(ports(srun(0, 4)), ports(srun(3, 4)));
  EXPECT_NE(ports(srun(0, 4)), ports(srun(0, 4) + Variables{{"SLURM_STEP_ID", "1"}}));
  EXPECT_NE(ports(srun(0, 4)), ports(srun(0, 4) + Variables{{"SLURM_JOB_ID", "4712"}}));
}

TEST(Launchers, NodeListsGiveTheirFirstHost) {
  const Variables cases{{"one", "one"},
                        {"a,b[1-2]", "a"},
                        {"n[007,9-12],m", "n007"},
                        {"rack[2-3]-gpu[01-16].cluster", "rack2-gpu01.cluster"}};
  for (const auto& [nodes, first] : cases) EXPECT_EQ(first_host(nodes, "LIST"), first);
  for (const char* nodes : {"", ",a", "a[", "a[1", "a[]", "a[x]", "a]"}) {
    EXPECT_THAT(attempt([&] { first_host(nodes, "LIST"); }), Failed(MIXCCL_INVALID_ARGUMENT, "LIST is"))
        << nodes;
  }
}

TEST(Launchers, PortsAvoidTorchsAndStayInTheRange) {
  for (const int master : {1024, 29500, 65391, 65392, 65535}) {
    for (const int port : choose_venue(launch_of(torchrun(0, 2, master)), {}).where.ports) {
      EXPECT_THAT(std::abs(port - master), testing::AllOf(testing::Gt(100), testing::Lt(200)));
    }
  }
  EXPECT_THAT(choose_venue(launch_of(torchrun(0, 2)), {.ports = {5000, 5002}}).where.ports,
              testing::ElementsAre(5002, 5001, 5000));
}

TEST(Launchers, BadVariablesAreNamed) {
  const auto refused = [](const Variables& variables, const std::string& store, const char* text) {
    EXPECT_THAT(attempt([&] { choose_venue(launch_of(variables), {.store = store}); }),
                Failed(MIXCCL_INVALID_ARGUMENT, text));
  };
  refused({}, "", "no launcher");
  refused({{"RANK", "0"}}, "", "WORLD_SIZE is not");
  refused(torchrun(2, 2), "", "RANK");
  refused(torchrun(0, 2) + Variables{{"MASTER_PORT", "http"}}, "", "MASTER_PORT");
  refused(open_mpi(0, 4) + Variables{{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}, "", "MIXCCL_STORE=HOST:PORT");
  for (const char* store : {"host", ":80", "host:", "host:0", "host:65536", "fd00::1", "[]:80"}) {
    refused(torchrun(0, 2), store, "MIXCCL_STORE");
  }
}

Outcome launched(const Variables& variables, const Settings& settings = {}, std::string_view tag = "card",
                 const Patience& patience = Patience(kPlenty)) {
  const auto arrive = [&](const Patience& p) { return meet_launched(launch_of(variables), settings, p); };
  return start_up(arrive, tag, patience);
}

// Neighbouring ports that are free, and that the kernel gives to nobody by chance.
PortRange free_ports(int count) {
  for (int first = 10000 + getpid() % 900 * 10;; first += count) {
    const auto taken = [&](std::uint16_t port) {
      return !attempt([&] { listen_tcp({port, port}); }).status.ok();
    };
    int free = 0;
    while (free < count && !taken(first + free)) ++free;
    if (free == count)
      return {static_cast<std::uint16_t>(first), static_cast<std::uint16_t>(first + count - 1)};
  }
}

TEST(Venues, TwoJobsMeetAgainAndAgainWithoutMixing) {
  constexpr int kRanks = 3;
  constexpr int kStarts = 10;
  const Settings shared_ports{.ports = free_ports(2)};
  for (const bool over_tcp : {true, false}) {
    std::vector<std::vector<Outcome>> by_start(2 * kStarts, std::vector<Outcome>(kRanks));
    in_parallel(2 * kRanks, [&](int i) {
      const int job = i % 2;
      const int rank = i / 2;
      const Variables variables =
          over_tcp ? torchrun(rank, kRanks, 29500 + job) : open_mpi(rank, kRanks, std::to_string(job));
      for (int start = job; start < 2 * kStarts; start += 2) {
        by_start[start][rank] = launched(variables, shared_ports, std::to_string(start));
      }
      return Outcome{};
    });
    for (int start = 0; start < 2 * kStarts; ++start) expect_met(by_start[start], std::to_string(start));
  }
}

TEST(Venues, APortHeldByASilentProgramIsPassedOver) {
  const Settings settings{.ports = free_ports(2)};
  const Fd squatter = listen_tcp({settings.ports.last, settings.ports.last});
  expect_met(in_parallel(3, [&](int rank) { return launched(torchrun(rank, 3), settings); }));
  const Fd second = listen_tcp(settings.ports);
  EXPECT_THAT(launched(torchrun(0, 3), settings), Failed(MIXCCL_SYSTEM_ERROR, "cannot start rank 0's store"));
}

TEST(Venues, TheHostsOwnNameNeedNotResolve) {
  std::array<char, 256> name{};
  ASSERT_EQ(gethostname(name.data(), name.size() - 1), 0);
  const Launch launch = launch_of(srun(1, 2) + Variables{{"SLURM_STEP_NODELIST", name.data()}});
  EXPECT_EQ(choose_venue(launch, {}).where.addresses.at(0).ip(), "127.0.0.1");
}

TEST(Venues, AHostNameIsLookedUp) {
  const JobKey key = JobKey::random();
  const StoreServer server(key, {});
  EXPECT_TRUE(
      dial_store({.host = "localhost", .ports = {server.port()}}, {key}, Absence::final, Patience(kPlenty)));
}

TEST(Venues, ANamedStoreIsServedByWhoeverIsThereOrElseByRankZero) {
  const std::uint16_t port = free_ports(1).first;
  const Settings settings{.job_key = "ours", .store = fmt::format("127.0.0.1:{}", port)};
  const auto job = [&](int size) {
    expect_met(in_parallel(size, [&](int rank) { return launched(torchrun(rank, size), settings); }));
  };
  job(3);
  job(2);
  const StoreServer server(JobKey::from_text("ours"), {}, port);
  job(64);
  job(2);
}

TEST(Venues, TheSearchGoesOnWhileASlowStoreHoldsTheCall) {
  const Credentials credentials{JobKey::random()};
  const PortRange port = free_ports(1);
  const auto search = [&] {
    dial_store({.addresses = {loopback(port.first)}}, credentials, Absence::temporary, Patience(kPlenty),
               Milliseconds(100));
  };
  EXPECT_THAT(attempt(search), Failed(MIXCCL_PEER_LOST, "refused"));

  Fd listener = listen_tcp(port);
  std::optional<ServiceThread> service;
  const std::jthread late([&] {
    std::this_thread::sleep_for(Milliseconds(500));
    service.emplace(std::move(listener), credentials, Lifetime::lasting);
  });
  EXPECT_THAT(attempt(search), Failed(MIXCCL_SUCCESS, ""));
}

TEST(Venues, AnotherJobKeyIsNamedAtOnce) {
  std::atomic<bool> refused = false;
  const auto outcomes = in_parallel(2, [&](int rank) {
    Outcome outcome = launched(open_mpi(rank, 2), {.job_key = std::to_string(rank)}, "card",
                               Patience(kPlenty, [&] { return refused.load(); }));
    refused = true;
    return outcome;
  });
  EXPECT_THAT(outcomes[1], Failed(MIXCCL_MISMATCH, "MIXCCL_JOB_KEY"));
  EXPECT_EQ(outcomes[0].status.code, MIXCCL_INTERRUPTED);
}

TEST(Venues, TwoRankZerosFindEachOther) {
  EXPECT_THAT(in_parallel(2, [](int) { return launched(open_mpi(0, 2)); }),
              Each(Failed(MIXCCL_MISMATCH, "two processes claim rank 0")));
}

TEST(Venues, TheWaitForRankZeroTimesOutAndCanBeInterrupted) {
  EXPECT_THAT(launched(open_mpi(1, 2), {}, "card", Patience(Milliseconds(50))),
              Failed(MIXCCL_TIMEOUT, "waiting for rank 0"));
  EXPECT_THAT(launched(open_mpi(1, 2), {}, "card", Patience(kPlenty, [] { return true; })),
              Failed(MIXCCL_INTERRUPTED, "rank 0"));
}

TEST(Venues, RankZeroStaysToSayWhoIsMissing) {
  const auto outcomes = in_parallel(2, [](int rank) {
    return launched(open_mpi(rank, 3), {}, "card", Patience(rank == 0 ? kSoon : kPlenty));
  });
  EXPECT_THAT(outcomes, Each(Failed(MIXCCL_TIMEOUT, "waiting for rank 2")));
}

}  // namespace
}  // namespace mixccl::meet
