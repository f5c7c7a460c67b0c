#include "transport/conformance.h"

#include <algorithm>
#include <random>
#include <thread>

namespace mixccl::test {

void Conformance::SetUp() {
  GetParam().connect(a, b);
  settle();
}

namespace {

// More than a transport or the kernel will buffer.
constexpr std::size_t kHuge = 24 << 20;

void forget(End& end, void* owner) {
  end.channel->forget(owner);
  std::erase_if(end.unfinished, [&](const auto& send) { return send.second == owner; });
}

TEST_P(Conformance, CarriesEverySizeWithAndWithoutALandingPlace) {
  const std::vector<std::size_t> sizes{0,     1,     8,     4095,    8104,          8105,   16384,
                                       16385, 65536, 99991, 1 << 20, (1 << 20) + 1, 5000011};
  std::uint64_t id = 0;
  for (void* lander : {static_cast<void*>(nullptr), static_cast<void*>(&owner)}) {
    b.lands_for = lander;
    for (const std::size_t size : sizes) {
      const Buffer bytes = pattern(size, ++id);
      a.send(id, bytes, &owner);
      ASSERT_TRUE(run_until([&] { return b.has(id) && a.unfinished.empty(); })) << size;
      EXPECT_TRUE(b.messages[id].bytes == bytes) << size;
    }
  }
}

TEST_P(Conformance, JoinsPiecesAndCopiesTheirList) {
  for (const std::size_t piece : {1, 7, 3000}) {
    const Buffer source = pattern(piece * 4000, piece);
    Buffer expected;
    std::vector<Bytes> pieces;
    for (std::size_t at = 0; at < source.size(); at += 2 * piece) {
      pieces.push_back(Bytes(source).subspan(at, at % 5 == 0 ? 0 : piece));
      expected.insert(expected.end(), pieces.back().begin(), pieces.back().end());
    }
    a.send(piece, pieces, &owner);
    std::ranges::fill(pieces, Bytes());
    ASSERT_TRUE(run_until([&] { return b.has(piece) && a.unfinished.empty(); }));
    EXPECT_TRUE(b.messages[piece].bytes == expected) << piece;
  }
}

TEST_P(Conformance, RandomTrafficBothWaysArrivesOnceThoughFreedMemoryIsOverwritten) {
  constexpr std::size_t kMessages = 400;
  std::mt19937 random(1);
  std::vector<Buffer> buffers(kMessages);
  a.lands_for = &owner;
  a.on_sent = b.on_sent = [&](Token token) { std::ranges::fill(buffers[token.detail], std::byte{0}); };
  for (std::size_t id = 0; id < kMessages; ++id) {
    End& from = id % 2 == 0 ? a : b;
    buffers[id] = pattern(random() % (std::size_t{2} << random() % 21), id);
    from.send(id, buffers[id], buffers[id].size() < 200 && random() % 2 == 0 ? nullptr : &owner);
    if (!from.unfinished.contains(id)) std::ranges::fill(buffers[id], std::byte{0});
    if (random() % 4 == 0) (random() % 2 == 0 ? a : b).step();
  }
  ASSERT_TRUE(run_until([&] {
    return a.completed.size() + b.completed.size() == kMessages && a.unfinished.empty() &&
           b.unfinished.empty();
  }));
  for (std::size_t id = 0; id < kMessages; ++id) {
    EXPECT_TRUE((id % 2 == 0 ? b : a).messages[id].bytes == pattern(buffers[id].size(), id)) << id;
  }
}

TEST_P(Conformance, SendingNeverWaitsForAPeerThatDoesNotRead) {
  constexpr std::size_t kMessages = 20000;
  const Buffer bytes = pattern(100, 0);
  for (std::size_t id = 0; id < kMessages; ++id) a.send(id, bytes, id % 2 == 0 ? nullptr : &owner);
  ASSERT_TRUE(run_until([&] { return b.completed.size() == kMessages && a.unfinished.empty(); }));
}

TEST_P(Conformance, AMessageWithNoOwnerIsCopiedWhenItMustWait) {
  const Buffer huge = pattern(kHuge, 1);
  Buffer note = pattern(64, 2);
  a.send(1, huge, &owner);
  a.send(2, note, nullptr);
  std::ranges::fill(note, std::byte{0});
  ASSERT_TRUE(run_until([&] { return b.has(1) && b.has(2); }));
  EXPECT_TRUE(b.messages[2].bytes == pattern(64, 2));
}

TEST_P(Conformance, TheInboxMaySendFromEveryCallback) {
  constexpr std::uint64_t kRounds = 20;
  const Buffer bytes = pattern(300000, 0);
  std::uint64_t next_reply = 1000;
  b.on_landing = b.on_deliver = [&](const Fragment&) { b.send(next_reply++, Bytes(bytes).first(9), &owner); };
  std::uint64_t next = 0;
  a.on_sent = [&](Token) {
    while (next < kRounds && a.unfinished.empty()) a.send(next++, bytes, &owner);
  };
  a.on_sent({});
  ASSERT_TRUE(
      run_until([&] { return b.completed.size() == kRounds && a.completed.size() == next_reply - 1000; }));
  for (const auto& [id, message] : b.messages) EXPECT_TRUE(message.bytes == bytes) << id;
}

TEST_P(Conformance, LentBytesStayUntilTheyAreReleased) {
  const Buffer bytes = pattern(kHuge, 1);
  b.keeps_loans = true;
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] {
    settle();
    std::ranges::reverse(b.loans);
    for (const Fragment& loan : std::exchange(b.loans, {})) {
      EXPECT_TRUE(std::equal(loan.data, loan.data + loan.size, bytes.data() + loan.offset));
      EXPECT_TRUE(b.channel->release(loan.loan));
    }
    return b.has(1) && a.unfinished.empty();
  }));
  EXPECT_TRUE(b.messages[1].bytes == bytes);
}

