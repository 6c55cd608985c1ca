#include "bench/options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>

#include "bench/collectives.h"
#include "bench/text.h"
#include "runtime/error.h"

namespace shardbench {
namespace {

using Text = const std::string&;

constexpr int kMostRanks = 1 << 20;
constexpr int64_t kLargestSize = 1 << 24;
constexpr std::array<std::string_view, 3> kTypeNames{"fp64", "fp32", "bf16"};  // in the order of DType

// CLI11's own conversions read "010" as octal and let "nan" through a range check.
template <class Number>
Number parse_number(Text flag, Text text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    throw UsageError("{} needs a {}number from {} to {}, not '{}'", flag,
                     std::is_integral_v<Number> ? "whole " : "", least, most, text);
  }
  return value;
}

template <class Names>
size_t parse_choice(Text flag, Text text, const Names& names) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) throw UsageError("{} is one of {}, not '{}'", flag, fmt::join(names, ", "), text);
  return found - names.begin();
}

// Adds flags to one command, under one heading of its help.
class Flags {
 public:
  Flags(CLI::App* app, std::string heading, bool* any_given = nullptr)
      : app_(app), heading_(std::move(heading)), any_given_(any_given) {}

  // `read` gets the flag's name, for its errors, and the value: the last one, or each if the flag `repeats`.
  CLI::Option* value(Text names, Text type, Text help, const std::function<void(Text, Text)>& read,
                     bool repeats = false) const {
    const std::string flag =
        names.substr(names.find("--"), names.find(',', names.find("--")) - names.find("--"));
    const auto on_values = [read, flag, repeats, given = any_given_](const CLI::results_t& texts) {
      if (given != nullptr) *given = true;
      for (Text text : texts) {
        // An empty variable in a script would otherwise make a flag swallow the next one.
        if (text.starts_with("--")) throw UsageError("{} needs a value, and is followed by {}", flag, text);
        if (repeats || &text == &texts.back()) read(flag, text);
      }
      return true;
    };
    return app_->add_option(names, on_values, help)->type_name(type)->group(heading_)->take_all();
  }

  void toggle(Text names, bool& target, Text help, bool value = true) const {
    const auto on_flag = [&target, value, given = any_given_] {
      if (given != nullptr) *given = true;
      target = value;
    };
    app_->add_flag_callback(names, on_flag, help)->group(heading_);
  }

  template <class Target, class Number>
  CLI::Option* number(Text names, Target& target, Number least, std::type_identity_t<Number> most,
                      Text help) const {
    return value(
        names, std::is_integral_v<Number> ? "N" : "X", help,
        [&target, least, most](Text flag, Text text) { target = parse_number(flag, text, least, most); });
  }

  template <class Enum, class Target, class Names>
  void choice(Text names, Target& target, const Names& choices, Text help) const {
    value(names, fmt::format("{}", fmt::join(choices, "|")), help, [&target, choices](Text flag, Text text) {
      target = static_cast<Enum>(parse_choice(flag, text, choices));
    });
  }

  void word(Text names, std::string& target, const std::vector<std::string>& choices, Text help) const {
    value(names, fmt::format("{}", fmt::join(choices, "|")), help,
          [&target, choices](Text flag, Text text) { target = choices[parse_choice(flag, text, choices)]; });
  }

  template <class Target>
  CLI::Option* text(Text names, Text type, Target& target, Text help) const {
    return value(names, type, help, [&target](Text flag, Text given) {
      if (given.empty()) throw UsageError("{} is empty", flag);
      target = given;
    });
  }

  void bytes(Text names, std::optional<int64_t>& target, Text help) const {
    value(names, "BYTES", help, [&target](Text flag, Text text) { target = parse_bytes(flag, text); });
  }

  void list(Text names, Text type, Text help, const std::function<void(Text, Text)>& read_item) const {
    value(
        names, type, help,
        [read_item](Text flag, Text text) {
          for (Text item : split(text, ',')) read_item(flag, item);
        },
        true);
  }

 private:
  CLI::App* app_;
  std::string heading_;
  bool* any_given_;
};

