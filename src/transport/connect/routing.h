// What the kernel knows of the way that packets take. Nothing here needs a privilege.
#pragma once

#include <string>

namespace mixccl {

struct Egress {
  std::string device;  // empty: there is no route, or the kernel would not say
  bool gateway = false;
};

// The way to the address `to`, optionally from an address of ours and through a given interface.
Egress look_up_route(const std::string& to, const std::string& from = {}, const std::string& device = {});

// Whether a router on this interface leads to `to`.
bool has_gateway(const std::string& to, const std::string& from, const std::string& device);

// The interface on which an accepted TCP connection came in; empty if unknown.
std::string arrival_device(int fd);

}  // namespace mixccl
