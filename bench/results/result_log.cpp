#include "bench/results/result_log.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "bench/results/burn_result.h"
#include "bench/results/estimate_result.h"
#include "bench/results/links_result.h"
#include "bench/results/output_kinds.h"
#include "bench/results/record_json.h"
#include "bench/results/schedule_result.h"
#include "bench/results/step_result.h"
#include "bench/results/text.h"
#include "bench/results/verify_result.h"
#include "bench/results/writers.h"
#include "runtime/error.h"

namespace shardbench {
namespace {

// Past either, a burn-in only counts what says nothing new, so that the file does not grow without end.
constexpr size_t kMostKeptResults = 20000;
constexpr size_t kMostKeptBytes = size_t{32} << 20U;

bool same_file(const std::string& output, const std::string& other) {
  std::error_code error;
  if (output.empty() || other.empty() || is_stream(output)) return false;
  const auto normal = [&](const std::string& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  };
  return normal(output) == normal(other) && !error;
}

ExitCode exit_code_of(Status status) {
  constexpr std::array kByStatus{kPassed, kWrongNumbers, kTooSlow, kPassed, kBroken};
  return kByStatus.at(static_cast<size_t>(status));
}

// Others write these two, and only their paths are checked here.
bool is_kept_up_to_date(const OutputKind& kind) { return &kind != &kPngFile && &kind != &kTraceFile; }

}  // namespace

std::string Outputs::in_suite_folder(const char* name) const {
  return suite_folder.empty() ? ""
                              : (std::filesystem::absolute(suite_folder) / name).lexically_normal().string();
}

std::vector<ResultLog::File> ResultLog::files_in(const Outputs& outputs) {
  const auto in_suite = [&](const char* name, const std::string& given = "") {
    return same_file(outputs.in_suite_folder(name), given) ? "" : outputs.in_suite_folder(name);
  };
  // In this order they are written, so whoever sees a verdict in the result file finds the list of hosts
  // ready.
  std::vector<File> files;
  for (const auto& [path, kind] : {std::pair{in_suite("drain.txt"), &kDrainList},
                                   {in_suite("metrics.prom"), &kMetricsFile},
                                   {in_suite("report.html"), &kReportPage},
                                   {outputs.json, &kResultFile},
                                   {in_suite("results.json", outputs.json), &kResultFile},
                                   {outputs.junit, &kJunitFile},
                                   {in_suite("junit.xml", outputs.junit), &kJunitFile},
                                   {outputs.csv, &kCsvFile},
                                   {outputs.plot, &kPngFile},
                                   {outputs.trace, &kTraceFile}}) {
    if (!path.empty()) files.push_back({path, kind});
  }
  return files;
}

ResultLog::ResultLog() : writers_(std::make_unique<ResultWriters>()) {}

ResultLog::ResultLog(RunFiles files)
    : run_(std::move(files.run)), writers_(std::make_unique<ResultWriters>()) {
  // One bad path must not leave an older pass at the others, so they are all tried before it is reported.
  std::string refusal;
  std::vector<std::string> accepted;
  for (const File& file : files_in(files.outputs)) {
    const std::string& path = file.path;
    const OutputKind* kind = file.kind;
    try {
      for (const auto& [flag, input] : files.inputs) {
        if (same_file(path, input)) throw UsageError("{} and an output name the same file, {}", flag, path);
      }
      for (const std::string& other : accepted) {
        if (same_file(path, other)) throw UsageError("two outputs name the same file, {}", path);
      }
      if (!is_replaceable(path, *kind))
        throw UsageError("cannot write {}: it exists and is not {}, so it is kept", path, kind->name);
      if (!is_stream(path)) locks_.emplace_back(path);
      accepted.push_back(path);
      try {
        check_writable(path);
      } catch (const UsageError&) {
        if (is_kept_up_to_date(*kind)) discard_file(path);
        throw;
      }
      if (is_kept_up_to_date(*kind)) files_.push_back({path, kind});
    } catch (const UsageError& error) {
      if (refusal.empty()) refusal = error.what();
    }
  }
  run_.time = utc_now();
  run_.versions.shardbench = SHARDBENCH_VERSION;
  if (refusal.empty()) {
    save(Change::Run);
    return;
  }
  end_early(refusal, kBadUsage);
  throw UsageError("{}", refusal);
}

// The lost rank may still hold the locks.
std::unique_ptr<ResultLog> ResultLog::take_over(const Outputs& outputs, const std::string& time) {
  std::unique_ptr<ResultLog> log(new ResultLog());
  log->files_ = files_in(outputs);
  std::erase_if(log->files_, [](const File& file) {
    return !is_kept_up_to_date(*file.kind) || file.kind == &kCsvFile || is_stream(file.path) ||
           !std::filesystem::exists(file.path) || !is_replaceable(file.path, *file.kind);
  });
  const auto results = std::ranges::find(log->files_, &kResultFile, &File::kind);
  if (results == log->files_.end()) return nullptr;
  const Json document = Json::parse(std::ifstream(results->path));
  read_json(document.at("run"), "run", log->run_);
  if (log->run_.time != time || log->run_.exit_code) return nullptr;
  read_json(document.at("findings"), "findings", log->findings_);
  for (const Json& result : document.at("results")) {
    read_json(result, "a result", log->outcomes_.emplace_back());
    log->writers_->add_stored(result, log->outcomes_.back());
  }
  log->writers_->set_run(log->run_);
  return log;
}

ResultLog::~ResultLog() = default;

void ResultLog::update_run(const std::function<void(RunRecord&)>& change) {
  const std::lock_guard lock(mutex_);
  change(run_);
  save(Change::Run);
}

bool ResultLog::is_surplus(const Outcome& outcome, AnyResult result) {
  CollectiveResult* const* collective = std::get_if<CollectiveResult*>(&result);
  const bool repeats = outcome.round || (collective != nullptr && (*collective)->sweep.cycle);
  const bool was_slow_before =
      outcome.status == Status::Slow &&
      !slow_cases_.emplace(outcome.kind, outcome.name.substr(0, outcome.name.rfind(" (round "))).second;
  return (outcomes_.size() >= kMostKeptResults || writers_->json().body.size() >= kMostKeptBytes) &&
         repeats && (outcome.status == Status::Pass || outcome.status == Status::Skip || was_slow_before);
}

void ResultLog::add(AnyResult result, const std::function<void()>& show) {
  const std::lock_guard lock(mutex_);
  Outcome& outcome = *std::visit([](auto* record) { return &record->outcome; }, result);
  if (outcome.kind.empty()) outcome.kind = std::visit([](auto* record) { return record->kKind; }, result);
  if (outcome.origin.empty()) outcome.origin = run_.origin.value_or("");
  show();
  if (is_surplus(outcome, result)) {
    run_.results_not_kept = run_.results_not_kept.value_or(0) + 1;
    return;
  }
  // Users' suites can hold a case twice, and readers match cases by name.
  if (const int uses = ++uses_[{outcome.kind, outcome.name}]; uses > 1)
    outcome.name += fmt::format(" #{}", uses);
  outcomes_.push_back(outcome);
  writers_->add(result, outcome, run_.label);
  save(Change::Results);
}

void ResultLog::add_findings(std::vector<Finding> findings) {
  const std::lock_guard lock(mutex_);
  for (Finding& finding : findings) {
    finding.time = utc_now();
    merge_finding(findings_, std::move(finding));
  }
  save(Change::Findings);
}

void ResultLog::set_provisional_findings(std::vector<Finding> findings) {
  const std::lock_guard lock(mutex_);
  provisional_findings_ = std::move(findings);
  save(Change::Findings);
}

void ResultLog::set_health_findings(std::vector<Finding> findings) {
  const std::lock_guard lock(mutex_);
  std::map<std::tuple<std::vector<std::string>, std::string, Severity>, Finding> kept;
  for (Finding& finding : findings) {
    finding.time = utc_now();
    kept.try_emplace({finding.hosts, finding.code, finding.severity}, finding);
  }
  for (const Finding& earlier : health_findings_) {
    const std::tuple key(earlier.hosts, earlier.code, earlier.severity);
    if (finding_kinds().at(earlier.code).lasts) kept.try_emplace(key, earlier);
    if (const auto same = kept.find(key); same != kept.end()) same->second.time = earlier.time;
  }
  health_findings_.clear();
  for (auto& [key, finding] : kept) health_findings_.push_back(std::move(finding));
  save(Change::Findings);
}

ExitCode ResultLog::complete() {
  const std::lock_guard lock(mutex_);
  if (run_.exit_code) return static_cast<ExitCode>(*run_.exit_code);  // the watchdog was first
  run_.completed = true;
  const bool all_skipped =
      !outcomes_.empty() &&
      std::ranges::count(outcomes_, Status::Skip, &Outcome::status) == std::ssize(outcomes_);
  if (all_skipped) run_.error = "nothing was run: every case was skipped";
  return conclude(all_skipped ? kBadUsage : kPassed);
}

ExitCode ResultLog::end_early(const std::string& reason, ExitCode code) {
  const std::lock_guard lock(mutex_);
  run_.error = reason;
  return conclude(code);
}

ExitCode ResultLog::conclude(ExitCode otherwise) {
  constexpr std::array kByExitCode{Verdict::Pass, Verdict::Fail, Verdict::Error, Verdict::Slow,
                                   Verdict::Error};
  const ExitCode code = code_so_far(otherwise);
  run_.verdict = kByExitCode.at(code);
  run_.exit_code = code;
  save(Change::Verdict);
  return code;
}

// Wrong numbers outrank all else, and speed matters only if nothing else is amiss.
ExitCode ResultLog::code_so_far(ExitCode otherwise) const {
  std::set codes{otherwise};
  for (const Outcome& outcome : outcomes_) codes.insert(exit_code_of(outcome.status));
  for (const Finding& finding : all_findings()) codes.insert(exit_code_of(finding));
  for (const ExitCode code : {kWrongNumbers, kBroken, kBadUsage, kTooSlow}) {
    if (codes.contains(code)) return code;
  }
  return kPassed;
}

ExitCode ResultLog::exit_code() const {
  const std::lock_guard lock(mutex_);
  return code_so_far(kPassed);
}

void ResultLog::write_brief_page() {
  const std::lock_guard lock(mutex_);
  for (const File& file : files_) {
    if (file.kind == &kReportPage) replace_file(file.path, brief_page(judge()));
  }
}

RunRecord ResultLog::run() const {
  const std::lock_guard lock(mutex_);
  return run_;
}

std::vector<Outcome> ResultLog::outcomes(size_t first) const {
  const std::lock_guard lock(mutex_);
  return {outcomes_.begin() + static_cast<std::ptrdiff_t>(first), outcomes_.end()};
}

std::string ResultLog::text() const {
  const std::lock_guard lock(mutex_);
  return writers_->json().whole();
}

std::vector<Finding> ResultLog::findings() const {
  const std::lock_guard lock(mutex_);
  return all_findings();
}

std::vector<HostVerdict> ResultLog::hosts() const {
  const std::lock_guard lock(mutex_);
  return judge().hosts;
}

// Those that fail the run come first.
std::vector<Finding> ResultLog::all_findings() const {
  std::vector<Finding> all = findings_;
  for (const Finding& finding : provisional_findings_) merge_finding(all, finding);
  all.insert(all.end(), health_findings_.begin(), health_findings_.end());
  std::ranges::stable_sort(all, std::greater(), &Finding::severity);
  return all;
}

// A failure that nobody was blamed for clears nobody.
Judgement ResultLog::judge() const {
  Judgement judged{run_, all_findings()};
  std::set explained{kPassed};
  bool tested = run_.completed && !run_.error && !run_.stopped_early;
  for (const Finding& finding : judged.findings) {
    explained.insert(exit_code_of(finding));
    if (finding.hosts.empty() && finding.severity == Severity::Fail) tested = false;
  }
  const auto measures = [](const Outcome& outcome) {
    return outcome.status != Status::Skip && outcome.kind != EstimateResult::kKind;
  };
  const auto is_explained = [&](const Outcome& outcome) {
    return outcome.status != Status::Error && explained.contains(exit_code_of(outcome.status));
  };
  tested = tested && std::ranges::any_of(outcomes_, measures) && std::ranges::all_of(outcomes_, is_explained);
  judged.hosts = judge_hosts(run_.hosts, judged.findings, tested);
  return judged;
}

// `judged` is none if only a result was added.
void ResultLog::write(File& file, bool final, const std::optional<Judgement>& judged) {
  const GrowingText* results = file.kind == &kResultFile  ? &writers_->json()
                               : file.kind == &kJunitFile ? &writers_->junit()
                               : file.kind == &kCsvFile   ? &writers_->csv()
                                                          : nullptr;
  if (results != nullptr) {
    // Also after take_over(), where this removes the lost rank's twin.
    if (!file.growing && !is_stream(file.path)) file.growing = std::make_unique<GrowingFile>(file.path);
    if (final) {
      file.growing.reset();
      replace_file(file.path,
                   [&](std::ostream& out) { out << results->head << results->body << results->tail; });
    } else {
      file.growing->save(*results);
    }
    file.is_written = true;
  } else if (judged) {
    const std::string text = file.kind == &kDrainList     ? drain_list(*judged)
                             : file.kind == &kMetricsFile ? metrics(*judged)
                                                          : brief_page(*judged);
    const size_t digest = std::hash<std::string>()(text);
    if (final || !file.is_written || file.digest != digest) replace_file(file.path, text);
    file.digest = digest;
    file.is_written = true;
  }
}

// A file that cannot be brought up to date may hold an older pass, and must not keep the others from theirs.
void ResultLog::save(Change change) {
  const bool final = change == Change::Verdict;
  if (change >= Change::Run) writers_->set_run(run_);
  const std::optional<Judgement> judged = change >= Change::Findings ? std::optional(judge()) : std::nullopt;
  if (judged) writers_->set_judgement(*judged);
  std::string failure;
  for (File& file : files_) {
    if (!final && is_stream(file.path)) continue;
    try {
      write(file, final, judged);
    } catch (const UsageError& error) {
      if (!file.is_written || was_concluded_) discard_file(file.path);
      if (failure.empty()) failure = error.what();
    }
  }
  was_concluded_ = final;
  if (!failure.empty()) throw UsageError("{}", failure);
}

}  // namespace shardbench
