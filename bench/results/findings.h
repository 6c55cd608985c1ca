// The `findings` and `hosts` of a result file: what is wrong, and who is to blame.
#pragma once

#include <array>
#include <span>

#include "bench/results/outcome.h"

namespace shardbench {

enum class Severity { Info, Warn, Fail };
constexpr std::array<std::string_view, 3> names_of(Severity /*any*/) { return {"info", "warn", "fail"}; }

struct Finding {
  std::string code;
  Severity severity = Severity::Fail;
  std::vector<std::string> hosts;  // none, if it is about the whole job
  bool conclusive = false;         // else `hosts` are candidates, of which at least one is at fault
  std::string message;
  std::string action;
  ListIfAny<int> ranks;                // where not all of a host's are meant
  std::optional<std::string> command;  // that shows it again
  std::optional<std::string> time;     // when it was first seen
  std::optional<bool> allowed;         // so that it only warns
};

// An entry of reports/data/findings.json.
struct FindingKind {
  Severity severity = Severity::Fail;
  int exit = kBroken;
  std::string again;  // the command that shows it, if one can be told from the code
  std::string action;
  bool lasts = false;      // it rests on an event, which no later look at the devices can undo
  bool is_shared = false;  // its hosts are behind the fault, so a bad one among them does not explain it
};
const std::map<std::string, FindingKind>& finding_kinds();

// Wrong numbers and lost hosts are never acceptable.
bool can_be_allowed(const std::string& code);
ExitCode exit_code_of(const Finding& finding);

// With its kind's severity and action.
Finding make_finding(const std::string& code, std::vector<std::string> hosts, bool conclusive,
                     std::string message, std::vector<int> ranks = {});

// The same kind of fault on the same hosts, whatever its message.
bool is_repeat(const Finding& known, const Finding& other);
// Leaves out repeats, and candidates for a kind of fault that has been traced to one of them.
void merge_finding(std::vector<Finding>& findings, Finding finding);

enum class Health { Bad, Suspect, Healthy, Untested };
constexpr std::array<std::string_view, 4> names_of(Health /*any*/) {
  return {"bad", "suspect", "healthy", "untested"};
}

struct HostVerdict {
  std::string name;
  Health verdict = Health::Untested;
  std::vector<std::string> findings;  // their codes
};

// A host that no finding names is healthy if it was `tested`.
std::vector<HostVerdict> judge_hosts(const std::vector<std::string>& hosts, std::span<const Finding> findings,
                                     bool tested);
// The worst first.
std::map<Health, std::vector<std::string>> names_by_verdict(const std::vector<HostVerdict>& hosts);

}  // namespace shardbench
