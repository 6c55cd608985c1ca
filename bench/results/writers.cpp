#include "bench/results/writers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <pugixml.hpp>
#include <sstream>

#include "bench/results/burn_result.h"
#include "bench/results/estimate_result.h"
#include "bench/results/links_result.h"
#include "bench/results/record_json.h"
#include "bench/results/schedule_result.h"
#include "bench/results/step_result.h"
#include "bench/results/verify_result.h"

namespace shardbench {
namespace {

// Keys of a result, and last the run's label.
constexpr std::array kCsvColumns{
    "collective", "ranks",      "group",      "cycle",        "round",        "bytes",
    "count",      "dtype",      "op",         "root",         "in_place",     "time_s",
    "time_min_s", "time_max_s", "time_p50_s", "time_p95_s",   "time_p99_s",   "algbw_gbs",
    "busbw_gbs",  "efficiency", "wrong",      "slowest_rank", "slowest_host", "rounding_error",
    "bit_stable", "status",     "reason",     "origin",       "label"};

std::string csv_cell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : to_text(value);
  const std::string text = valid_utf8(value);
  // A spreadsheet would run text that starts like a formula.
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell.find_first_of(",\"\r\n") == std::string::npos ? cell : '"' + cell + '"';
}

void set_text(pugi::xml_node node, const char* attribute, const std::string& text) {
  node.append_attribute(attribute) = printable(text).c_str();
}

std::string xml_text(const pugi::xml_document& document, unsigned depth) {
  std::ostringstream text;
  document.print(text, "  ", pugi::format_default, pugi::encoding_utf8, depth);
  return text.str();
}

std::string junit_case(const Outcome& outcome) {
  pugi::xml_document document;
  pugi::xml_node test = document.append_child("testcase");
  set_text(test, "classname", outcome.kind);
  set_text(test, "name", outcome.name);
  if (outcome.status != Status::Pass) {
    const char* element = outcome.status == Status::Skip    ? "skipped"
                          : outcome.status == Status::Error ? "error"
                                                            : "failure";
    pugi::xml_node amiss = test.append_child(element);
    const std::string reason = outcome.reason.value_or("");
    set_text(amiss, "message", reason);
    // GitLab shows only the element's text.
    amiss.text() = printable(outcome.command ? reason + "\nagain: " + *outcome.command : reason).c_str();
  }
  return xml_text(document, 2);
}

// One for each host, and for each failure of the whole job.
std::vector<Outcome> cases_of_findings(const Judgement& judged) {
  std::vector<Outcome> cases;
  std::map<std::string, size_t> places;
  for (const HostVerdict& host : judged.hosts) {
    places[host.name] = cases.size();
    Outcome& outcome = cases.emplace_back(Outcome{"host", host.name, Status::Pass});
    if (host.verdict == Health::Untested) outcome.set(Status::Skip, "untested");
    if (host.verdict < Health::Healthy) outcome.set(Status::Fail, std::string(word_for(host.verdict)));
  }
  for (const Finding& finding : judged.findings) {
    if (finding.severity != Severity::Fail) continue;
    const std::string text = fmt::format("{}. {}", finding.message, finding.action);
    if (finding.hosts.empty())
      cases.push_back({"finding", finding.code, Status::Fail, text, {}, finding.command});
    for (const std::string& host : finding.hosts) {
      Outcome& outcome = cases[places.at(host)];
      outcome.reason = fmt::format("{}\n{}: {}", outcome.reason.value_or(""), finding.code, text);
      if (!outcome.command) outcome.command = finding.command;
    }
  }
  return cases;
}

}  // namespace

ResultWriters::ResultWriters()
    : json_{.tail = "\n]}\n"}, csv_{.head = fmt::format("{}\n", fmt::join(kCsvColumns, ","))} {}

void ResultWriters::set_run(const RunRecord& run) {
  // Indenting would add a third to the many devices of a large cluster.
  constexpr size_t kMostDevicesToIndent = 256;
  run_text_ = to_text(json_of(run), run.devices.size() > kMostDevicesToIndent ? -1 : 1);
  suite_name_ = run.label.empty() ? "shardbench" : run.label;
}

void ResultWriters::set_judgement(const Judgement& judged) {
  json_.head =
      fmt::format("{{\"schema\": {},\n\"run\": {},\n\"findings\": {},\n\"hosts\": {},\n\"results\": [",
                  kSchema, run_text_, to_text(json_of(judged.findings), 1), to_text(json_of(judged.hosts)));
  of_judgement_.clear();
  host_cases_.clear();
  for (const Outcome& outcome : cases_of_findings(judged)) {
    host_cases_ += junit_case(outcome);
    ++of_judgement_[outcome.status];
  }
  junit_.tail = "  </testsuite>\n</testsuites>\n";
  // Without this case, a CI system would show a run that was cut off as green.
  if (!judged.run.completed || judged.run.error) {
    junit_.tail.insert(0, junit_case({"run", "the run completes", Status::Error,
                                      judged.run.error.value_or("the run did not finish")}));
    ++of_judgement_[Status::Error];
  }
  count_junit_cases();
}

void ResultWriters::count_junit_cases() {
  const auto count = [&](Status status) { return of_results_[status] + of_judgement_[status]; };
  const size_t failures = count(Status::Fail) + count(Status::Slow);
  pugi::xml_document document;
  pugi::xml_node suite = document.append_child("testsuite");
  set_text(suite, "name", suite_name_);
  suite.append_attribute("tests") =
      count(Status::Pass) + failures + count(Status::Error) + count(Status::Skip);
  suite.append_attribute("failures") = failures;
  suite.append_attribute("errors") = count(Status::Error);
  suite.append_attribute("skipped") = count(Status::Skip);
  const std::string empty = xml_text(document, 1);
  junit_.head = fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n{}>\n{}",
                            empty.substr(0, empty.rfind(" />")), host_cases_);
}

void ResultWriters::add_stored(const Json& keys, const Outcome& outcome) {
  json_.body += (json_.body.empty() ? "\n" : ",\n") + to_text(keys);
  junit_.body += junit_case(outcome);
  ++of_results_[outcome.status];
  count_junit_cases();
}

void ResultWriters::add(AnyResult result, const Outcome& outcome, const std::string& label) {
  Json keys = std::visit([](const auto* record) { return json_of(*record); }, result);
  add_stored(keys, outcome);
  if (outcome.kind != CollectiveResult::kKind) return;
  keys[kCsvColumns.back()] = label;
  std::vector<std::string> cells(kCsvColumns.size());
  std::ranges::transform(kCsvColumns, cells.begin(),
                         [&](const char* column) { return csv_cell(keys[column]); });
  csv_.body += fmt::format("{}\n", fmt::join(cells, ","));
}

}  // namespace shardbench
