#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "bench/results/files.h"
#include "bench/results/growing_file.h"
#include "bench/results/host_files.h"
#include "bench/results/kinds.h"
#include "bench/results/outputs.h"

namespace shardbench {

struct RunFiles {
  Outputs outputs;
  Named<std::string> inputs;  // by their flags. No output may replace one.
  RunRecord run;              // as far as it is known at the start
};

struct OutputKind;
class ResultWriters;

// A run's results, saved after each one, so that a killed job keeps what it has finished. Only rank 0 has
// one. The watchdog's thread may end it.
class ResultLog {
 public:
  // Replaces older files at once, so that none can be taken for this run's, unless another run is writing
  // them.
  explicit ResultLog(RunFiles files);
  // In place of a rank 0 that is lost: goes on with the files of the run that began at `time`. Null unless
  // one of them is here, and has no verdict yet.
  static std::unique_ptr<ResultLog> take_over(const Outputs& outputs, const std::string& time);
  ~ResultLog();

  void update_run(const std::function<void(RunRecord&)>& change);
  // Gives the result its kind and origin. `show` then sees it, before a full disk can hide it.
  void add(AnyResult result, const std::function<void()>& show);

  void add_findings(std::vector<Finding> findings);
  // Until a follow-up has better ones.
  void set_provisional_findings(std::vector<Finding> findings);
  // They take the place of the last ones, since a later look knows more, unless those are of a kind that
  // lasts.
  void set_health_findings(std::vector<Finding> findings);

  // These two write the verdict, and return the exit code that goes with it.
  ExitCode complete();
  ExitCode end_early(const std::string& reason, ExitCode code);

  // After the full report has failed.
  void write_brief_page();

  // If the run ended now.
  ExitCode exit_code() const;
  RunRecord run() const;
  std::vector<Outcome> outcomes(size_t first = 0) const;
  std::vector<Finding> findings() const;
  std::vector<HostVerdict> hosts() const;
  // Of the result file.
  std::string text() const;

 private:
  struct File {
    std::string path;
    const OutputKind* kind = nullptr;
    bool is_written = false;
    size_t digest = 0;                     // of what a file of the hosts holds
    std::unique_ptr<GrowingFile> growing;  // for one of the results, until the verdict
  };
  // Each includes the one before.
  enum class Change { Results, Findings, Run, Verdict };

  ResultLog();
  static std::vector<File> files_in(const Outputs& outputs);
  ExitCode conclude(ExitCode otherwise);
  ExitCode code_so_far(ExitCode otherwise) const;
  std::vector<Finding> all_findings() const;
  Judgement judge() const;
  bool is_surplus(const Outcome& outcome, AnyResult result);
  void save(Change change);
  void write(File& file, bool final, const std::optional<Judgement>& judged);

  mutable std::mutex mutex_;
  std::vector<File> files_;
  std::list<OutputLock> locks_;
  bool was_concluded_ = false;  // as the files have it
  RunRecord run_;
  std::vector<Finding> findings_, provisional_findings_, health_findings_;
  std::vector<Outcome> outcomes_;
  std::map<std::pair<std::string, std::string>, int> uses_;   // of each kind and name
  std::set<std::pair<std::string, std::string>> slow_cases_;  // without their rounds
  std::unique_ptr<ResultWriters> writers_;
};

}  // namespace shardbench
