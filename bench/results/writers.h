// The formats that results are written in. Each part is converted once, since the files are saved after every
// case.
#pragma once

#include <string>

#include "bench/results/growing_file.h"
#include "bench/results/host_files.h"
#include "bench/results/json.h"
#include "bench/results/kinds.h"

namespace shardbench {

class ResultWriters {
 public:
  ResultWriters();

  void set_run(const RunRecord& run);
  // After set_run().
  void set_judgement(const Judgement& judged);
  void add(AnyResult result, const Outcome& outcome, const std::string& label);
  // From a result file. It gets no row in the CSV.
  void add_stored(const Json& keys, const Outcome& outcome);

  const GrowingText& json() const { return json_; }
  const GrowingText& junit() const { return junit_; }
  // A row for each result of `collectives`.
  const GrowingText& csv() const { return csv_; }

 private:
  using Counts = std::map<Status, size_t>;

  void count_junit_cases();

  GrowingText json_, junit_, csv_;
  std::string run_text_, suite_name_, host_cases_;
  Counts of_results_, of_judgement_;
};

}  // namespace shardbench
