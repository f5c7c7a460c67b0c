#include "transport/shm/shm_channel.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/conformance.h"
#include "transport/shm/lane.h"
#include "transport/shm/regions.h"
#include "transport/shm/side_socket.h"

namespace mixccl::test {
namespace {

using testing::HasSubstr;

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> sockets{-1, -1};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, sockets.data()), 0);
  return {Fd(sockets[0]), Fd(sockets[1])};
}

class SharedMemory : public TwoEnds {
 protected:
  static constexpr std::size_t kSize = 100'000;

  void SetUp() override {
    auto [near, far] = socket_pair();
    a.channel = make_shm_channel(a.poller, a, std::move(near));
    b.channel = make_shm_channel(b.poller, b, std::move(far));
    settle();
  }
};

TEST_F(SharedMemory, ARegionIsReadInPlaceAndStaysInUseUntilItIsReleased) {
  auto* region = static_cast<std::byte*>(allocate_region(kSize));
  b.keeps_loans = true;
  a.send(1, Bytes(region, kSize), &owner);
  settle();
  ASSERT_EQ(b.loans.size(), 1);
  region[5] = std::byte{9};
  EXPECT_EQ(b.loans[0].data[5], std::byte{9});
  EXPECT_TRUE(a.unfinished.contains(1));
  EXPECT_TRUE(b.channel->release(b.loans[0].loan));
  EXPECT_TRUE(run_until([&] { return a.unfinished.empty(); }));
  free_region(region);
}

TEST_F(SharedMemory, AReaderLearnsThatItsLoanWasTakenBackEvenIfTheRegionIsGone) {
  auto* region = static_cast<std::byte*>(allocate_region(kSize));
  b.keeps_loans = true;
  a.send(1, Bytes(region, kSize / 2), &owner);
  a.send(2, Bytes(region + kSize / 2, kSize / 2), &other_owner);
  settle();
  ASSERT_EQ(b.loans.size(), 2);
  a.channel->forget(&owner);
  EXPECT_TRUE(b.channel->release(b.loans[1].loan));
  free_region(region);
  a.channel->tick();
  settle();
  EXPECT_EQ(b.loans[0].data[0], std::byte{0});
  EXPECT_FALSE(b.channel->release(b.loans[0].loan));
}

TEST_F(SharedMemory, AReferenceThatWasReadCountsAsSentThoughTheReaderEndsWithAnOlderLoan) {
  auto* region = static_cast<std::byte*>(allocate_region(kSize));
  b.keeps_loans = true;
  a.send(1, Bytes(region, 8), &owner);
  a.send(2, Bytes(region, kSize), &owner);
  a.send(3, Bytes(region, kSize), &owner);
  settle();
  ASSERT_EQ(b.loans.size(), 3);
  EXPECT_TRUE(b.channel->release(b.loans[1].loan));
  b.channel.reset();
  while (a.close_reason.empty()) a.step();
  EXPECT_THAT(a.unfinished, testing::ElementsAre(testing::Key(3)));
  free_region(region);
}

TEST_F(SharedMemory, TheHatchShowsOnlyTheExpectedMessageAndLeavesOthersToBeDelivered) {
  Hatch& hatch = *b.channel->hatch();
  for (const std::size_t size : {std::size_t{8}, Hatch::kLargest}) {
    const Buffer bytes = pattern(size, 1);
    EXPECT_FALSE(hatch.has_message());
    ASSERT_TRUE(a.channel->hatch()->put(header_for(1), bytes));
    ASSERT_TRUE(a.channel->hatch()->put(header_for(size), bytes));
    ASSERT_TRUE(hatch.has_message());
    EXPECT_EQ(hatch.peek(header_for(2), size), nullptr);
    EXPECT_EQ(hatch.peek(header_for(1), size - 1), nullptr);
    const std::byte* found = hatch.peek(header_for(1), size);
    ASSERT_NE(found, nullptr);
    EXPECT_EQ(Buffer(found, found + size), bytes);
    hatch.pop();
    EXPECT_TRUE(run_until([&] { return b.has(size); }));
    EXPECT_FALSE(b.has(1));
  }
}

// Why a channel closes when its peer offers this file as its lane.
std::string reason_for(const Fd& file) {
  auto [near, far] = socket_pair();
  End end;
  end.channel = make_shm_channel(end.poller, end, std::move(near));
  const SideSocket peer(std::move(far));
  EXPECT_TRUE(peer.send({SideSocket::Note::Kind::lane}, file));
  while (end.step()) {
  }
  return end.close_reason;
}

TEST(SharedMemoryPeer, ALaneThatIsTooSmallOrCouldShrinkIsRefused) {
  EXPECT_THAT(reason_for(make_memory_file(4096)), HasSubstr("malformed"));
  const Fd unsealed(memfd_create("test", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(unsealed.get(), sizeof(Lane)), 0);
  EXPECT_THAT(reason_for(unsealed), HasSubstr("not sealed"));
}

TEST(SharedMemoryPeer, ACellThatPointsOutsideItsLaneClosesTheChannel) {
  const Fd file = make_memory_file(sizeof(Lane));
  const Mapping memory(file, Mapping::Access::write);
  EXPECT_EQ(reason_for(file), "");
  Cell& cell = reinterpret_cast<Lane*>(memory.data())->cells[0];
  cell.form = Cell::Form::whole;
  cell.elsewhere = {.size = 1000, .position = Lane::kStageBytes - 999};
  cell.stamp = 1;
  EXPECT_THAT(reason_for(file), HasSubstr("malformed"));
}

}  // namespace
}  // namespace mixccl::test
