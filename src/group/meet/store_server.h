#pragma once

#include <cstdint>
#include <memory>

#include "base/settings.h"
#include "transport/connect/job_key.h"

namespace mixccl {

// A key-value store outside the ranks, on a thread of its own, for any number of start-ups. It listens on
// all of this host's addresses, and serves only callers that prove the key. Ranks that get
// MIXCCL_STORE=host:port and MIXCCL_JOB_KEY=text find the server of JobKey::from_text(text).
class StoreServer {
 public:
  // Port 0: one of MIXCCL_PORT_RANGE, or else any that is free.
  StoreServer(const JobKey& key, const Settings& settings, std::uint16_t port = 0);
  ~StoreServer();

  std::uint16_t port() const;
  // Whether a rank is in the middle of a start-up.
  bool in_use() const;

 private:
  struct Running;
  std::unique_ptr<Running> running_;
};

}  // namespace mixccl
