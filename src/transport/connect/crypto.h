// The little of libsodium that this layer uses. Any thread.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string_view>

#include "transport/connect/job_key.h"

namespace mixccl {

using Digest = std::array<unsigned char, 32>;

void fill_random(std::span<unsigned char> bytes);
// Keyed BLAKE2b of the parts, one after another.
Digest mac(const JobKey& key, std::initializer_list<std::string_view> parts);
// In constant time.
bool same_digest(const Digest& a, const Digest& b);

}  // namespace mixccl
