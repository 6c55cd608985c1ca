// The part of a session that judges hosts: by their health, their rates over time, and their silence.
#include <algorithm>
#include <cmath>
#include <set>
#include <thread>

#include "bench/analysis/health.h"
#include "bench/analysis/lost_hosts.h"
#include "bench/cluster/inventory.h"
#include "bench/harness/session.h"
#include "bench/results/text.h"

namespace shardbench {
namespace {

constexpr size_t kMostHostsOfACommand = 8;
constexpr size_t kPartners = 2;
// A rank 0 that is alive but cut off writes its own verdict meanwhile.
constexpr std::chrono::seconds kHeadStartOfRank0{2};

// Its hosts, and some others to compare them with, with their numbers of ranks.
std::map<std::string, int> hosts_to_rerun(const Finding& finding, const std::vector<std::string>& hosts) {
  std::map<std::string, int> slots;
  for (const std::string& host : finding.hosts) slots[host] = 0;
  for (const std::string& host : hosts) {
    if (slots.contains(host) || slots.size() < finding.hosts.size() + kPartners) ++slots[host];
  }
  return slots;
}

RankDevice with_health(RankDevice device, HealthWatch::Look look) {
  device.health = std::move(look.gpu);
  device.ports = std::move(look.ports);
  return device;
}

}  // namespace

bool Session::fails(const Finding& finding) const {
  return finding.severity == Severity::Fail && std::ranges::count(options_.allowed, finding.code) == 0;
}

Finding Session::completed(Finding finding, std::string again) const {
  if (finding.severity == Severity::Fail && !fails(finding)) {
    finding.severity = Severity::Warn;
    finding.allowed = true;
  }
  if (again.empty()) again = finding_kinds().at(finding.code).again;
  if (again.empty()) return finding;
  if (finding.hosts.empty() || finding.hosts.size() > kMostHostsOfACommand) {
    finding.command = launch_line(again, control_.size());
    return finding;
  }
  std::vector<std::string> list;
  int ranks = 0;
  for (const auto& [host, slots] : hosts_to_rerun(finding, control_.hosts())) {
    list.push_back(fmt::format("{}:{}", host, slots));
    ranks += slots;
  }
  const std::string line = launch_line(again, ranks);
  finding.command =
      "mpirun -H " + shell_quoted(fmt::to_string(fmt::join(list, ","))) + line.substr(line.find(' '));
  return finding;
}

void Session::add_findings(std::vector<Finding> findings, const std::string& again) {
  if (!log_ || findings.empty()) return;
  for (Finding& finding : findings) finding = completed(std::move(finding), again);
  log_->add_findings(std::move(findings));
}

bool Session::add_finding(Finding finding, const std::string& again) {
  const bool is_failure = fails(finding);
  add_findings({std::move(finding)}, again);
  return is_failure;
}

std::string Session::record_rate(const std::string& name, const std::string& unit, double value,
                                 bool is_judged) {
  if (!leads() || !std::isfinite(value)) return {};
  stage_.rate = fmt::format("{:.{}f} {}", value,
                            std::clamp(3 - static_cast<int>(std::log10(value + 1e-9)), 0, 6), unit);
  const HistorySample sample{name, unit, value, since_start_.seconds(), stage_.index};
  if (!is_judged || !judges_times()) {
    history_.record(sample);
    return {};
  }
  const Trend trend = history_.record_rate(sample);
  stage_.is_in_doubt = stage_.is_in_doubt || trend.in_doubt;
  if (trend.fall.empty()) return {};
  return add_finding(make_finding("degrading", {}, false, trend.fall)) ? trend.fall : "";
}

void Session::record_health(const std::vector<RankDevice>& devices) {
  std::optional<int64_t> hottest;
  Counters errors;
  const auto count = [&](const ErrorCounters& part) {
    for (const auto& [name, increase] : part.increases) errors[name] += increase;
  };
  for (const RankDevice& device : devices) {
    for (const PortHealth& port : device.ports) count(port.errors);
    if (!device.health) continue;
    count(device.health->errors);
    hottest = std::max(hottest, device.health->temperature_c);
  }
  const double now = since_start_.seconds();
  if (hottest) history_.record({"the hottest GPU", "C", static_cast<double>(*hottest), now});
  for (const auto& [name, total] : errors) history_.record({name, "errors", static_cast<double>(total), now});

  std::vector<Finding> findings = judge_health(devices, now);
  std::ranges::move(
      judge_health(since_look(log()->run().devices, devices), now - std::exchange(last_look_s_, now)),
      std::back_inserter(findings));
  if (!options_.share_gpu) std::ranges::move(judge_transports(devices), std::back_inserter(findings));
  for (Finding& finding : findings) finding = completed(std::move(finding));
  log()->set_health_findings(std::move(findings));
}

// Collective. Returns the new warnings, on rank 0.
std::vector<std::string> Session::look_at_devices() {
  const int rank = control_.rank();
  RankDevice own = describe_device(rank, control_.hosts()[rank], backend_, topology(),
                                   nccl_log_ ? nccl_log_->report() : NcclReport());
  if (health_) own = with_health(std::move(own), health_->look());
  const std::vector<RankDevice> devices = gather("listing the devices", own);
  const std::vector<SharedSettings> settings = gather("listing the settings", shared_settings(versions()));
  if (!leads()) return {};
  std::vector<std::string> fresh = find_warnings(devices, settings, options_.share_gpu);
  std::erase_if(fresh,
                [&](const std::string& warning) { return std::ranges::count(warnings_, warning) > 0; });
  warnings_.insert(warnings_.end(), fresh.begin(), fresh.end());
  record_health(devices);
  update_run([&](RunRecord& run) {
    run.devices = devices;
    run.warnings = warnings_;
    run.history = history_.series();
  });
  return fresh;
}

void Session::inspect_devices() {
  for (const std::string& warning : look_at_devices()) {
    if (!options_.work.lists_warnings) note("warning: " + warning);
  }
}

// From any thread. A GPU that dies ends the job before the next look at the devices.
std::string Session::own_faults() {
  if (!health_) return {};
  const RankDevice own =
      with_health({control_.rank(), control_.hosts()[control_.rank()]}, health_->look_in_haste());
  std::string lines;
  for (const Finding& finding : judge_health({own}, since_start_.seconds())) {
    if (finding.severity == Severity::Fail) lines += fmt::format("{}: {}\n", finding.code, finding.message);
  }
  return lines;
}

// From any thread.
int Session::end_in_abort(const Abort& abort) {
  std::unique_ptr<ResultLog> taken_over;
  if (!leads() && std::ranges::binary_search(abort.silent, 0)) {
    std::this_thread::sleep_for(kHeadStartOfRank0);
    taken_over = ResultLog::take_over(options_.outputs, start_time_);
  }
  ResultLog* files = leads() ? log() : taken_over.get();
  if (files == nullptr) return kBroken;
  std::vector<Finding> fresh = blame_silence(control_.rank(), abort.silent, control_.hosts());
  for (Finding& finding : fresh) finding = completed(std::move(finding));
  const std::vector<Finding> known = files->findings();
  for (const auto& [rank, line] : abort.faults) {
    const size_t colon = line.find(':');
    const Finding finding = completed(
        make_finding(line.substr(0, colon), {control_.hosts()[rank]}, true, line.substr(colon + 2), {rank}));
    const auto is_it = [&](const Finding& each) { return is_repeat(each, finding); };
    if (std::ranges::none_of(known, is_it)) fresh.push_back(finding);
  }
  files->add_findings(std::move(fresh));
  if (!abort.log.empty()) files->update_run([&](RunRecord& run) { run.nccl_log = abort.log; });
  return files->end_early(abort.reason, kBroken);
}

}  // namespace shardbench
