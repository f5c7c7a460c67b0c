#include "cli/doctor.h"

#include <net/if.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <tuple>

#include "api/boundary.h"
#include "cli/doctor_report.h"
#include "cli/run.h"
#include "topology/subnet.h"

namespace mixccl::cli {
namespace {

using namespace std::chrono_literals;
using Comm = std::unique_ptr<mixccl_comm, decltype(&mixccl_comm_destroy)>;

constexpr Milliseconds kCallTimeout = 2min;
constexpr Milliseconds kArpTime = 2500ms;
constexpr double kStreamSeconds = 0.25;
constexpr std::size_t kMessageBytes = 1 << 20;
constexpr std::size_t kWindow = 16;  // messages in flight
constexpr int kPings = 51;
constexpr std::size_t kAllReduceCount = 1 << 20;

void check(mixccl_result_t result) {
  if (result != MIXCCL_SUCCESS) throw Error(result, mixccl_last_error());
}

// One link of one path, in a form that can be gathered.
struct Sample {
  using Name = std::array<char, IFNAMSIZ>;

  int from = 0;
  int to = 0;
  double round_trip_seconds = 0;
  double bytes_per_second = 0;
  Name transport{};
  Name from_nic{};
  Name to_nic{};
};

Sample::Name as_name(const std::string& text) {
  Sample::Name name{};
  text.copy(name.data(), name.size() - 1);
  return name;
}

// NICs that share an IPv4 subnet and have no IPv6 get their links only once ARP has been put right.
bool has_late_links(const Endpoint& endpoint) {
  return std::ranges::any_of(endpoint.machine.nics, [&](const Nic& nic) {
    const auto twin = [&](const NicAddress& address) { return has_twin(endpoint.machine, nic, address); };
    return std::ranges::any_of(nic.addresses, twin) &&
           std::ranges::none_of(nic.addresses, is_ipv6, &NicAddress::ip);
  });
}

Comm join_job() {
  mixccl_config_t config = MIXCCL_CONFIG_INIT;
  config.name = "doctor";
  mixccl_comm_t comm = nullptr;
  check(mixccl_comm_init_env(&comm, &config));
  return {comm, mixccl_comm_destroy};
}

// One rank's part in the examination.
class Examiner {
 public:
  int rank() const { return communicator_.rank(); }

  Examination run() {
    Examination examination{.topology = topology_of(communicator_.cards())};
    for (const Card& card : communicator_.cards()) examination.ranks.push_back(card.endpoint);
    try {
      communicator_.set_timeout(std::min(communicator_.options().settings.timeout, kCallTimeout));
      const std::vector<Round> rounds = plan_rounds(examination.topology);
      for_my_pairs(rounds, [&](int peer, bool leads) { round_trip(peer, leads, 1); });
      const bool late =
          examination.topology.hosts.size() > 1 && std::ranges::any_of(examination.ranks, has_late_links);
      if (late) std::this_thread::sleep_for(kArpTime);
      for_my_pairs(rounds, [&](int peer, bool leads) { measure(peer, leads); });
      examination.paths = gather_paths();
      examination.all_reduce = check_all_reduce();
    } catch (const Error& error) {
      examination.error = error.what();
      communicator_.abort();
    }
    return examination;
  }

 private:
  template <class Work>
  void for_my_pairs(const std::vector<Round>& rounds, Work work) {
    for (const Round& round : rounds) {
      for (const auto& [first, second] : round) {
        if (first == rank()) work(second, true);
        if (second == rank()) work(first, false);
      }
      check(mixccl_barrier(comm_.get(), nullptr));
    }
  }

  void send(std::uint64_t value, int peer) {
    check(mixccl_send(&value, 1, MIXCCL_UINT64, peer, 0, comm_.get(), nullptr));
  }
  std::uint64_t receive(int peer) {
    std::uint64_t value = 0;
    check(mixccl_recv(&value, 1, MIXCCL_UINT64, peer, 0, comm_.get(), nullptr));
    return value;
  }

