#include "transport/connect/crypto.h"

#include <sodium.h>
#include <sys/random.h>

#include <cerrno>

#include "base/error.h"

namespace mixccl {

// Not libsodium's generator, which aborts the process when it fails.
void fill_random(std::span<unsigned char> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = getrandom(bytes.data(), bytes.size(), 0);
    if (count < 0 && errno != EINTR) fail_errno("getrandom");
    if (count > 0) bytes = bytes.subspan(count);
  }
}

Digest mac(const JobKey& key, std::initializer_list<std::string_view> parts) {
  static const bool kReady = sodium_init() >= 0;
  if (!kReady) fail(MIXCCL_SYSTEM_ERROR, "libsodium could not be initialised");
  Digest digest;
  crypto_generichash_state state;
  crypto_generichash_init(&state, key.bytes.data(), key.bytes.size(), digest.size());
  for (const std::string_view part : parts) {
    crypto_generichash_update(&state, reinterpret_cast<const unsigned char*>(part.data()), part.size());
  }
  crypto_generichash_final(&state, digest.data(), digest.size());
  return digest;
}

bool same_digest(const Digest& a, const Digest& b) { return crypto_verify_32(a.data(), b.data()) == 0; }

}  // namespace mixccl
