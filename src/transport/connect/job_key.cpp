#include "transport/connect/job_key.h"

#include "transport/connect/crypto.h"

namespace mixccl {

JobKey JobKey::random() {
  JobKey key;
  fill_random(key.bytes);
  return key;
}

JobKey JobKey::from_text(std::string_view text) { return {mac(JobKey{}, {"mixccl job key:", text})}; }

}  // namespace mixccl
