#include <future>
#include <numeric>

#include "api/job.h"

namespace mixccl::testing {
namespace {

using namespace std::chrono_literals;

std::vector<int> counting(std::size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

using Messages = OnEveryWiring;
INSTANTIATE_ON_EVERY_WIRING(Messages);

TEST_P(Messages, OneTagKeepsItsOrderAcrossSizes) {
  Job(2, GetParam()).each([](const Comm& comm, int rank) {
    int first = 0;
    for (const std::size_t count : {0, 1, 300'000, 5, 60'000, 0, 1'000'000, 19}) {
      const std::vector<int> expected = counting(count, ++first);
      std::vector<int> got(count);
      rank == 0 ? comm.send(expected.data(), count, 1) : comm.recv(got.data(), count, 0);
      EXPECT_TRUE(rank == 0 || got == expected) << count;
    }
  });
}

TEST_P(Messages, AnUnmatchedSendBlocksNothingElse) {
  const std::vector<int> large = counting(2'000'000, 0);
  Job(2, GetParam()).each([&](const Comm& comm, int rank) {
    int small = 0;
    if (rank == 0) {
      const Pending first = start([&] { comm.send(large.data(), large.size(), 1, 1); });
      comm.send(&large[5], 1, 1, 2);
      comm.barrier();
      first.wait();
    } else {
      comm.recv(&small, 1, 0, 2);
      comm.barrier();
      std::vector<int> got(large.size());
      comm.recv(got.data(), got.size(), 0, 1);
      EXPECT_EQ(small, 5);
      EXPECT_TRUE(got == large);
    }
  });
}

TEST_P(Messages, MoreSmallSendsThanTheAllowanceHoldsAllArrive) {
  const std::vector<int> values = counting(4000, 0);
  Job(2, GetParam()).each([&](const Comm& comm, int rank) {
    if (rank == 0) {
      const Pending sends = start([&] {
        for (const int& value : values) comm.send(&value, 1, 1);
      });
      comm.barrier();
      return sends.wait();
    }
    comm.barrier();
    std::vector<int> got(values.size());
    for (int& value : got) comm.recv(&value, 1, 0);
    EXPECT_TRUE(got == values);
  });
}

TEST_P(Messages, AGroupExchangesWithEveryRankAndItself) {
  constexpr std::size_t kCount = 100'000;
  Job(3, GetParam()).each([&](const Comm& comm, int rank) {
    const std::vector<int> mine = counting(kCount, rank * static_cast<int>(kCount));
    std::vector<int> all(3 * kCount);
    check(mixccl_group_start());
    for (int peer = 0; peer < 3; ++peer) {
      check(mixccl_group_start());
      comm.send(mine.data(), kCount, peer);
      check(mixccl_group_end(nullptr));
      comm.recv(&all[peer * kCount], kCount, peer);
    }
    check(mixccl_group_end(nullptr));
    EXPECT_TRUE(all == counting(3 * kCount, 0));
  });
}

TEST_P(Messages, AReceiveFromAnySourceNamesItsSenderAndMayBeLarger) {
  Job(4, GetParam()).each([](const Comm& comm, int rank) {
    if (rank != 0) return comm.send(&rank, 1, 0, -9);
    int sum = 0;
    for (int message = 0; message < 3; ++message) {
      int source = -1;
      std::array<int, 2> got{-1, -1};
      mixccl_options_t options = MIXCCL_OPTIONS_INIT;
      options.source = &source;
      check(mixccl_recv(got.data(), 2, MIXCCL_INT32, MIXCCL_ANY_SOURCE, -9, comm.get(), &options));
      EXPECT_THAT(got, ::testing::ElementsAre(source, -1));
      sum += source;
    }
    EXPECT_EQ(sum, 6);
  });
}

TEST_P(Messages, AMessageOutlivesItsSendersCommunicator) {
  Job job(2, GetParam());
  const int value = 42;
  job[0].send(&value, 1, 1);
  job[0] = Comm();
  int got = 0;
  job[1].recv(&got, 1, 0);
  EXPECT_EQ(got, 42);
  EXPECT_THAT(mixccl_recv(&got, 1, MIXCCL_INT32, 0, 0, job[1].get(), nullptr),
              FailsWith(MIXCCL_PEER_LOST, "rank 0"));
}

using Requests = OnEveryWiring;
INSTANTIATE_ON_EVERY_WIRING(Requests);

TEST_P(Requests, FinishWithoutAnyoneWaitingAndMayCallTheLibraryBack) {
  struct State {
    mixccl_comm_t comm;
    std::vector<int> values;
    std::promise<mixccl_result_t> result;
  };
  Job(2, GetParam()).each([](const Comm& comm, int) {
    State state{comm.get(), std::vector(1'000'000, 1)};
    mixccl_request_t request = nullptr;
    mixccl_options_t options = MIXCCL_OPTIONS_INIT;
    options.request = &request;
    check(mixccl_all_reduce(state.values.data(), state.values.data(), state.values.size(), MIXCCL_INT32,
                            MIXCCL_SUM, comm.get(), &options));
    const auto again = [](void* context, mixccl_result_t result, const char*) {
      State& mine = *static_cast<State*>(context);
      if (result == MIXCCL_SUCCESS) result = mixccl_comm_error(mine.comm);
      std::exchange(mine.result, {}).set_value(result);
    };
    std::future<mixccl_result_t> result = state.result.get_future();
    check(mixccl_request_notify(request, again, &state));
    check(mixccl_request_free(request));
    EXPECT_EQ(result.get(), MIXCCL_SUCCESS);
    EXPECT_TRUE(all_equal(state.values, 2));
  });
}

TEST_P(Requests, ACallbacksCallsDoNotJoinTheGroupThatItsThreadIsIn) {
  Job(2, GetParam()).each([](const Comm& comm, int rank) {
    mixccl_request_t request = nullptr;
    mixccl_options_t options = MIXCCL_OPTIONS_INIT;
    options.request = &request;
    check(mixccl_barrier(comm.get(), &options));
    const Pending barrier(request);
    barrier.wait();
    if (rank == 1) std::this_thread::sleep_for(20ms);
    const auto sum = [](void* context, mixccl_result_t, const char*) {
      int value = 1;
      mixccl_all_reduce(&value, &value, 1, MIXCCL_INT32, MIXCCL_SUM, static_cast<mixccl_comm_t>(context),
                        nullptr);
      EXPECT_EQ(value, 2);
    };
    start([&] { check(mixccl_request_notify(request, sum, comm.get())); }).wait();
  });
}

TEST_P(Requests, AWaitWithALimitLeavesTheCallRunning) {
  Job job(2, GetParam());
  const Pending first = start([&] { job[0].barrier(); });
  EXPECT_FALSE(first.wait_for(0ms));
  EXPECT_FALSE(first.wait_for(20ms));
  job[1].barrier();
  EXPECT_TRUE(first.wait_for(60s));
}

TEST_P(Requests, OneThreadDrivesAllRanksThroughAGroup) {
  Job job(4, GetParam());
  std::vector<int> values{1, 2, 3, 4};
  start([&] {
    for (int rank = 0; rank < 4; ++rank) job[rank].all_reduce(&values[rank], &values[rank], 1);
  }).wait();
  EXPECT_TRUE(all_equal(values, 10));
}

TEST_P(Requests, ThreadsUseDifferentCommunicatorsOfOneRankAtOnce) {
  Job(2, GetParam()).each([](const Comm& world, int) {
    const std::array<Comm, 3> comms{world.split(0), world.split(0), world.split(0)};
    on_threads(3, [&](int thread) {
      for (int call = 0; call < 50; ++call) {
        std::vector<int> values(call * 1000 + 1, thread + call);
        comms[thread].all_reduce(values.data(), values.data(), values.size());
        ASSERT_TRUE(all_equal(values, 2 * (thread + call)));
      }
    });
  });
}

TEST_P(Requests, DestroyingFinishesPendingCollectivesAndCancelsReceives) {
  Job(2, GetParam()).each([](Comm& comm, int rank) {
    std::vector<int> values(500'000, 1);
    int never = 0;
    const Pending sum = start([&] { comm.all_reduce(values.data(), values.data(), values.size()); });
    const Pending receive = start([&] { comm.recv(&never, 1, rank); });
    comm = Comm();
    sum.wait();
    EXPECT_TRUE(all_equal(values, 2));
    EXPECT_THROW(receive.wait(), Exception);
  });
}

TEST_P(Requests, ASplitOrdersByKeyAndOutlivesItsParent) {
  Job(5, GetParam()).each([](Comm& world, int rank) {
    const Comm part = world.split(rank == 4 ? MIXCCL_NO_COLOR : rank % 2, -rank);
    world = Comm();
    ASSERT_EQ(static_cast<bool>(part), rank != 4);
    if (!part) return;
    std::array<int, 2> members{};
    part.all_gather(&rank, members.data(), 1);
    EXPECT_THAT(members, ::testing::ElementsAre(rank % 2 + 2, rank % 2));
  });
}

}  // namespace
}  // namespace mixccl::testing
