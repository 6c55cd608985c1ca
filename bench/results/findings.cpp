#include "bench/results/findings.h"

#include <embedded/findings.h>

#include <algorithm>

#include "bench/results/record_json.h"

namespace shardbench {
namespace {

bool explains(const Finding& known, const Finding& other) {
  return known.conclusive && !other.conclusive && exit_code_of(known) == exit_code_of(other) &&
         !finding_kinds().at(other.code).is_shared &&
         std::ranges::find_first_of(other.hosts, known.hosts) != other.hosts.end();
}

}  // namespace

const std::map<std::string, FindingKind>& finding_kinds() {
  static const auto kKinds = [] {
    std::map<std::string, FindingKind> kinds;
    read_json(Json::parse(embedded::kFindings), "findings", kinds);
    return kinds;
  }();
  return kKinds;
}

bool can_be_allowed(const std::string& code) {
  return finding_kinds().contains(code) && finding_kinds().at(code).exit != kWrongNumbers &&
         code != "unreachable";
}

ExitCode exit_code_of(const Finding& finding) {
  return finding.severity == Severity::Fail ? static_cast<ExitCode>(finding_kinds().at(finding.code).exit)
                                            : kPassed;
}

Finding make_finding(const std::string& code, std::vector<std::string> hosts, bool conclusive,
                     std::string message, std::vector<int> ranks) {
  const FindingKind& kind = finding_kinds().at(code);
  return {code,        kind.severity,   std::move(hosts), conclusive, std::move(message),
          kind.action, std::move(ranks)};
}

bool is_repeat(const Finding& known, const Finding& other) {
  return known.code == other.code && known.severity == other.severity && known.hosts == other.hosts &&
         known.conclusive == other.conclusive;
}

void merge_finding(std::vector<Finding>& findings, Finding finding) {
  for (Finding& known : findings) {
    if (explains(known, finding)) return;
    if (!is_repeat(known, finding)) continue;
    // A vendor needs to know of each device.
    const auto is_new = [&](int rank) { return std::ranges::count(known.ranks, rank) == 0; };
    if (!known.conclusive || known.ranks.empty() || std::ranges::none_of(finding.ranks, is_new)) return;
    known.message += "; " + finding.message;
    std::ranges::copy_if(finding.ranks, std::back_inserter(known.ranks), is_new);
    return;
  }
  std::erase_if(findings, [&](const Finding& known) { return explains(finding, known); });
  findings.push_back(std::move(finding));
}

std::vector<HostVerdict> judge_hosts(const std::vector<std::string>& hosts, std::span<const Finding> findings,
                                     bool tested) {
  std::vector<HostVerdict> verdicts;
  verdicts.reserve(hosts.size());
  std::map<std::string, size_t> places;
  for (const std::string& host : hosts) {
    places[host] = verdicts.size();
    verdicts.push_back({host, tested ? Health::Healthy : Health::Untested});
  }
  for (const Finding& finding : findings) {
    for (const std::string& name : finding.hosts) {
      HostVerdict& host = verdicts[places.at(name)];
      if (std::ranges::count(host.findings, finding.code) == 0) host.findings.push_back(finding.code);
      if (finding.severity == Severity::Fail)
        host.verdict = std::min(host.verdict, finding.conclusive ? Health::Bad : Health::Suspect);
    }
  }
  return verdicts;
}

std::map<Health, std::vector<std::string>> names_by_verdict(const std::vector<HostVerdict>& hosts) {
  std::map<Health, std::vector<std::string>> names;
  for (const HostVerdict& host : hosts) names[host.verdict].push_back(host.name);
  return names;
}

}  // namespace shardbench
