// Runs the ranks of a start-up as threads.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"
#include "group/meet/meeting.h"

namespace mixccl::meet {

inline constexpr Milliseconds kPlenty{60'000};
inline constexpr Milliseconds kSoon{1000};

struct Outcome {
  Status status;
  JobKey key;
  std::vector<std::string> cards;
};

inline void PrintTo(const Outcome& outcome, std::ostream* out) {
  *out << "result " << outcome.status.code << ": " << outcome.status.message;
}

MATCHER_P2(Failed, code, text, "") {
  return arg.status.code == code && arg.status.message.find(text) != std::string::npos;
}

inline std::string card_of(int rank, std::string_view tag) {
  return fmt::format("{} of rank {}", tag, rank) + std::string("\0\xff", 2);
}

inline Outcome attempt(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (...) {
    return {.status = current_exception_status()};
  }
}

using Arrival = std::function<std::unique_ptr<Meeting>(const Patience&)>;

inline Outcome start_up(const Arrival& arrive, std::string_view tag = "card",
                        const Patience& patience = Patience(kPlenty)) {
  Outcome outcome;
  outcome.status = attempt([&] {
                     const std::unique_ptr<Meeting> meeting = arrive(patience);
                     outcome.key = meeting->key();
                     outcome.cards = meeting->exchange(card_of(meeting->rank(), tag));
                   }).status;
  return outcome;
}

inline std::vector<Outcome> in_parallel(int count, const std::function<Outcome(int)>& body) {
  std::vector<Outcome> outcomes(count);
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back([&, i] { outcomes[i] = body(i); });
  for (std::thread& thread : threads) thread.join();
  return outcomes;
}

inline void expect_met(const std::vector<Outcome>& outcomes, std::string_view tag = "card") {
  std::vector<std::string> cards;
  cards.reserve(outcomes.size());
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) cards.push_back(card_of(rank, tag));
  for (const Outcome& outcome : outcomes) {
    ASSERT_TRUE(outcome.status.ok()) << outcome.status.message;
    EXPECT_EQ(outcome.cards, cards);
    EXPECT_TRUE(outcome.key == outcomes.front().key);
  }
}

// Waits for something that another thread does soon.
inline bool eventually(const std::function<bool()>& condition) {
  const Clock::time_point end = Clock::now() + kPlenty;
  while (!condition()) {
    if (Clock::now() > end) return false;
    std::this_thread::sleep_for(Milliseconds(1));
  }
  return true;
}

}  // namespace mixccl::meet
