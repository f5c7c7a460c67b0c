#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/dtype.h"
#include "base/fd.h"
#include "base/settings.h"
#include "base/text.h"
#include "support/environment.h"

namespace mixccl::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Tables, AreIndexedByTheirEnumerators) {
  for (const DTypeInfo& type : kDTypes) EXPECT_EQ(info(parse_dtype(type.name)).name, type.name);
  for (const OpInfo& op : kOps) EXPECT_EQ(info(parse_op(op.name)).name, op.name);
  EXPECT_EQ(parse_dtype("Half"), MIXCCL_FLOAT16);
  EXPECT_THAT([] { parse_op("median"); }, ThrowsMessage<Error>(HasSubstr("sum, prod")));
}

TEST(Sizes, AreReadInTheirUsualSpellings) {
  EXPECT_EQ(parse_bytes("8", "-b"), 8);
  EXPECT_EQ(parse_bytes(" 64k ", "-b"), 65536);
  EXPECT_EQ(parse_bytes("1.5 MiB", "-b"), 1572864);
  EXPECT_EQ(parse_bytes("2GB", "-b"), 2147483648);
  for (const char* bad : {"", "K", "-1", "1.5", "1X", "1Kx", "nan", "inf", "99999999T"}) {
    EXPECT_THAT([&] { parse_bytes(bad, "-b"); }, ThrowsMessage<Error>(HasSubstr("-b is"))) << bad;
  }
}

TEST(Settings, ABadValueIsNamed) {
  for (const auto& setting :
       std::vector<std::pair<const char*, const char*>>{{"MIXCCL_TIMEOUT", "0"},
                                                        {"MIXCCL_TIMEOUT", "soon"},
                                                        {"MIXCCL_TIMEOUT", "nan"},
                                                        {"MIXCCL_PORT_RANGE", "9-8"},
                                                        {"MIXCCL_PORT_RANGE", "1-70000"},
                                                        {"MIXCCL_PORT_RANGE", "1-2-3"},
                                                        {"MIXCCL_TRANSPORT", "pigeon"},
                                                        {"MIXCCL_REPRODUCIBLE", "2"},
                                                        {"MIXCCL_LOG", "loud"},
                                                        {"MIXCCL_CHUNK_SIZE", "big"}}) {
    const ScopedVariable variable(setting.first, setting.second);
    EXPECT_THAT(Settings::from_environment, ThrowsMessage<Error>(HasSubstr(setting.first))) << setting.second;
  }
}

TEST(Settings, NcclsInterfacesCountOnlyWhileOursAreUnset) {
  const ScopedVariable theirs("NCCL_SOCKET_IFNAME", "ib");
  const ScopedVariable unset("MIXCCL_SOCKET_IFNAME", "");
  EXPECT_EQ(Settings::from_environment().interfaces, "ib");
  const ScopedVariable ours("MIXCCL_SOCKET_IFNAME", "eth");
  EXPECT_EQ(Settings::from_environment().interfaces, "eth");
}

TEST(Settings, AMisspeltNameGetsOneWarning) {
  const ScopedVariable misspelt("MIXCCL_TIMEOUTS", "5");
  ::testing::internal::CaptureStderr();
  Settings::from_environment();
  Settings::from_environment();
  EXPECT_THAT(split(::testing::internal::GetCapturedStderr(), '\n'),
              ::testing::ElementsAre(HasSubstr("MIXCCL_TIMEOUTS"), ""));
}

TEST(Descriptors, AreNotKeptOpenByTheChildOfAFork) {
  std::array<int, 2> owned{};
  std::array<int, 2> plain{};
  ASSERT_EQ(pipe(owned.data()) + pipe(plain.data()), 0);
  Fd writer(owned[1]);
  char byte = 0;
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(read(plain[0], &byte, 1)));
  writer.reset();
  EXPECT_EQ(read(owned[0], &byte, 1), 0);  // the end of the pipe, while the child lives
  EXPECT_EQ(write(plain[1], &byte, 1), 1);
  waitpid(child, nullptr, 0);
  for (const int fd : {owned[0], plain[0], plain[1]}) close(fd);
}

}  // namespace
}  // namespace mixccl::testing
