#include "transport/connect/handshake.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "transport/connect/acceptor.h"
#include "transport/connect/lines.h"

namespace mixccl {
namespace {

using Failure = Handshake::Failure;
using State = Handshake::State;
using testing::HasSubstr;

const JobKey kKey = JobKey::from_text("ours");
const JobKey kOtherKey = JobKey::from_text("theirs");

struct Line {
  Line() {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data());
    near = Fd(ends[0]);
    far = Fd(ends[1]);
  }
  Fd near;
  Fd far;
};

// The two ends of a handshake, with the test carrying each message from one to the other.
struct Relayed {
  Handshake dialler = Handshake::dialler(kKey);
  Handshake listener = Handshake::listener();
  std::vector<JobKey> keys{kOtherKey, kKey};
  Line dialler_line;
  Line listener_line;

  // Each feeds one end, and returns its answer.
  std::string tell_dialler(const std::string& text) { return tell(dialler, dialler_line, text); }
  std::string tell_listener(const std::string& text) { return tell(listener, listener_line, text); }
  std::string tell(Handshake& end, const Line& line, const std::string& text) const {
    say(line.far, text);
    end.advance(line.near.get(), keys);
    return await(line.far, POLLIN, 0) ? hear(line.far) : "";
  }
  // Returns the four messages. `change` may alter each on its way.
  std::vector<std::string> run(const std::function<void(int, std::string&)>& change = [](int, std::string&) {
  }) {
    std::vector<std::string> messages;
    std::string message = tell_dialler("");
    for (int turn = 0; turn < 4; ++turn) {
      change(turn, message);
      messages.push_back(message);
      message = turn % 2 == 0 ? tell_listener(message) : tell_dialler(message);
    }
    return messages;
  }
};

TEST(JobKey, IsFixedByItsTextOrElseFresh) {
  EXPECT_EQ(JobKey::from_text("ours"), kKey);
  EXPECT_NE(kOtherKey, kKey);
  EXPECT_NE(JobKey::random(), JobKey::random());
}

TEST(Handshake, FindsTheCallersKeyAndLeavesLaterBytesUnread) {
  Relayed pair;
  pair.run([](int turn, std::string& message) { message += turn >= 2 ? "payload" : ""; });
  EXPECT_EQ(pair.dialler.state(), State::done);
  EXPECT_EQ(pair.listener.state(), State::done);
  EXPECT_EQ(pair.listener.key(), kKey);
  EXPECT_EQ(hear(pair.dialler_line.near), "payload");
  EXPECT_EQ(hear(pair.listener_line.near), "payload");
}

TEST(Handshake, TakesMessagesByteByByte) {
  Relayed pair;
  std::string message = pair.tell_dialler("");
  for (int turn = 0; turn < 4; ++turn) {
    EXPECT_NE(pair.dialler.state(), State::done);
    std::string answer;
    for (const char byte : message)
      answer += turn % 2 == 0 ? pair.tell_listener({byte}) : pair.tell_dialler({byte});
    message = answer;
  }
  EXPECT_EQ(pair.dialler.state(), State::done);
}

TEST(Handshake, SaysWhyItWasRefused) {
  Relayed key{.keys = {kOtherKey}};
  key.run();
  EXPECT_EQ(key.dialler.failure(), Failure::other_key);
  EXPECT_EQ(key.listener.failure(), Failure::other_key);

  Relayed listener{.listener = Handshake::listener({7})};
  listener.run();
  EXPECT_EQ(listener.dialler.failure(), Failure::other_listener);

  Relayed version{.dialler = Handshake::dialler(kKey, {}, 41), .listener = Handshake::listener({}, 42)};
  version.run();
  EXPECT_EQ(version.dialler.reason(), "it speaks protocol version 42, and this process version 41");
  EXPECT_EQ(version.listener.reason(), "it speaks protocol version 41, and this process version 42");

  Relayed other;
  other.tell_dialler("SSH-2.0");
  EXPECT_EQ(other.dialler.failure(), Failure::not_mixccl);
}

TEST(Handshake, FailsIfAnyByteIsDamaged) {
  const std::size_t size = Relayed().run().at(0).size();
  ASSERT_GT(size, 64U);
  for (int damaged = 0; damaged < 4; ++damaged) {
    for (std::size_t at = 0; at < size; ++at) {
      Relayed pair;
      pair.run([&](int turn, std::string& message) {
        if (turn == damaged) message.at(at) ^= 1;
      });
      ASSERT_EQ((damaged % 2 == 0 ? pair.listener : pair.dialler).state(), State::failed)
          << damaged << " " << at;
    }
  }
}

TEST(Handshake, AnEarlierOnesMessagesAreWorthless) {
  const std::vector<std::string> earlier = Relayed().run();
  Relayed pair;
  pair.tell_listener(earlier[0]);
  pair.tell_listener(earlier[2]);
  EXPECT_EQ(pair.listener.failure(), Failure::other_key);
  pair.tell_dialler(earlier[1]);
  EXPECT_EQ(pair.dialler.failure(), Failure::other_key);
}

TEST(Handshake, AKeyWithdrawnMidwayIsRefused) {
  Relayed pair;
  pair.run([&](int turn, std::string&) { pair.keys.resize(turn < 2 ? 2 : 1); });
  EXPECT_EQ(pair.dialler.failure(), Failure::other_key);
}

TEST(Handshake, AHangUpIsAFailureAndNoSignal) {
  Line line;
  line.far.reset();
  Handshake dialler = Handshake::dialler(kKey);
  EXPECT_EQ(dialler.advance(line.near.get()), State::failed);
  EXPECT_EQ(dialler.failure(), Failure::closed);
}

TEST(Address, IsNumericOnly) {
  const auto text = [](const char* ip) {
    return Address::numeric(ip, 80).value_or(Address::local("@none")).text();
  };
  EXPECT_EQ(text("10.1.2.3"), "10.1.2.3:80");
  EXPECT_EQ(text("fd00::1"), "[fd00::1]:80");
  EXPECT_EQ(text("::ffff:10.1.2.3"), "10.1.2.3:80");
  EXPECT_EQ(text("fe80::1%lo"), "[fe80::1]:80");
  for (const char* bad : {"localhost", "", "10.1.2", "fe80::1%absent0"}) EXPECT_EQ(text(bad), "@none");
  EXPECT_THROW(Address::local(std::string(200, 'x')), Error);
}

class AcceptorTest : public testing::Test {
 protected:
  void open(Milliseconds stranger_time = kForever / 2) {
    acceptor = std::make_unique<Acceptor>(
        poller, ListenerId{}, [this](Fd, const JobKey&) { ++welcomed; }, stranger_time);
    Fd listener = listen_at(loopback(0));
    port = port_of(listener);
    acceptor->listen(std::move(listener));
    acceptor->admit(kKey);
  }
  void turn() {
    poller.wait(std::min(acceptor->tend(), Milliseconds(1)));
    poller.dispatch();
  }
  State join(Handshake& handshake, const Fd& socket) {
    for (int i = 0; i < 10'000 && handshake.advance(socket.get()) < State::done; ++i) turn();
    return handshake.state();
  }

  Poller poller;
  std::unique_ptr<Acceptor> acceptor;
  std::uint16_t port = 0;
  int welcomed = 0;
};

TEST_F(AcceptorTest, SilentStrangersNeitherPileUpNorPushOutASlowRank) {
  open();
  const Fd slow = call(port);
  Handshake slow_handshake = Handshake::dialler(kKey);
  slow_handshake.advance(slow.get());
  std::vector<Fd> strangers;
  for (std::size_t i = 0; i < 3 * Acceptor::kMaxStrangers; ++i) {
    strangers.push_back(call(port));
    turn();
    ASSERT_LE(acceptor->unproven(), Acceptor::kMaxStrangers + 1);
  }
  EXPECT_EQ(hear(strangers.front()), "");
  Handshake late = Handshake::dialler(kKey);
  EXPECT_EQ(join(late, call(port)), State::done);
  EXPECT_EQ(join(slow_handshake, slow), State::done);
  EXPECT_EQ(welcomed, 2);
}

TEST_F(AcceptorTest, DropsCallersThatResetSendJunkOrHaveAnotherKey) {
  open();
  {
    const Fd resetting = call(port);
    const linger at_once{1, 0};
    setsockopt(resetting.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    turn();
  }
  const Fd junk = call(port);
  say(junk, "GET / HTTP/1.1\r\n");
  Handshake other = Handshake::dialler(kOtherKey);
  EXPECT_EQ(join(other, call(port)), State::failed);
  EXPECT_THAT(other.reason(), HasSubstr("another job's key"));
  EXPECT_EQ(hear(junk), "");
  EXPECT_EQ(acceptor->unproven(), 0U);
  EXPECT_EQ(welcomed, 0);
}

TEST_F(AcceptorTest, HangsUpOnASilentStrangerAndThenSleeps) {
  open(Milliseconds(20));
  const Fd silent = call(port);
  for (int i = 0; i < 10'000 && !await(silent, POLLIN, 0); ++i) turn();
  EXPECT_EQ(hear(silent), "");
  EXPECT_EQ(acceptor->tend(), kForever);
}

TEST_F(AcceptorTest, RestsWhileOutOfDescriptors) {
  open();
  const Fd rank = call(port);
  turn();
  Handshake first = Handshake::dialler(kKey);
  ASSERT_EQ(join(first, rank), State::done);

  const Fd waiting = call(port);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit none{3, limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  poller.wait(Milliseconds(30'000));
  poller.dispatch();
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_FALSE(poller.dispatch()) << "the listener is still watched";

  Handshake second = Handshake::dialler(kKey);
  EXPECT_EQ(join(second, waiting), State::done);
}

}  // namespace
}  // namespace mixccl