  // The median, in seconds.
  double round_trip(int peer, bool leads, int pings) {
    std::vector<double> times;
    for (int i = 0; i < pings; ++i) {
      const Clock::time_point start = Clock::now();
      if (leads) send(0, peer);
      receive(peer);
      if (!leads) send(0, peer);
      times.push_back(seconds(Clock::now() - start));
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  // One direction at a time, so that a fault in one does not hide behind the other.
  void measure(int peer, bool leads) {
    const double round_trip_seconds = round_trip(peer, leads, kPings);
    if (leads) send_streams(peer, round_trip_seconds);
    while (const std::uint64_t messages = receive(peer)) {
      stream(peer, messages, false);
      send(0, peer);
    }
    if (!leads) send_streams(peer, round_trip_seconds);
  }

  // Longer and longer ones, since a link may carry megabits or terabits. The last one counts.
  void send_streams(int peer, double round_trip_seconds) {
    std::vector<LinkReport> before;
    double elapsed = 0;
    for (std::uint64_t messages = 1; elapsed < kStreamSeconds;) {
      before = communicator_.links(peer);
      const Clock::time_point start = Clock::now();
      send(messages, peer);
      stream(peer, messages, true);
      receive(peer);
      elapsed = seconds(Clock::now() - start);
      messages = static_cast<std::uint64_t>(messages * std::clamp(1.3 * kStreamSeconds / elapsed, 2.0, 16.0));
    }
    for (const LinkReport& link : communicator_.links(peer)) {
      const auto earlier = std::ranges::find_if(before, [&](const LinkReport& old) {
        return old.local == link.local && old.remote == link.remote;
      });
      const std::uint64_t bytes = link.bytes_sent - (earlier == before.end() ? 0 : earlier->bytes_sent);
      samples_.push_back({rank(), peer, round_trip_seconds, static_cast<double>(bytes) / elapsed,
                          as_name(link.transport), as_name(link.local), as_name(link.remote)});
    }
    send(0, peer);
  }

  void stream(int peer, std::uint64_t messages, bool sends) {
    std::vector<std::shared_ptr<mixccl_request>> window(kWindow);
    for (std::uint64_t i = 0; i < messages + kWindow; ++i) {
      auto& slot = window[i % kWindow];
      if (slot) check(mixccl_request_wait(slot.get(), -1));
      if (i >= messages) continue;
      mixccl_request_t request = nullptr;
      mixccl_options_t options = MIXCCL_OPTIONS_INIT;
      options.request = &request;
      std::byte* data = &buffer_[i % kWindow * kMessageBytes];
      check(sends ? mixccl_send(data, kMessageBytes, MIXCCL_UINT8, peer, 1, comm_.get(), &options)
                  : mixccl_recv(data, kMessageBytes, MIXCCL_UINT8, peer, 1, comm_.get(), &options));
      slot.reset(request, mixccl_request_free);
    }
  }

  template <class Plain>
  std::vector<Plain> gather(const Plain& own) {
    std::vector<Plain> all(communicator_.size());
    check(mixccl_all_gather(&own, all.data(), sizeof own, MIXCCL_UINT8, comm_.get(), nullptr));
    return all;
  }

  std::vector<Path> gather_paths() {
    const std::vector<std::size_t> bytes = gather(samples_.size() * sizeof(Sample));
    std::vector<Sample> all(std::reduce(bytes.begin(), bytes.end()) / sizeof(Sample));
    check(mixccl_all_gather_v(samples_.data(), all.data(), bytes.data(), nullptr, MIXCCL_UINT8, comm_.get(),
                              nullptr));
    std::ranges::sort(all, {}, [](const Sample& s) {
      return std::tuple(std::min(s.from, s.to), std::max(s.from, s.to), s.from, s.from_nic, s.to_nic);
    });
    std::vector<Path> paths;
    for (const Sample& sample : all) {
      if (paths.empty() || paths.back().from != sample.from || paths.back().to != sample.to) {
        paths.push_back({sample.from, sample.to, sample.round_trip_seconds});
      }
      paths.back().links.push_back(
          {sample.transport.data(), sample.from_nic.data(), sample.to_nic.data(), sample.bytes_per_second});
    }
    return paths;
  }

  // Rank r gives 2r + 1 times a scrambled index, so n ranks sum to n squared times it: the check costs the
  // same at any size, and a misplaced element or a missing rank shows.
  AllReduceCheck check_all_reduce() {
    AllReduceCheck own{.bytes = kAllReduceCount * sizeof(std::uint32_t)};
    auto* data = reinterpret_cast<std::uint32_t*>(buffer_.data());
    const auto ranks = static_cast<std::uint32_t>(communicator_.size());
    for (const std::uint32_t scramble : {0x9e3779b1U, 0x85ebca6bU}) {  // the first call also connects
      for (std::uint32_t i = 0; i < kAllReduceCount; ++i) data[i] = (i + 1) * scramble * (2 * rank() + 1);
      check(mixccl_barrier(comm_.get(), nullptr));
      const Clock::time_point start = Clock::now();
      check(mixccl_all_reduce(data, data, kAllReduceCount, MIXCCL_UINT32, MIXCCL_SUM, comm_.get(), nullptr));
      own.seconds = seconds(Clock::now() - start);
      for (std::uint32_t i = 0; i < kAllReduceCount; ++i) {
        if (data[i] != (i + 1) * scramble * ranks * ranks) ++own.wrong;
      }
    }
    // Gathered rather than reduced, so that a faulty reduction cannot hide its own errors.
    AllReduceCheck all{.bytes = own.bytes};
    for (const AllReduceCheck& one : gather(own)) {
      all.seconds = std::max(all.seconds, one.seconds);
      all.wrong += one.wrong;
    }
    return all;
  }

  std::vector<std::byte> buffer_ = std::vector<std::byte>(kWindow * kMessageBytes);
  Comm comm_ = join_job();  // destroyed before the buffer, to which a failed call may still refer
  Communicator& communicator_ = communicator_of(comm_.get());
  std::vector<Sample> samples_;
};

}  // namespace

int doctor_command(const DoctorOptions& options) {
  if (options.ranks > 0) return run_self(options.ranks);
  if (!under_launcher()) {
    const auto cores = static_cast<int>(discover_machine(Settings::from_environment()).cpus.size());
    return run_self(std::clamp(cores, 2, 4));
  }
  Examiner examiner;
  const Examination examination = examiner.run();
  const std::vector<Finding> findings = diagnose(examination);
  if (examiner.rank() == 0) {
    fmt::print("{}", (options.json ? report_as_json : report_as_text)(examination, findings));
    std::fflush(stdout);
  } else if (!examination.error.empty()) {
    // Rank 0 may be the one that cannot be reached.
    fmt::print(stderr, "mixccl: rank {}: {}\n", examiner.rank(), examination.error);
  }
  if (is_healthy(findings)) return EXIT_SUCCESS;
  // A launcher ends all ranks when one fails, and rank 0 may still be printing.
  if (examiner.rank() != 0) std::this_thread::sleep_for(1s);
  return EXIT_FAILURE;
}

}  // namespace mixccl::cli
