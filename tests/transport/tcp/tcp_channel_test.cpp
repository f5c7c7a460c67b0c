#include "transport/tcp/tcp_channel.h"

#include <fcntl.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "transport/conformance.h"
#include "transport/tcp/frame.h"
#include "transport/tcp/loopback.h"

namespace mixccl::test {
namespace {

using tcp::Frame;
using testing::HasSubstr;

class Tcp : public TwoEnds {
 protected:
  Tcp() {
    a.channel = make_tcp_channel(a.poller, a);
    b.channel = make_tcp_channel(b.poller, b);
  }

  static void add(End& end, Fd socket) {
    static_cast<TcpChannel&>(*end.channel).add_link(std::move(socket), "near", "far");
  }

  // Joins the two ends, and returns a second descriptor of a's socket, to cut the link with.
  Fd join() {
    auto [near, far] = loopback_pair();
    Fd handle(fcntl(near.get(), F_DUPFD_CLOEXEC, 0));
    add(a, std::move(near));
    add(b, std::move(far));
    settle();
    return handle;
  }

  // Gives b a link whose other end the test writes to.
  Fd raw_link() {
    auto [near, far] = loopback_pair();
    add(b, std::move(far));
    return std::move(near);
  }

  void write(const Fd& socket, Bytes bytes) {
    EXPECT_TRUE(run_until([&] {
      const ssize_t count = ::send(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      bytes = bytes.subspan(std::max<ssize_t>(count, 0));
      return bytes.empty();
    }));
    settle();
  }
  void write(const Fd& socket, const Frame& frame) { write(socket, std::as_bytes(std::span(&frame, 1))); }

  static Frame whole(std::uint64_t number, std::uint32_t size) {
    return {.size = size, .number = number, .total = size, .header = header_for(number)};
  }
};

TEST_F(Tcp, LargeFragmentsAreReadIntoTheirPlace) {
  join();
  const Buffer bytes = pattern(4 << 20, 1);
  b.lands_for = &owner;
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  EXPECT_EQ(b.landed, bytes.size());
}

TEST_F(Tcp, SmallMessagesInTurnCostOneFrameEach) {
  join();
  const Buffer bytes = pattern(8, 1);
  const std::uint64_t before = a.channel->links()[0].bytes_sent;
  for (std::uint64_t id = 0; id < 200; ++id) {
    a.send(id, bytes, &owner);
    b.send(id, bytes, &owner);
    EXPECT_TRUE(a.unfinished.empty());
    ASSERT_TRUE(run_until([&] { return a.has(id) && b.has(id); }));
  }
  EXPECT_EQ(a.channel->links()[0].bytes_sent - before, 200 * (sizeof(Frame) + 8));
}

TEST_F(Tcp, ALoneLoopbackLinkNeedsNoAcknowledgement) {
  join();
  const Buffer bytes = pattern(20000, 1);
  a.send(1, bytes, &owner);
  EXPECT_TRUE(a.unfinished.empty());
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  EXPECT_EQ(b.messages[1].bytes, bytes);
}

TEST_F(Tcp, ALargeMessageThatMayHaveToBeResentIsSentOnlyOnceThePeerHasIt) {
  join();
  join();
  const Buffer bytes = pattern(20000, 1);
  a.send(1, bytes, &owner);
  for (int i = 0; i < 10; ++i) a.step();
  EXPECT_EQ(a.unfinished.size(), 1U);
  EXPECT_TRUE(run_until([&] { return a.unfinished.empty(); }));
}

TEST_F(Tcp, ControlMessagesOvertakeDataAndDataKeepsItsOrder) {
  join();
  const Buffer bytes = pattern(24 << 20, 1);
  a.send(1, bytes, &owner);
  a.send(2, Bytes(bytes).first(8), &owner);
  a.send(3, Bytes(), nullptr);
  ASSERT_TRUE(run_until([&] { return b.completed.size() == 3; }));
  EXPECT_THAT(b.completed, testing::ElementsAre(3, 1, 2));
}

TEST_F(Tcp, AnOversizedMessageWithNoOwnerIsCutUp) {
  join();
  a.send(1, pattern(2500000, 1), nullptr);
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  EXPECT_TRUE(b.messages[1].bytes == pattern(2500000, 1));
}

TEST_F(Tcp, OneMessageUsesEveryLink) {
  for (int i = 0; i < 4; ++i) join();
  const Buffer bytes = pattern(1 << 20, 1);
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  for (const LinkReport& link : a.channel->links()) EXPECT_GE(link.bytes_sent, 64U << 10);
}

TEST_F(Tcp, ALinkIsNotUsedBeforeThePeerHasIt) {
  join();
  auto [near, far] = loopback_pair();
  add(a, std::move(near));
  const Buffer bytes = pattern(4 << 20, 1);
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(1) && a.unfinished.empty(); }));

  add(b, std::move(far));
  settle();
  a.send(2, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(2); }));
  EXPECT_GE(a.channel->links()[1].bytes_sent, 64U << 10);
}

TEST_F(Tcp, ALinkAddedInMidMessageLeavesNothingUnacknowledged) {
  join();
  const Buffer bytes = pattern(24 << 20, 1);
  a.send(1, bytes, &owner);
  join();
  EXPECT_TRUE(run_until([&] { return b.has(1) && a.unfinished.empty(); }));
}