void add_model_flags(CLI::App* app, JobRequest& job) {
  const Flags flags(app, "Model");
  const auto size = [&](Text name, std::optional<int64_t>& target, Text help) {
    flags.number(name, target, int64_t{1}, kLargestSize, help);
  };
  flags.text("--model", "PRESET|FILE|DIR", job.model,
             fmt::format("A Hugging Face config.json, or one of {}", fmt::join(preset_names(), ", ")));
  size("--layers", job.layers, "Transformer layers");
  size("--hidden", job.hidden, "Hidden size");
  size("--heads", job.heads, "Query heads");
  size("--kv-heads", job.kv_heads, "Key and value heads");
  size("--head-dim", job.head_dim, "Size of a head");
  size("--ffn", job.ffn, "Width of the MLP, or of each expert");
  size("--vocab", job.vocab, "Vocabulary size");
  size("--seq", job.seq, "Length of the whole sequence");
  size("--micro-batch", job.micro_batch, "Sequences per microbatch");
  flags.number("--microbatches", job.microbatches, 1, 1 << 16, "Microbatches per step");
  flags.choice<DType>("--dtype", job.dtype, kTypeNames, "Type of weights and activations");
  flags.choice<DType>("--grad-dtype", job.grad_dtype, kTypeNames,
                      "Type of bf16 training's gradients (default fp32)");
  flags.number("--dropout", job.dropout, 0.0, 0.99, "Residual dropout (default 0, whatever the config says)");
  flags.number("--attention-gain", job.attention_gain, 1e-3, 1e3,
               "Scales the attention scores, to stress the softmax");
  flags.number("--seed", job.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max(),
               "Seed of weights and data");
}

void add_expert_flags(CLI::App* app, JobRequest& job) {
  const Flags flags(app, "Experts");
  Routing& routing = job.routing;
  flags.number("--experts", job.experts, int64_t{1}, 1 << 12, "Experts per layer");
  flags.number("--top-k", job.top_k, int64_t{1}, 1 << 12, "Experts per token");
  flags.value(
      "--routing", "learned|uniform|zipf:S|one-expert", "Who chooses a token's experts",
      [&routing](Text flag, Text text) {
        const bool zipf = text.starts_with("zipf:");
        if (zipf) {
          routing.zipf_exponent = parse_number(flag + " zipf:S", text.substr(text.find(':') + 1), 0.0, 100.0);
        }
        constexpr std::array<std::string_view, 4> kNames{"learned", "uniform", "zipf:S", "one-expert"};
        routing.kind = zipf ? RoutingKind::Zipf : static_cast<RoutingKind>(parse_choice(flag, text, kNames));
      });
  flags.number("--aux-loss", routing.aux_loss, 0.0, 1e3, "Weight of the load-balancing loss (default 0)");
  flags.number("--capacity-factor", routing.capacity_factor, 1e-3, 1e3,
               "Drop what exceeds this multiple of an even load");
  flags.toggle("--no-pad", routing.pad, "With a capacity, send only the rows that are used", false);
  flags.number("--expert-buffer", job.expert_buffer, 0.0, 1e6,
               "Receive buffer in multiples of an even load; 0 for the worst case");
}

void add_schedule_flags(const Flags& flags, JobRequest& job) {
  flags.number("--pp", job.layout.pp, 1, 1 << 10, "Pipeline ranks");
  flags.choice<ScheduleKind>("--schedule", job.layout.schedule, kScheduleNames,
                             "Pipeline schedule (default 1f1b)");
  flags.number("--chunks", job.chunks, 1, 1 << 8, "Stages per rank of the interleaved schedule (default 2)");
}

void add_layout_flags(CLI::App* app, JobRequest& job) {
  const Flags flags(app, "Layout", &job.has_layout);
  Layout& layout = job.layout;
  flags.number("--dp", job.dp, 1, kMostRanks, "Data-parallel ranks (default: those left over)");
  flags.number("--zero", layout.zero, 0, 3, "ZeRO stage; 0 is DDP");
  flags.number("--dp-shard", layout.dp_shard, 1, kMostRanks,
               "Shard ZeRO within groups of this many ranks (HSDP)");
  flags.bytes("--bucket-size", job.bucket_bytes,
              "Gradient bytes per collective (default 25M; 64K in verify)");
  flags.number("--tp", layout.tp, 1, 1 << 10, "Tensor-parallel ranks");
  flags.toggle("--sp", layout.sp, "Megatron sequence parallelism over the tp ranks");
  flags.number("--ulysses", layout.ulysses, 1, 1 << 10, "Ulysses ranks");
  flags.number("--ring", layout.ring, 1, 1 << 14, "Ring-attention ranks");
  flags.choice<RingOrder>("--ring-order", layout.ring_order, kRingOrderNames,
                          "How the ring splits a sequence");
  flags.number("--ep", layout.ep, 1, kMostRanks, "Expert-parallel ranks, taken from the data ranks");
  add_schedule_flags(flags, job);
  flags.list("--layer-split", "N,N,...", "Layers of each stage", [&layout](Text flag, Text item) {
    layout.layer_split.push_back(parse_number(flag, item, int64_t{0}, kLargestSize));
  });
  flags.choice<Recompute>("--recompute", layout.recompute, kRecomputeNames,
                          "What the backward pass computes again");
  flags.list("--offload", "optimizer,activations", "What waits in pinned host memory",
             [&layout](Text flag, Text item) {
               const bool optimizer = parse_choice(flag, item, std::array{"optimizer", "activations"}) == 0;
               (optimizer ? layout.offload_optimizer : layout.offload_activations) = true;
             });
  flags.choice<bool>("--overlap", layout.overlap, std::array{"off", "on"},
                     "Run communication beside compute (default on)");
  flags.value("--order", "AXIS,...", "Rank order, fastest first (default tp,ulysses,ring,dp,pp)",
              [&layout](Text flag, Text text) {
                layout.order = split(text, ',');
                for (Text axis : layout.order) {
                  parse_choice(flag, axis, Layout().order);
                  if (std::ranges::count(layout.order, axis) > 1) {
                    throw UsageError("{} {} names {} twice", flag, text, axis);
                  }
                }
                for (Text axis : Layout().order) {
                  if (std::ranges::count(layout.order, axis) == 0) layout.order.push_back(axis);
                }
              });
}