TEST_P(Conformance, AForgottenSendArrivesUnchangedOrNotAtAll) {
  auto forgotten = std::make_unique<Buffer>(pattern(kHuge, 1));
  const Buffer kept = pattern(200000, 2);
  a.send(1, *forgotten, &owner);
  a.send(2, kept, &other_owner);
  a.send(3, Bytes(*forgotten).first(10), &owner);
  ASSERT_TRUE(run_until([&] { return b.messages[1].arrived > 0; }));
  a.step();
  forget(a, &owner);
  std::ranges::fill(*forgotten, std::byte{0});
  forgotten.reset();

  ASSERT_TRUE(run_until([&] { return b.has(2) && a.unfinished.empty() && a.channel->flushed(); }));
  EXPECT_TRUE(b.messages[2].bytes == kept);
  const Buffer original = pattern(kHuge, 1);
  for (const std::uint64_t id : {1, 3}) {
    for (const auto& [offset, size] : b.messages[id].stretches) {
      EXPECT_TRUE(std::equal(&original[offset], &original[offset] + size, &b.messages[id].bytes[offset]));
    }
  }
}

TEST_P(Conformance, ForgettingInsideAReportSilencesTheRest) {
  const Buffer bytes = pattern(kHuge, 1);
  int reports = 0;
  a.on_sent = [&](Token) {
    ++reports;
    forget(a, &owner);
  };
  a.send(0, bytes, &owner);
  for (std::uint64_t id = 1; id < 10; ++id) a.send(id, Bytes(bytes).first(20000), &owner);
  ASSERT_TRUE(run_until([&] { return reports > 0 && a.channel->flushed(); }));
  settle();
  EXPECT_EQ(reports, 1);
}

TEST_P(Conformance, AForgottenLandingPlaceIsLeftAlone) {
  const Buffer bytes = pattern(kHuge, 1);
  b.lands_for = &owner;
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.messages[1].arrived > 0; }));
  b.channel->forget(&owner);
  b.lands_for = nullptr;
  const Buffer place = std::exchange(b.messages[1].bytes, {});
  const Buffer then(place.begin(), place.end());
  ASSERT_TRUE(run_until([&] { return a.unfinished.empty(); }));
  EXPECT_TRUE(place == then);
}

