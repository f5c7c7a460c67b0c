#include "transport/conformance.h"

#include "transport/shm/shm_channel.h"
#include "transport/tcp/loopback.h"
#include "transport/tcp/tcp_channel.h"

namespace mixccl::test {
namespace {

Transport tcp(int links) {
  return {"tcp" + std::to_string(links), [links](End& a, End& b) {
            auto first = make_tcp_channel(a.poller, a);
            auto second = make_tcp_channel(b.poller, b);
            for (int link = 0; link < links; ++link) {
              auto [near, far] = loopback_pair();
              first->add_link(std::move(near), "lo", "lo");
              second->add_link(std::move(far), "lo", "lo");
            }
            a.channel = std::move(first);
            b.channel = std::move(second);
          }};
}

Transport shm() {
  return {"shm", [](End& a, End& b) {
            int sockets[2];
            ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, sockets), 0);
            a.channel = make_shm_channel(a.poller, a, Fd(sockets[0]));
            b.channel = make_shm_channel(b.poller, b, Fd(sockets[1]));
          }};
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance, testing::Values(tcp(1), tcp(3), shm()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace mixccl::test