TEST_F(Tcp, LinksCutAtRandomMomentsLoseNothing) {
  std::mt19937 random(1);
  const Buffer bytes = pattern(6 << 20, 1);
  b.lands_for = &owner;
  Fd oldest = join();
  for (std::uint64_t id = 0; id < 40; id += 2) {
    Fd newest = join();
    for (End* end : {&a, &b}) {
      end->send(id, Bytes(bytes).first(100), &owner);
      end->send(id + 1, bytes, &owner);
    }
    for (auto steps = random() % 8; steps > 0; --steps) (random() % 2 == 0 ? a : b).step();
    shutdown(std::exchange(oldest, std::move(newest)).get(), SHUT_RDWR);
    ASSERT_TRUE(run_until([&] {
      return a.completed.size() == id + 2 && b.completed.size() == id + 2 && a.channel->flushed() &&
             b.channel->flushed();
    }));
    for (End* end : {&a, &b}) {
      EXPECT_TRUE(std::exchange(end->messages[id + 1].bytes, {}) == bytes);
      EXPECT_TRUE(end->unfinished.empty());
    }
  }
  shutdown(oldest.get(), SHUT_RDWR);
  ASSERT_TRUE(run_until([&] { return !a.close_reason.empty() && !b.close_reason.empty(); }));
  EXPECT_THAT(b.close_reason, HasSubstr("from near to far"));
}

TEST_F(Tcp, HalfAFragmentIsNeverDelivered) {
  Fd link = raw_link();
  write(link, whole(1, 50000));
  write(link, pattern(25000, 1));
  link.reset();
  ASSERT_TRUE(run_until([&] { return !b.close_reason.empty(); }));
  EXPECT_EQ(b.messages[1].arrived, 0U);
}

TEST_F(Tcp, ATwinThatIsHalfWayInStopsWritingOnceTheOtherIsDelivered) {
  const Fd slow = raw_link();
  const Fd fast = raw_link();
  const Buffer bytes = pattern(50000, 1);
  b.lands_for = &owner;
  write(slow, whole(1, 50000));
  write(slow, Bytes(bytes).first(20000));
  write(fast, whole(1, 50000));
  write(fast, bytes);
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  EXPECT_TRUE(b.messages[1].bytes == bytes);

  std::ranges::fill(b.messages[1].bytes, std::byte{0});
  write(slow, Bytes(bytes).subspan(20000));
  write(slow, whole(1, 50000));
  write(slow, bytes);
  write(slow, whole(2, 0));
  ASSERT_TRUE(run_until([&] { return b.has(2); }));
  EXPECT_TRUE(b.messages[1].bytes == Buffer(50000));
}

TEST_F(Tcp, AFragmentWhosePlaceIsForgottenIsDropped) {
  const Fd link = raw_link();
  const Buffer bytes = pattern(50000, 1);
  b.lands_for = &owner;
  write(link, whole(1, 50000));
  ASSERT_TRUE(run_until([&] { return b.messages.contains(1); }));
  b.channel->forget(&owner);
  write(link, bytes);
  write(link, whole(2, 0));
  ASSERT_TRUE(run_until([&] { return b.has(2); }));
  EXPECT_FALSE(b.has(1));
  EXPECT_TRUE(b.messages[1].bytes == Buffer(50000));
}

TEST_F(Tcp, AFrameMayArriveInAnyCuts) {
  const Fd link = raw_link();
  const Frame frame = whole(1, 5);
  const Bytes head = std::as_bytes(std::span(&frame, 1));
  const Buffer bytes = pattern(5, 1);
  for (const Bytes part : {head.first(1), head.subspan(1, 86), head.last(1), Bytes(bytes).first(4)}) {
    write(link, part);
  }
  write(link, Bytes(bytes).last(1));
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  EXPECT_TRUE(b.messages[1].bytes == bytes);
}

struct Junk {
  Frame frame;
  const char* reason;
};
void PrintTo(const Junk& junk, std::ostream* out) { *out << junk.reason; }

class TcpJunk : public Tcp, public testing::WithParamInterface<Junk> {};

TEST_P(TcpJunk, ClosesTheChannelWithAReason) {
  const Fd healthy = raw_link();
  const Fd link = raw_link();
  write(link, GetParam().frame);
  ASSERT_TRUE(run_until([&] { return !b.close_reason.empty(); }));
  EXPECT_THAT(b.close_reason, HasSubstr(GetParam().reason));
  EXPECT_TRUE(b.messages.empty());
}

INSTANTIATE_TEST_SUITE_P(
    Frames, TcpJunk,
    testing::Values(Junk{{.magic = 0x4547}, "starts with 0x4547"}, Junk{{.flags = 6}, "unknown flags"},
                    Junk{{.size = kMaxFragment + 1, .number = 1, .total = 1 << 30}, "too large"},
                    Junk{{.size = 8, .total = 8}, "no number"},
                    Junk{{.size = 8, .number = 1, .total = 7}, "no part of"},
                    Junk{{.size = 8, .number = 1, .total = 16, .offset = ~std::uint64_t{3}}, "no part of"},
                    Junk{{.number = 1, .total = 16}, "no part of"}, Junk{{.received = 1}, "acknowledges 1"}));

}  // namespace
}  // namespace mixccl::test
