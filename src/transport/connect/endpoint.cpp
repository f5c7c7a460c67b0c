#include "transport/connect/endpoint.h"

#include <net/if.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "base/error.h"
#include "topology/subnet.h"
#include "transport/connect/socket.h"
#include "transport/wire.h"

namespace mixccl {
namespace {

using Length = std::uint16_t;

void require(bool holds, std::string_view problem) {
  if (!holds) fail(MIXCCL_INVALID_ARGUMENT, "a rank's description of itself is malformed: {}", problem);
}

struct Writer {
  template <class Plain>
  void value(const Plain& plain) {
    static_assert(std::is_trivially_copyable_v<Plain>);
    text.append(reinterpret_cast<const char*>(&plain), sizeof plain);
  }
  template <class List, class Each>
  void list(const List& items, Each each) {
    value(static_cast<Length>(items.size()));
    for (const auto& item : items) each(item);
  }

  std::string text;
};

struct Reader {
  template <class Plain>
  void value(Plain& plain) {
    require(text.size() >= sizeof plain, "it is cut short");
    std::memcpy(&plain, text.data(), sizeof plain);
    text.remove_prefix(sizeof plain);
  }
  void value(bool& flag) {
    std::uint8_t byte = 0;
    value(byte);
    require(byte <= 1, "a flag is neither 0 nor 1");
    flag = byte == 1;
  }
  // Grows item by item, so that a false length costs no memory.
  template <class List, class Each>
  void list(List& items, Each each) {
    Length length = 0;
    value(length);
    for (; length > 0; --length) {
      items.push_back({});
      each(items.back());
    }
  }

  std::string_view text;
};

// The one description of the format, for both directions.
template <class Stream, class Self>
void transfer(Stream& stream, Self& endpoint) {
  const auto values = [&](auto& items) { stream.list(items, [&](auto& item) { stream.value(item); }); };
  auto& machine = endpoint.machine;
  stream.value(endpoint.id);
  stream.value(endpoint.port);
  stream.value(endpoint.shares_memory);
  values(machine.hostname);
  values(machine.kernel_key);
  values(machine.network_key);
  values(machine.host_key);
  values(machine.cpus);
  values(machine.near_nics);
  stream.list(machine.nics, [&](auto& nic) {
    values(nic.name);
    stream.value(nic.bytes_per_second);
    stream.list(nic.addresses, [&](auto& address) {
      values(address.ip);
      stream.value(address.prefix);
    });
  });
}

void validate(const Machine& machine) {
  require(std::ranges::all_of(machine.cpus, [](int cpu) { return cpu >= 0 && cpu <= UINT16_MAX; }),
          "a CPU's number is out of range");
  for (const int index : machine.near_nics) {
    require(index >= 0 && index < std::ssize(machine.nics), "it is near a NIC that it does not have");
  }
  for (const Nic& nic : machine.nics) {
    require(!nic.name.empty() && nic.name.size() < IFNAMSIZ, "a NIC's name has an impossible length");
    require(std::isfinite(nic.bytes_per_second) && nic.bytes_per_second >= 0, "a NIC's speed is impossible");
    for (const auto& [ip, prefix] : nic.addresses) {
      require(ip.find('%') == std::string::npos && Address::numeric(ip, 0), "an address is not numeric");
      require(prefix >= 0 && prefix <= (is_ipv6(ip) ? 128 : 32), "a subnet's prefix is out of range");
    }
  }
}

}  // namespace

std::string Endpoint::serialize() const {
  Writer writer;
  writer.value(kProtocolVersion);
  transfer(writer, *this);
  return std::move(writer.text);
}

Endpoint Endpoint::parse(std::string_view text) {
  Reader reader{text};
  std::uint32_t version = 0;
  reader.value(version);
  if (version != kProtocolVersion) {
    fail(MIXCCL_INVALID_ARGUMENT, "a rank speaks protocol version {}, and this process version {}", version,
         kProtocolVersion);
  }
  Endpoint endpoint;
  transfer(reader, endpoint);
  require(reader.text.empty(), "it has bytes left over");
  validate(endpoint.machine);
  return endpoint;
}

}  // namespace mixccl
