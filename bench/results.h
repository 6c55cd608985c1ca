#pragma once

#include <mutex>
#include <string>

#include "bench/json.h"
#include "bench/options.h"

namespace shardbench {

enum ExitCode : int { kPassed = 0, kWrongNumbers = 1, kBadUsage = 2, kTooSlow = 3, kBroken = 4 };

// A run's results: printed as they come, and saved after each one, so that a killed job keeps what it
// has finished. Only rank 0 has one. The watchdog's thread may end it.
class ResultLog {
 public:
  // Replaces older files at once, so that none can be taken for this run's.
  explicit ResultLog(const Options& options);

  void describe_run(const Json& facts);
  void add(Json result);

  // These two write the verdict, and return the exit code that goes with it.
  ExitCode complete();
  ExitCode end_early(const std::string& reason, ExitCode code);

  Json document() const;

 private:
  ExitCode conclude(ExitCode otherwise);
  void save(bool final) const;

  mutable std::mutex mutex_;
  std::vector<std::string> json_paths_;
  std::vector<std::string> junit_paths_;
  Json document_;
};

// In the folder of --out.
std::string suite_file(const Options& options, const char* name);

std::string to_junit(const Json& document);

}  // namespace shardbench
