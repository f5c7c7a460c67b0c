#include <algorithm>

#include "base/text.h"
#include "cli/doctor_report.h"

namespace mixccl::cli {
namespace {

template <class Items, class Each>
std::vector<std::string> texts(const Items& items, Each each) {
  std::vector<std::string> result;
  result.reserve(items.size());
  for (const auto& item : items) result.push_back(each(item));
  return result;
}

// "0-3,8"
std::string as_ranges(const std::vector<int>& ascending) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    while (last + 1 < ascending.size() && ascending[last + 1] == ascending[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(ascending[first])
                                   : fmt::format("{}-{}", ascending[first], ascending[last]));
  }
  return join(ranges, ",");
}

std::string with_prefix(const NicAddress& address) {
  return fmt::format("{}/{}", address.ip, address.prefix);
}

std::vector<std::string> near_names(const Machine& machine) {
  return texts(machine.near_nics, [&](int index) { return machine.nics[index].name; });
}

std::string describe_hosts(const Examination& examination) {
  std::string text;
  for (const Host& host : examination.topology.hosts) {
    text += fmt::format("\nHost {}\n", host.name);
    for (const Nic& nic : host.nics) {
      text += fmt::format("  {:<10} {:<14} {}\n", nic.name,
                          nic.bytes_per_second > 0 ? format_rate(nic.bytes_per_second) : "unknown speed",
                          join(texts(nic.addresses, with_prefix), " "));
    }
    for (const int rank : host.ranks) {
      const Endpoint& endpoint = examination.ranks[rank];
      const Machine& machine = endpoint.machine;
      text +=
          fmt::format("  rank {:<5} port {}, cores {}, {}\n", rank, endpoint.port, as_ranges(machine.cpus),
                      machine.nics.empty() ? "no NIC" : "near " + join(near_names(machine), " "));
    }
  }
  return text;
}

std::string describe_paths(const std::vector<Path>& paths) {
  const auto row = [](std::string_view ranks, std::string_view transport, std::string_view nics,
                      std::string_view speed, std::string_view round_trip) {
    const std::string line =
        fmt::format("{:<14} {:<10} {:<24} {:>12} {:>12}", ranks, transport, nics, speed, round_trip);
    return line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  };
  std::string text(1, '\n');
  text += row("Ranks", "Transport", "NICs", "Speed", "Round trip");
  for (const Path& path : paths) {
    const auto nics = [](const LinkSpeed& link) {
      return link.from_nic.empty() ? "" : fmt::format("{} -> {}", link.from_nic, link.to_nic);
    };
    const bool single = path.links.size() == 1;
    text +=
        row(fmt::format("{} -> {}", path.from, path.to), path.links.empty() ? "" : path.links[0].transport,
            single ? nics(path.links[0]) : fmt::format("{} links", path.links.size()),
            format_rate(path.bytes_per_second()), fmt::format("{:.1f} us", path.round_trip_seconds * 1e6));
    for (const LinkSpeed& link : path.links) {
      if (!single) text += row("", "", "  " + nics(link), format_rate(link.bytes_per_second), "");
    }
  }
  return text;
}

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char letter : text) {
    const bool plain = letter >= ' ' && letter < 0x7f && letter != '"' && letter != '\\';
    result += plain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\u{:04x}", letter);
  }
  return result + '"';
}

template <class Items, class Each>
std::string array(const Items& items, Each each, std::string_view separator = ", ") {
  return fmt::format("[{}]", join(texts(items, each), separator));
}

std::string nic_as_json(const Nic& nic) {
  return fmt::format(R"({{"name": {}, "bytes_per_second": {:.0f}, "addresses": {}}})", quoted(nic.name),
                     nic.bytes_per_second, array(texts(nic.addresses, with_prefix), quoted));
}

std::string link_as_json(const LinkSpeed& link) {
  return fmt::format(R"({{"transport": {}, "from_nic": {}, "to_nic": {}, "bytes_per_second": {:.0f}}})",
                     quoted(link.transport), quoted(link.from_nic), quoted(link.to_nic),
                     link.bytes_per_second);
}

std::string path_as_json(const Path& path) {
  return fmt::format(
      R"({{"from": {}, "to": {}, "round_trip_us": {:.2f}, "bytes_per_second": {:.0f}, "links": {}}})",
      path.from, path.to, path.round_trip_seconds * 1e6, path.bytes_per_second(),
      array(path.links, link_as_json));
}

std::string finding_as_json(const Finding& finding) {
  return fmt::format(R"({{"kind": {}, "fatal": {}, "symptom": {}, "cure": {}}})", quoted(finding.kind),
                     finding.fatal, quoted(finding.symptom), quoted(finding.cure));
}

}  // namespace

std::string format_rate(double bytes_per_second) {
  const double megabits = bytes_per_second * 8 / 1e6;
  return megabits < 1000 ? fmt::format("{:.0f} Mbit/s", megabits)
                         : fmt::format("{:.1f} Gbit/s", megabits / 1000);
}

std::string report_as_text(const Examination& examination, const std::vector<Finding>& findings) {
  const auto count = [](std::size_t number, std::string_view noun) {
    return fmt::format("{} {}{}", number, noun, number == 1 ? "" : "s");
  };
  std::string text = fmt::format("mixccl doctor: {} on {}\n", count(examination.ranks.size(), "rank"),
                                 count(examination.topology.hosts.size(), "host"));
  text += describe_hosts(examination);
  if (!examination.paths.empty()) text += describe_paths(examination.paths);
  if (const auto& check = examination.all_reduce) {
    text += fmt::format("\nAll-reduce of {}: {}, in {:.2f} ms\n", format_bytes(check->bytes),
                        check->wrong == 0 ? "correct" : "WRONG", check->seconds * 1000);
  }
  for (const Finding& finding : findings) {
    text += fmt::format("\n{}: {}\n  Cure: {}.\n", finding.fatal ? "FAILED" : "Slow", finding.symptom,
                        finding.cure);
  }
  return findings.empty() ? text + "\nNo problems found.\n" : text;
}

std::string report_as_json(const Examination& examination, const std::vector<Finding>& findings) {
  const auto rank_as_json = [&](const Endpoint& endpoint) {
    const std::ptrdiff_t rank = &endpoint - examination.ranks.data();
    const Machine& machine = endpoint.machine;
    return fmt::format(
        R"({{"rank": {}, "host": {}, "hostname": {}, "port": {}, "cpus": {}, "nics": {}, "near_nics": {}}})",
        rank, examination.topology.places[rank].host, quoted(machine.hostname), endpoint.port,
        array(machine.cpus, [](int cpu) { return std::to_string(cpu); }), array(machine.nics, nic_as_json),
        array(near_names(machine), quoted));
  };
  std::string all_reduce = "null";
  if (const auto& check = examination.all_reduce) {
    all_reduce = fmt::format(R"({{"bytes": {}, "time_us": {:.1f}, "wrong": {}}})", check->bytes,
                             check->seconds * 1e6, check->wrong);
  }
  constexpr std::string_view kNextLine = ",\n  ";
  return fmt::format(
      "{{\"ok\": {},\n \"ranks\": {},\n \"paths\": {},\n \"all_reduce\": {},\n \"findings\": {}}}\n",
      is_healthy(findings), array(examination.ranks, rank_as_json, kNextLine),
      array(examination.paths, path_as_json, kNextLine), all_reduce,
      array(findings, finding_as_json, kNextLine));
}

}  // namespace mixccl::cli
