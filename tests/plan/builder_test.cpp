#include "plan/builder.h"

#include <gmock/gmock.h>

namespace mixccl {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr Slot kInput{Area::input, 0};
constexpr Slot kOutput{Area::output, 0};

Plan exchange_and_sum(bool in_place) {
  Builder builder(1, in_place);
  const Slot theirs = builder.scratch(0);
  builder.send(1, {kInput});
  builder.receive(1, {theirs});
  builder.reduce({{kInput, 1, 0}, {theirs, 1, 1}}, kOutput);
  return std::move(builder).finish();
}

TEST(Builder, MakesAStepWaitOnlyForWhatItReads) {
  const Plan plan = exchange_and_sum(false);
  EXPECT_THAT(plan.steps[1].after, IsEmpty());
  EXPECT_THAT(plan.steps[2].after, ElementsAre(1));
}

TEST(Builder, InPlaceKeepsAnInputUntilItIsSent) {
  EXPECT_THAT(exchange_and_sum(true).steps[2].after, ElementsAre(0, 1));
}

TEST(Builder, CopiesNothingOntoItself) {
  for (const bool in_place : {false, true}) {
    Builder builder(1, in_place);
    builder.copy(kInput, kOutput);
    EXPECT_EQ(std::move(builder).finish().steps.size(), in_place ? 0 : 1);
  }
}

TEST(Builder, CountsOrdinalsForEachPeerAndDirection) {
  Builder builder(1, false);
  builder.send(1, {kInput});
  builder.send(2, {kInput});
  builder.receive(1, {kOutput});
  builder.send(1, {kInput});
  const Plan plan = std::move(builder).finish();
  std::vector<std::uint32_t> ordinals(plan.steps.size());
  std::ranges::transform(plan.steps, ordinals.begin(), &Step::ordinal);
  EXPECT_THAT(ordinals, ElementsAre(0, 0, 0, 1));
}

TEST(Builder, SendsASignalOnceEarlierOnesHaveArrived) {
  Builder builder(0, false);
  builder.send(1, {});
  builder.receive(1, {});
  builder.receive(2, {});
  builder.send(3, {});
  EXPECT_THAT(std::move(builder).finish().steps[3].after, ElementsAre(1, 2));
}

}  // namespace
}  // namespace mixccl