TEST_P(Conformance, NothingOvertakesWhatIsFlushed) {
  const Buffer bytes = pattern(kHuge, 1);
  EXPECT_TRUE(a.channel->flushed());
  a.send(1, bytes, &owner);
  EXPECT_FALSE(a.channel->flushed());
  a.send(2, Bytes(bytes).first(8), &owner);
  ASSERT_TRUE(run_until([&] { return a.channel->flushed(); }));
  a.send(3, Bytes(), nullptr);
  ASSERT_TRUE(run_until([&] { return b.has(3) && a.channel->flushed(); }));
  EXPECT_EQ(b.completed.size(), 3U);
  EXPECT_EQ(b.completed.back(), 3U);
}

TEST_P(Conformance, WhatCountsAsSentSurvivesTheSender) {
  const Buffer bytes = pattern(3000000, 1);
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return a.unfinished.empty(); }));
  b.send(9, Bytes(bytes).first(8), nullptr);  // left unread
  a.send(2, Bytes(bytes).first(1000), &owner);
  ASSERT_TRUE(a.unfinished.empty());
  a.channel.reset();
  b.send(10, Bytes(bytes).first(8), nullptr);  // a failed write must not hide what has arrived
  b.send(11, Bytes(bytes).first(8), nullptr);

  ASSERT_TRUE(run_until([&] { return !b.close_reason.empty(); }));
  EXPECT_TRUE(b.messages[1].bytes == bytes);
  EXPECT_TRUE(b.messages[2].bytes == pattern(1000, 1));
}

TEST_P(Conformance, SendsToAPeerThatLeftNeverFinishAndRaiseNoSignal) {
  const Buffer bytes = pattern(kHuge, 1);
  b.channel.reset();
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return !a.close_reason.empty(); }));
  a.send(2, Bytes(bytes).first(8), &owner);
  settle();
  EXPECT_EQ(a.unfinished.size(), 2U);
  EXPECT_TRUE(a.channel->flushed());
}

TEST_P(Conformance, ArmedEndsThatSleepAreWoken) {
  constexpr std::uint64_t kRounds = 60;
  const Buffer bytes = pattern(5000000, 1);
  const auto play = [&](End& end, bool serves) {
    const auto sleep_until = [&](const std::function<bool()>& done) {
      while (!done() && !HasFailure()) {
        if (end.channel->poll() || end.poller.dispatch()) continue;
        end.channel->arm(true);
        if (!end.channel->poll() && !done()) {
          const auto start = Clock::now();
          end.poller.wait(std::chrono::seconds(30));
          EXPECT_LT(seconds(Clock::now() - start), 29) << "nothing woke it";
        }
        end.channel->arm(false);
      }
    };
    for (std::uint64_t id = 0; id < kRounds; ++id) {
      if (!serves) sleep_until([&] { return end.has(id); });
      end.send(id, Bytes(bytes).first(id % 10 == 0 ? bytes.size() : id), &owner);
      sleep_until([&] { return end.unfinished.empty() && end.has(id); });
    }
  };
  std::thread other([&] { play(b, false); });
  play(a, true);
  other.join();
  EXPECT_EQ(a.completed.size(), kRounds);
}

TEST_P(Conformance, AnIdleChannelReportsNoMovement) {
  const Buffer bytes = pattern(3000000, 1);
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(1) && a.channel->flushed(); }));
  settle();
  EXPECT_FALSE(a.step());
  EXPECT_FALSE(b.step());
}

TEST_P(Conformance, LinksCountWhatTheyCarried) {
  const Buffer bytes = pattern(3000000, 1);
  a.send(1, bytes, &owner);
  ASSERT_TRUE(run_until([&] { return b.has(1); }));
  double sent = 0;
  double received = 0;
  for (const LinkReport& link : a.channel->links()) sent += static_cast<double>(link.bytes_sent);
  for (const LinkReport& link : b.channel->links()) received += static_cast<double>(link.bytes_received);
  EXPECT_NEAR(sent, 3000000, 30000);
  EXPECT_NEAR(received, 3000000, 30000);
}

}  // namespace
}  // namespace mixccl::test