void add_job_flags(CLI::App* app, JobRequest& job) {
  add_model_flags(app, job);
  add_expert_flags(app, job);
  add_layout_flags(app, job);
}

void add_sweep_flags(CLI::App* app, SweepRequest& sweep) {
  const Flags flags(app, "Sweep");
  flags.list(
      "--collective", "NAME,...", fmt::format("Of {} (default all)", fmt::join(kCollectiveNames, ", ")),
      [&sweep](Text flag, Text item) {
        sweep.collectives.emplace_back(kCollectiveNames.at(parse_choice(flag, item, kCollectiveNames)));
      });
  flags.bytes("-b,--minbytes", sweep.min_bytes, "First size");
  flags.bytes("-e,--maxbytes", sweep.max_bytes, "Last size");
  flags.bytes("-i,--stepbytes", sweep.step_bytes, "Added to the size at each step");
  flags.number("-f,--stepfactor", sweep.step_factor, int64_t{1}, 1 << 20,
               "Multiplies the size at each step, if above 1");
  flags.value("-d,--datatype,--dtype", "TYPE", "float (fp32), double (fp64) or bfloat16 (bf16)",
              [&sweep](Text flag, Text text) {
                constexpr std::array kNames{"double", "float", "bfloat16", "fp64", "fp32", "bf16"};
                sweep.dtype = static_cast<DType>(parse_choice(flag, text, kNames) % kTypeNames.size());
              });
}

void add_output_flags(CLI::App* app, Options& options) {
  const Flags flags(app, "Output");
  flags.text("--json", "FILE", options.json, "Result file, replaced after every case");
  flags.text("--junit", "FILE", options.junit, "JUnit XML file");
  flags.text("--label", "TEXT", options.label, "Names the run in its results");
}

void add_cluster_flags(CLI::App* app, Options& options) {
  const Flags flags(app, "Cluster");
  flags.word("--backend", options.backend, {"auto", "cuda", "cpu"},
             "auto takes the CPU only if no rank has a GPU");
  flags.number("--expect-ranks", options.expect_ranks, 1, kMostRanks,
               "Refuse to run on another number of ranks");
  flags.number("--expect-hosts", options.expect_hosts, 1, kMostRanks,
               "Refuse to run on another number of hosts");
  flags.number("--threads", options.threads, 1, 1 << 10, "Threads for the CPU's matrix products (default 1)");
  flags.number("--timeout", options.timeout_seconds, 0.1, 1e7,
               "Seconds without progress that end the job (default 300)");
  flags.toggle("--share-gpu", options.share_gpu, "Let ranks share a GPU, for correctness only");
  add_output_flags(app, options);
}

void add_timing_flags(CLI::App* app, Options& options) {
  const Flags flags(app, "Timing");
  flags.number("-n,--iters", options.iters, 1, 1 << 24, "Timed iterations");
  flags.number("-w,--warmup,--warmup_iters", options.warmup, 0, 1 << 24, "Untimed iterations before them");
}

