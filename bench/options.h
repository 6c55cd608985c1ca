// The command line, as plain data. What the user left out stays unset, because defaults depend on the
// command, the backend and the layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/job.h"

namespace shardbench {

struct JobRequest {
  std::optional<std::string> model;
  std::optional<int64_t> layers, hidden, heads, kv_heads, head_dim, ffn, vocab, experts, top_k;
  std::optional<int64_t> seq, micro_batch;
  std::optional<int> microbatches;
  std::optional<DType> dtype, grad_dtype;
  double dropout = 0;
  double attention_gain = 1;
  uint64_t seed = 0;
  Routing routing;
  std::optional<double> expert_buffer;

  Layout layout;
  std::optional<int> dp, chunks;
  std::optional<int64_t> bucket_bytes;
  bool has_layout = false;
};

struct SweepRequest {
  std::vector<std::string> collectives;
  std::optional<int64_t> min_bytes, max_bytes, step_bytes, step_factor;
  DType dtype = DType::F32;
};

enum class Command { Suite, Verify, Step, Collectives, Info, Estimate, Schedule, Report };

struct Options {
  Command command = Command::Info;
  std::string command_line;
  JobRequest job;
  SweepRequest sweep;

  std::string backend = "auto";
  bool share_gpu = false;
  std::optional<int> expect_ranks, expect_hosts;
  int threads = 1;
  std::optional<int> iters, warmup;
  double timeout_seconds = 300;
  std::string label;
  std::string json, junit, out, dump, plot;

  std::string preset = "quick";
  int world = 1;
  bool check = false;
  bool groups = false;
  std::optional<int> ranks_per_node;
  std::vector<double> costs{1, 1, 1};
  std::vector<std::string> files;
};

struct ParsedCommandLine {
  Options options;
  std::string message;  // the answer to --help or --version; if set, there is nothing to run
};

// Throws a UsageError.
ParsedCommandLine parse_command_line(const std::vector<std::string>& arguments);

// "64K", "1.5M", "2GiB": powers of 1024, as nccl-tests reads them.
int64_t parse_bytes(const std::string& flag, const std::string& text);

}  // namespace shardbench
