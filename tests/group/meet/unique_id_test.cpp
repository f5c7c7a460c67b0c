#include "group/meet/unique_id.h"

#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "group/meet/ranks.h"

namespace mixccl::meet {
namespace {

using testing::Each;
using testing::ElementsAre;

Outcome join(const mixccl_unique_id_t& id, int rank, int size, const Settings& settings = {}) {
  return start_up([&](const Patience& p) { return meet_by_id(id, rank, size, settings, p); });
}

std::vector<std::string> list(const std::string& folder) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  while (const dirent* entry = readdir(entries.get())) names.push_back(folder + "/" + entry->d_name);
  return names;
}

bool a_store_is_running() {
  return std::ranges::any_of(list("/proc/self/task"), [](const std::string& task) {
    std::string name;
    std::ifstream(task + "/comm") >> name;
    return name == "mixccl-store";
  });
}

// The child's exit status is what `body` returns.
pid_t in_child(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  return child;
}

bool succeeds(pid_t child) {
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

int as_exit_status(const Outcome& outcome, int size) {
  return outcome.status.ok() && outcome.cards.back() == card_of(size - 1, "card") ? 0 : 1;
}

// Tests that fork need a process with no other thread.
class UniqueIds : public testing::Test {
  void TearDown() override {
    EXPECT_TRUE(eventually([] { return !a_store_is_running(); }));
  }
};

TEST_F(UniqueIds, ServeOneStartUpAndThenFreeEverything) {
  const std::size_t descriptors = list("/proc/self/fd").size();
  const mixccl_unique_id_t id = make_unique_id({});
  EXPECT_TRUE(eventually(a_store_is_running));
  const auto outcomes = in_parallel(16, [&](int rank) { return join(id, rank, 16); });
  expect_met(outcomes);
  EXPECT_TRUE(outcomes[0].key == UniqueId::unpack(id).key);
  EXPECT_TRUE(eventually([&] { return list("/proc/self/fd").size() == descriptors; }));
}

TEST_F(UniqueIds, AUsedIdIsRefusedAtOnce) {
  const mixccl_unique_id_t id = make_unique_id({});
  expect_met({join(id, 0, 1)});
  // Holding the port keeps the call below from reaching another program.
  const std::uint16_t port = UniqueId::unpack(id).port;
  const ServiceThread successor(listen_tcp({port, port}), {JobKey::random()}, Lifetime::lasting);
  EXPECT_THAT(join(id, 0, 1), Failed(MIXCCL_PEER_LOST, "an id serves one communicator"));
}

TEST_F(UniqueIds, TheJobKeySettingOverridesTheirKeyAndMustAgree) {
  mixccl_unique_id_t id = make_unique_id({});
  const auto outcomes = in_parallel(2, [&](int rank) { return join(id, rank, 2, {.job_key = "ours"}); });
  expect_met(outcomes);
  EXPECT_TRUE(outcomes[0].key == JobKey::from_text("ours"));

  id = make_unique_id({});
  EXPECT_THAT(in_parallel(2, [&](int rank) { return join(id, rank, 2, {.job_key = std::to_string(rank)}); }),
              Each(Failed(MIXCCL_MISMATCH, "different values of MIXCCL_JOB_KEY")));
}

TEST_F(UniqueIds, ARankClaimedTwiceIsNamedEverywhere) {
  for (const int twice : {0, 1}) {
    const mixccl_unique_id_t id = make_unique_id({});
    EXPECT_THAT(in_parallel(3, [&](int i) { return join(id, i == 2 ? twice : i, 3); }),
                Each(Failed(MIXCCL_MISMATCH, fmt::format("two processes claim rank {}", twice))));
  }
}

TEST_F(UniqueIds, WorkInRanksForkedAfterTheyWereMade) {
  const mixccl_unique_id_t id = make_unique_id({});
  // A thread that is starting may hold a lock of the sanitizers' allocator, which a child would inherit.
  ASSERT_TRUE(eventually(a_store_is_running));
  std::array<int, 2> gate{};
  ASSERT_EQ(pipe(gate.data()), 0);
  std::array<pid_t, 3> children{};
  for (int rank = 0; rank < 3; ++rank) {
    children[rank] = in_child([&] {
      char go = 0;
      return read(gate[0], &go, 1) == 1 ? as_exit_status(join(id, rank, 3), 3) : 1;
    });
  }
  EXPECT_EQ(write(gate[1], "123", 3), 3);
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  for (const int end : gate) close(end);
}

TEST_F(UniqueIds, AMakerThatExitsAtOnceCutsNobodyOff) {
  constexpr int kRanks = 6;
  for (int turn = 0; turn < 2 * kRanks; ++turn) {
    const int maker = turn % kRanks;
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t child = in_child([&] {
      const mixccl_unique_id_t id = make_unique_id({});
      return write(ends[1], &id, sizeof id) > 0 ? as_exit_status(join(id, maker, kRanks), kRanks) : 1;
    });
    mixccl_unique_id_t id;
    ASSERT_EQ(read(ends[0], &id, sizeof id), ssize_t{sizeof id});
    const auto others =
        in_parallel(kRanks - 1, [&](int i) { return join(id, i < maker ? i : i + 1, kRanks); });
    for (const Outcome& outcome : others)
      EXPECT_EQ(as_exit_status(outcome, kRanks), 0) << outcome.status.message;
    EXPECT_TRUE(succeeds(child));
    for (const int end : ends) close(end);
  }
}

TEST_F(UniqueIds, ExitWithAnUnusedOneIsHarmless) {
  EXPECT_TRUE(succeeds(in_child([]() -> int {
    make_unique_id({});
    std::exit(0);
  })));
}

TEST(UniqueIdBytes, AnyChangedByteIsRefused) {
  const mixccl_unique_id_t id = UniqueId{.key = JobKey::random(), .port = 1}.pack();
  for (std::size_t i = 0; i < sizeof id.bytes; ++i) {
    mixccl_unique_id_t damaged = id;
    damaged.bytes[i] ^= 1 << (i % 8);
    EXPECT_THAT(attempt([&] { UniqueId::unpack(damaged); }), Failed(MIXCCL_INVALID_ARGUMENT, "damaged"));
  }
  EXPECT_THAT(join({}, 0, 1), Failed(MIXCCL_INVALID_ARGUMENT, "damaged"));
}

std::vector<std::string> ways(const Machine& maker, const Machine& here) {
  std::vector<std::string> texts;
  for (const Address& address :
       UniqueId::unpack(UniqueId::describe({}, 77, maker).pack()).addresses_from(here)) {
    texts.push_back(address.text());
  }
  return texts;
}

TEST(UniqueIdBytes, TheMakersNetworkUsesLoopbackAndOthersItsAddresses) {
  const Machine maker{
      .network_key = "a",
      .nics = {{"n0", 0, {{"fd00::1"}, {"10.0.0.1"}, {"10.0.0.2"}}}, {"n1", 0, {{"10.1.0.1"}}}}};
  EXPECT_THAT(ways(maker, maker), ElementsAre("127.0.0.1:77"));
  EXPECT_THAT(ways(maker, {.network_key = "b"}),
              ElementsAre("10.0.0.1:77", "10.1.0.1:77", "[fd00::1]:77", "10.0.0.2:77"));
}

TEST(UniqueIdBytes, HoldAsManyAddressesAsFit) {
  Machine maker{.network_key = "a"};
  for (int i = 0; i < 40; ++i) maker.nics.push_back({"n", 0, {{fmt::format("10.{}.0.1", i)}}});
  const auto kept = ways(maker, {.network_key = "b"});
  ASSERT_EQ(kept.size(), 16U);
  EXPECT_EQ(kept.back(), "10.15.0.1:77");
}

}  // namespace
}  // namespace mixccl::meet
