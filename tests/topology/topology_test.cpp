#include "topology/topology.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "topology/nearness.h"
#include "topology/subnet.h"

namespace mixccl {
namespace {

using testing::ElementsAre;

Nic nic(const std::string& name, const std::string& ip) { return {name, 0, {{ip, 24}}}; }

TEST(Topology, GroupsShuffledRanksByHostKeyAndNotByName) {
  const Machine a{.hostname = "node", .host_key = "a"};
  const Machine b{.hostname = "node", .host_key = "b"};
  const Machine renamed{.hostname = "container", .host_key = "b"};
  const Topology topology =
      make_topology({&b, &a, &renamed, &a, &b}, {"host", "cuda", "host", "hip", "host"});
  ASSERT_EQ(topology.hosts.size(), 2U);
  EXPECT_THAT(topology.hosts[0].ranks, ElementsAre(0, 2, 4));
  EXPECT_THAT(topology.hosts[1].ranks, ElementsAre(1, 3));
  EXPECT_EQ(topology.places[3].host, 1);
  EXPECT_EQ(topology.places[3].vendor, "hip");
}

TEST(Topology, CountsEachCoreOfAHostOnce) {
  const Machine left{.cpus = {0, 1, 2}};
  const Machine right{.cpus = {2, 3}};
  EXPECT_EQ(make_topology({&left, &right}, {"host", "host"}).hosts[0].cores, 4);
}

TEST(Topology, MergesTheNicsOfAHostsRanks) {
  const Machine first{.nics = {nic("eth0", "10.0.0.1"), nic("eth1", "10.0.1.1")}, .near_nics = {0}};
  const Machine narrowed{.nics = {nic("eth1", "10.0.1.1")}, .near_nics = {0}};
  const Machine container{.nics = {nic("eth0", "10.0.0.2")}, .near_nics = {0}};
  const Topology topology = make_topology({&first, &narrowed, &container}, {"host", "host", "host"});
  EXPECT_EQ(topology.hosts[0].nics.size(), 3U);
  EXPECT_THAT(topology.places[0].near_nics, ElementsAre(0));
  EXPECT_THAT(topology.places[1].near_nics, ElementsAre(1));
  EXPECT_THAT(topology.places[2].near_nics, ElementsAre(2));
}

TEST(Topology, NeedsAVendorForEachRank) {
  const Machine machine;
  EXPECT_THROW(make_topology({&machine}, {}), Error);
}

TEST(Subnet, ComparesExactlyThePrefix) {
  EXPECT_TRUE(in_subnet("10.0.0.127", {"10.0.0.1", 25}));
  EXPECT_FALSE(in_subnet("10.0.0.128", {"10.0.0.1", 25}));
  EXPECT_TRUE(in_subnet("fd00::1:2", {"fd00::1", 64}));
  EXPECT_FALSE(in_subnet("fd00::1:2", {"fd00::1", 128}));
  EXPECT_FALSE(in_subnet("10.0.0.1", {"::", 0}));
  EXPECT_FALSE(in_subnet("node7", {"10.0.0.1", 0}));
  EXPECT_TRUE(is_link_local("fe80::1"));
  EXPECT_FALSE(is_link_local("fec0::1"));
}

TEST(Subnet, TwinsShareOneThatIsNotLinkLocal) {
  Machine machine{.nics = {nic("eth0", "10.0.0.1"), nic("eth1", "10.0.0.2"), nic("eth2", "10.0.2.1")}};
  for (Nic& each : machine.nics) each.addresses.push_back({"fe80::" + each.name.substr(3), 64});
  EXPECT_TRUE(has_twin(machine, machine.nics[0], machine.nics[0].addresses[0]));
  EXPECT_FALSE(has_twin(machine, machine.nics[2], machine.nics[2].addresses[0]));
  EXPECT_FALSE(has_twin(machine, machine.nics[2], machine.nics[2].addresses[1]));
}

TEST(Nearness, NicsOfUnknownPlaceAreAllNear) {
  EXPECT_THAT(nearest_nics({{"made-up0"}, {"made-up1"}}, {0}), ElementsAre(0, 1));
}

#ifdef TWO_PACKAGES_XML

// Package 0 has CPUs 0 and 1, with eth0 at CPU 0; package 1 has CPUs 2 and 3, with eth1 and eth2.
std::vector<int> nearest(const std::vector<int>& cpus) {
  return nearest_nics({{"eth0"}, {"eth1"}, {"eth2"}}, cpus, TWO_PACKAGES_XML);
}

TEST(Nearness, FollowsTheCoresOfTheProcess) {
  EXPECT_THAT(nearest({0}), ElementsAre(0));
  EXPECT_THAT(nearest({1}), ElementsAre(0));
  EXPECT_THAT(nearest({3}), ElementsAre(1, 2));
  EXPECT_THAT(nearest({0, 1, 2, 3}), ElementsAre(0, 1, 2));
}

TEST(Nearness, FarNicsServeWhenNoneIsNearer) {
  EXPECT_THAT(nearest_nics({{"eth1"}, {"eth2"}}, {0}, TWO_PACKAGES_XML), ElementsAre(0, 1));
}

TEST(Nearness, ABondDoesNotDisplaceANearNic) {
  EXPECT_THAT(nearest_nics({{"eth0"}, {"eth1"}, {"bond0"}}, {2}, TWO_PACKAGES_XML), ElementsAre(1, 2));
}

TEST(Nearness, PrintsNothingEvenWhenLoadingFails) {
  testing::internal::CaptureStderr();
  nearest({0});
  EXPECT_THAT(nearest_nics({{"eth0"}, {"eth1"}}, {0}, "/nonexistent.xml"), ElementsAre(0, 1));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

#endif

}  // namespace
}  // namespace mixccl
