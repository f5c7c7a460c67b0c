#include "topology/machine.h"

#include <gmock/gmock.h>
#include <sched.h>

#include <thread>

#include "base/error.h"
#include "topology/interfaces.h"

namespace mixccl {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

Interface up(const std::string& name, const std::string& ip) { return {.nic = {name, 0, {{ip, 24}}}}; }

std::vector<std::string> chosen(const std::string& filter,
                                const std::string& setting = "MIXCCL_SOCKET_IFNAME") {
  const std::vector<Interface> interfaces{{.nic = {"lo", 0, {{"127.0.0.1", 8}}}, .loopback = true},
                                          up("docker0", "172.17.0.1"),
                                          up("eth1", "10.0.1.1"),
                                          up("eth10", "10.0.10.1"),
                                          {.nic = {"eth2", 0, {{"10.0.2.1", 24}}}, .up = false},
                                          {.nic = {"eth3"}},
                                          up("ib0", "fd00::1"),
                                          up("veth1a2b", "fe80::1")};
  std::vector<std::string> names;
  for (const Nic& nic : choose_nics(interfaces, {.interfaces = filter, .interfaces_setting = setting})) {
    names.push_back(nic.name);
  }
  return names;
}

TEST(Interfaces, ByDefaultAllOrdinaryOnesThatAreUp) {
  EXPECT_THAT(chosen(""), ElementsAre("eth1", "eth10", "ib0"));
}

TEST(Interfaces, FollowNcclsSyntax) {
  EXPECT_THAT(chosen("eth1"), ElementsAre("eth1", "eth10"));
  EXPECT_THAT(chosen("=eth1"), ElementsAre("eth1"));
  EXPECT_THAT(chosen("=ib0, eth1"), ElementsAre("eth1", "ib0"));
  EXPECT_THAT(chosen("^eth1"), ElementsAre("ib0"));
  EXPECT_THAT(chosen("^=eth1,absent0"), ElementsAre("eth10", "ib0"));
  EXPECT_THAT(chosen("lo,docker"), ElementsAre("lo", "docker0"));
}

TEST(Interfaces, ContainerBridgesAreALastResort) {
  EXPECT_THAT(chosen("^eth,ib"), ElementsAre("docker0"));
  EXPECT_THAT(chosen("^eth,ib,docker"), ElementsAre("veth1a2b"));
  EXPECT_THAT(chosen("^eth,ib,docker,veth"), IsEmpty());
}

TEST(Interfaces, ANameThatMatchesNothingListsTheRealOnes) {
  for (const char* filter : {"enp9", "eth1,enp9", "=eth", "eth2", "eth3", "="}) {
    EXPECT_THAT([&] { chosen(filter); },
                ThrowsMessage<Error>(AllOf(HasSubstr(fmt::format("MIXCCL_SOCKET_IFNAME is \"{}\"", filter)),
                                           HasSubstr("eth10 (10.0.10.1), eth2 (down), eth3 (no address)"))));
  }
}

TEST(Interfaces, NcclsPrefixesAreAlternatives) {
  EXPECT_THAT(chosen("en,ib,bond", "NCCL_SOCKET_IFNAME"), ElementsAre("ib0"));
  EXPECT_THROW(chosen("en,bond", "NCCL_SOCKET_IFNAME"), Error);
  EXPECT_THROW(chosen("=ib0,ib1", "NCCL_SOCKET_IFNAME"), Error);
}

TEST(Machine, FindsLoopbackWhenItIsNamed) {
  const Machine machine = discover_machine({.interfaces = "=lo"});
  ASSERT_EQ(machine.nics.size(), 1U);
  EXPECT_EQ(machine.nics[0].addresses.at(0).ip, "127.0.0.1");
  EXPECT_EQ(machine.nics[0].addresses.at(0).prefix, 8);
  EXPECT_THAT(machine.near_nics, ElementsAre(0));
}

TEST(Machine, ReportsTheCoresThatItIsPinnedTo) {
  const int last = discover_machine({}).cpus.back();
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(last, &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_THAT(discover_machine({}).cpus, ElementsAre(last));
  }).join();
}

TEST(Machine, TheSharedDirectoryDecidesTheHostWhateverItsPath) {
  const auto key = [](const char* dir) { return discover_machine({.shared_dir = dir}).host_key; };
  EXPECT_EQ(key("/usr"), key("/usr/lib/.."));
  EXPECT_NE(key("/usr"), key("/usr/lib"));
  EXPECT_NE(key("/usr"), key(""));
  EXPECT_THAT([&] { key("/nonexistent"); },
              ThrowsMessage<Error>(HasSubstr("MIXCCL_SHARED_DIR is \"/nonexistent\": No such")));
  EXPECT_THAT([&] { key("/dev/null"); }, ThrowsMessage<Error>(HasSubstr("Not a directory")));
}

}  // namespace
}  // namespace mixccl
