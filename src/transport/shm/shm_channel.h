#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/channel.h"
#include "transport/poller.h"

namespace mixccl {

// A channel through shared memory to the engine at the other end of a Unix stream socket. While both ends
// are awake it makes no system call. Large pieces that lie in a region (regions.h) are not copied at all.
std::unique_ptr<Channel> make_shm_channel(Poller& poller, Inbox& inbox, Fd socket);

}  // namespace mixccl