void add_commands(CLI::App& app, Options& options) {
  const auto command = [&](Command which, Text name, Text help) {
    return app.add_subcommand(name, help)->callback([&options, which] { options.command = which; });
  };
  CLI::App* suite =
      command(Command::Suite, "suite", "The main job: verify, collectives and step, ending in a report");
  Flags(suite, "Options")
      .word("--preset", options.preset, {"quick", "ci", "acceptance"}, "How much to run (default quick)");
  Flags(suite, "Options")
      .text("--out", "DIR", options.out, "Gets results.json, junit.xml and report.html")
      ->required();
  add_timing_flags(suite, options);

  CLI::App* verify = command(Command::Verify, "verify",
                             "Check one layout, or without layout flags every pattern, against one device");
  Flags(verify, "Options")
      .text("--dump", "DIR", options.dump, "Write the first step in Hugging Face's format");
  add_job_flags(verify, options.job);

  CLI::App* step = command(Command::Step, "step", "Time a training step, and count its bytes and memory");
  add_job_flags(step, options.job);
  add_timing_flags(step, options);

  CLI::App* collectives =
      command(Command::Collectives, "collectives", "Time and check collectives over a range of sizes");
  add_sweep_flags(collectives, options.sweep);
  add_timing_flags(collectives, options);

  CLI::App* info = command(Command::Info, "info", "Show devices, versions and the settings that matter");
  for (CLI::App* on_cluster : {suite, verify, step, collectives, info}) {
    add_cluster_flags(on_cluster, options);
  }

  CLI::App* estimate =
      command(Command::Estimate, "estimate", "A layout's memory and bytes, without a cluster");
  const Flags estimating(estimate, "Options");
  estimating.number("--world", options.world, 1, kMostRanks, "Number of ranks")->required();
  estimating.toggle("--check", options.check, "Prove the step free of races and deadlocks, on every rank");
  estimating.toggle("--groups", options.groups, "Print every group of ranks");
  estimating.number("--ranks-per-node", options.ranks_per_node, 1, kMostRanks,
                    "Say which groups cross nodes");
  add_job_flags(estimate, options.job);

  CLI::App* schedule =
      command(Command::Schedule, "schedule", "A pipeline schedule's timeline, without a cluster");
  const Flags scheduling(schedule, "Options");
  add_schedule_flags(scheduling, options.job);
  scheduling.number("--microbatches", options.job.microbatches, 1, 1 << 12,
                    "Microbatches per step (default 2 x pp)");
  scheduling.value("--costs", "F,I,W",
                   "Forward, input and weight gradient of a rank's whole share (default 1,1,1)",
                   [&options](Text flag, Text text) {
                     const std::vector<std::string> items = split(text, ',');
                     if (items.size() != options.costs.size()) {
                       throw UsageError("{} takes three numbers, F,I,W, not '{}'", flag, text);
                     }
                     for (size_t i = 0; i < items.size(); ++i) {
                       options.costs[i] = parse_number(flag, items[i], i == 0 ? 1e-9 : 0.0, 1e9);
                     }
                   });
  scheduling.text("--plot", "FILE.png", options.plot, "Draw the timeline");
  for (CLI::App* offline : {estimate, schedule}) {
    add_output_flags(offline, options);
    const Flags common(offline, "Without effect here, so that a script can pass them to every command");
    common.word("--backend", options.backend, {"auto", "cuda", "cpu"}, "");
    common.number("--timeout", options.timeout_seconds, 0.1, 1e7, "");
  }

  CLI::App* report = command(Command::Report, "report", "Turn result files into report.html and its figures");
  report->add_option("files", options.files, "Result files")->type_name("FILE")->required();
  Flags(report, "Options").text("--out", "DIR", options.out, "Gets the report")->required();
}

}  // namespace

int64_t parse_bytes(Text flag, Text text) {
  constexpr double kLargest = 1e15;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const std::string unit = CLI::detail::to_lower(std::string(end, text.data() + text.size()));
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit.front());
  const bool known = power != std::string_view::npos &&
                     (unit.size() <= 1 || unit.substr(1) == "b" || unit.substr(1) == "ib");
  if (known) value *= std::pow(1024.0, static_cast<double>(power));
  if (error != std::errc() || !known || !(value >= 1 && value <= kLargest)) {
    throw UsageError("{} needs a size of at least one byte, such as 512, 64K, 25M or 1G, not '{}'", flag,
                     text);
  }
  return static_cast<int64_t>(value);
}

ParsedCommandLine parse_command_line(const std::vector<std::string>& arguments) {
  ParsedCommandLine parsed;
  CLI::App app(
      "Trains transformer layers under every parallel pattern, checks them against one device, and times "
      "them.\nRun it as: mpirun -np N shardbench COMMAND",
      "shardbench");
  app.set_version_flag("--version", "shardbench " SHARDBENCH_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  add_commands(app, parsed.options);
  const auto help_hint = [&] {
    return app.get_subcommands().empty()
               ? "shardbench --help"
               : "shardbench " + app.get_subcommands().front()->get_name() + " --help";
  };
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
    if (app.get_subcommands().empty()) throw UsageError("no command was given; see {}", help_hint());
  } catch (const CLI::CallForHelp&) {
    parsed.message = app.help();
  } catch (const CLI::CallForVersion& version) {
    parsed.message = std::string(version.what()) + "\n";
  } catch (const CLI::ExtrasError&) {
    throw UsageError("unknown argument '{}'; see {}", app.remaining(true).front(), help_hint());
  } catch (const CLI::ParseError& error) {
    throw UsageError("{}; see {}", error.what(), help_hint());
  }
  parsed.options.command_line = "shardbench";
  for (Text argument : arguments) parsed.options.command_line += " " + shell_quoted(argument);
  return parsed;
}

}  // namespace shardbench
