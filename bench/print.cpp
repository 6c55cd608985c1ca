#include "bench/print.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "bench/text.h"

namespace shardbench {
namespace {

// JSON has no NaN: it is stored as null.
double number(const Json& value) { return value.is_number() ? value.get<double>() : std::nan(""); }
std::string text(const Json& value) { return value.is_string() ? value.get<std::string>() : to_text(value); }
std::string bytes(const Json& value) { return format_bytes(number(value)); }
std::string percent(const Json& value) { return fmt::format("{:.1f}%", 100 * number(value)); }

std::string status(const Json& result) {
  std::string word = text(result["status"]);
  if (word != "pass" && word != "skip") std::transform(word.begin(), word.end(), word.begin(), ::toupper);
  return word;
}

void row(const std::string& name, const std::string& value) { fmt::print("  {:<22}{}\n", name, value); }

std::string listed(const Json& values) {
  constexpr size_t kLongest = 32;
  std::string list;
  for (size_t i = 0; i < std::min(values.size(), kLongest); ++i) {
    list += fmt::format("{}{:.4g}", i == 0 ? "" : " ", number(values[i]));
  }
  return values.size() > kLongest ? list + " ..." : list;
}

void print_verify(const Json& result, bool first) {
  if (first) {
    fmt::print("\nverify: three steps against one device\n  {:<6}{:<74}{:>9}{:>9}{:>6}\n", "", "case",
               "error", "bound", "used");
  }
  if (!result.contains("bound")) return fmt::print("  {:<6}{}\n", status(result), text(result["name"]));
  fmt::print("  {:<6}{:<74}{:>9.1e}{:>9.1e} {:>4.0f}%\n", status(result), text(result["name"]),
             number(result["worst_error"]), number(result["bound"]), 100 * number(result["bound_used"]));
}

void print_collective(const Json& result, bool first) {
  if (first) {
    fmt::print("\n{} of {} on {} ranks\n  {:<6}{:>12}{:>14}{:>12}{:>12}{:>12}{:>8}\n",
               text(result["collective"]), text(result["dtype"]), text(result["ranks"]), "", "bytes",
               "placement", "time", "algbw GB/s", "busbw GB/s", "wrong");
  }
  if (!result.contains("time_s")) return fmt::print("  {:<6}{}\n", status(result), text(result["name"]));
  fmt::print("  {:<6}{:>12}{:>14}{:>12}{:>12.3f}{:>12.3f}{:>8}\n", status(result), text(result["bytes"]),
             result["in_place"] == true ? "in place" : "out of place",
             format_seconds(number(result["time_s"])), number(result["algbw_gbs"]),
             number(result["busbw_gbs"]), text(result["wrong"]));
}

void print_patterns(const Json& result) {
  if (result.contains("attention")) {
    const Json& attention = result["attention"];
    row("attention FLOPs", listed(attention["flops_by_ring_rank"]) + " by ring rank");
    row("  formula", listed(attention["flops_by_ring_rank_formula"]));
    row("  efficiency", fmt::format("{} (formula {})", percent(attention["efficiency"]),
                                    percent(attention["efficiency_formula"])));
  }
  if (result.contains("experts")) {
    const Json& experts = result["experts"];
    row("rows by expert", fmt::format("{} (busiest {:.2f} x the mean)", listed(experts["load_by_expert"]),
                                      number(experts["imbalance"])));
    row("rows by rank", listed(experts["load_by_rank"]));
    row("dropped, padding",
        fmt::format("{} ({}), {}", text(experts["dropped_tokens"]), percent(experts["dropped_fraction"]),
                    percent(experts["padding_waste"])));
    if (experts.contains("all_to_all_gbs")) {
      row("all-to-all", fmt::format("{:.3g} GB/s a rank", number(experts["all_to_all_gbs"])));
    }
  }
  if (result.contains("pipeline")) {
    const Json& pipeline = result["pipeline"];
    const std::string measured =
        pipeline.contains("bubble_fraction") ? percent(pipeline["bubble_fraction"]) + " measured, " : "";
    row("bubble", measured + percent(pipeline["bubble_fraction_simulated"]) + " simulated at equal costs");
    row("live microbatches", fmt::format("{} (simulated {})", listed(pipeline["peak_live"]),
                                         listed(pipeline["peak_live_simulated"])));
  }
}

void print_groups(const Json& groups) {
  for (const auto& [name, list] : groups.items()) {
    std::string line;
    for (const Json& group : list) {
      line += fmt::format("{{{}}}{} ", fmt::join(group["ranks"].get<std::vector<int>>(), ","),
                          group.value("crosses_nodes", false) ? "*" : "");
    }
    const bool crosses = line.find('*') != std::string::npos;
    row(name + " groups", line + (crosses                                  ? " (* crosses nodes)"
                                  : list.front().contains("crosses_nodes") ? " (within nodes)"
                                                                           : ""));
  }
}

// A step or an estimate.
void print_job(const Json& result) {
  fmt::print("\n{}: {} ({})  {}\n", text(result["kind"]), text(result["name"]), text(result["origin"]),
             status(result));
  if (!result.contains("peak_bytes")) return;
  row("job", fmt::format("{} parameters, {} layers, {} sequences of {} tokens, {} ranks",
                         result["parameters"].get<int64_t>(), text(result["model"]["layers"]),
                         text(result["global_batch"]), text(result["seq"]), text(result["ranks"])));
  if (result.contains("step_time_s")) {
    row("step time", fmt::format("{} (median of {}, {} to {})", format_seconds(number(result["step_time_s"])),
                                 text(result["iters"]), format_seconds(number(result["step_time_min_s"])),
                                 format_seconds(number(result["step_time_max_s"]))));
    row("throughput", fmt::format("{:.0f} tokens/s, {:.1f} GFLOP/s a rank", number(result["tokens_per_s"]),
                                  number(result["flops_per_s_per_rank"]) / 1e9));
    row("loss", fmt::format("{:.4f}", number(result["loss"])));
  } else {
    row("FLOPs per token", fmt::format("{:.4g}", number(result["flops_per_token"])));
  }
  const auto beside_formula = [&](const Json& counted, const Json& formula) {
    if (counted.is_null() || formula.is_null()) return bytes(counted.is_null() ? formula : counted);
    return fmt::format("{} (formula {}: {})", bytes(counted), bytes(formula),
                       counted == formula ? "equal" : "DIFFERENT");
  };
  row("sent by all ranks", beside_formula(result["bytes_sent"], result.value("bytes_sent_formula", Json())));
  for (const auto& [group, sent] : result["bytes_by_group"].items()) {
    row("  " + group, beside_formula(sent.value("counted", Json()), sent["formula"]));
  }
  row("state per rank", beside_formula(result["state_bytes"], result.value("state_bytes_formula", Json())));
  row("activations, buffers", bytes(result["activation_bytes"]));
  row("peak per rank",
      bytes(result["peak_bytes"]) + (result["peak_pinned_bytes"] == 0
                                         ? ""
                                         : ", and " + bytes(result["peak_pinned_bytes"]) + " on the host"));
  print_patterns(result);
  if (result.contains("groups")) print_groups(result["groups"]);

  if (!result.contains("check")) return;
  const Json& findings = result["check"]["findings"];
  if (findings.empty()) {
    row("check", fmt::format("no race, disagreement or deadlock in {} operations",
                             text(result["check"]["operations"])));
  }
  for (const Json& finding : findings) row(text(finding["defect"]), text(finding["message"]));
}

void print_timeline(const Json& result) {
  constexpr double kWidest = 400;
  double shortest = number(result["makespan"]);
  for (const Json& rank : result["timeline"]) {
    for (const Json& action : rank) {
      if (action["end"] != action["start"]) {
        shortest = std::min(shortest, number(action["end"]) - number(action["start"]));
      }
    }
  }
  const double cell = 2.0 + static_cast<double>(std::to_string(result["microbatches"].get<int>() - 1).size());
  const double scale = std::min(cell / shortest, kWidest / number(result["makespan"]));
  int index = 0;
  for (const Json& rank : result["timeline"]) {
    std::string line(std::lround(number(result["makespan"]) * scale), '.');
    std::vector<int> stages;  // in the order that the rank first runs them
    for (const Json& action : rank) {
      if (std::ranges::count(stages, action["stage"].get<int>()) == 0) stages.push_back(action["stage"]);
      std::string name = text(action["action"]) + text(action["microbatch"]);
      if ((std::ranges::find(stages, action["stage"].get<int>()) - stages.begin()) % 2 == 1) {
        name.front() = static_cast<char>(std::tolower(name.front()));
      }
      const int64_t from = std::lround(number(action["start"]) * scale);
      name.resize(std::lround(number(action["end"]) * scale) - from, ' ');
      line.replace(from, name.size(), name);
    }
    fmt::print("  rank {:<3}{}\n", index++, line);
  }
  fmt::print(
      "\n  F forward, B backward, I input gradient, W weight gradient, . idle; lower case on a rank's "
      "second, fourth, ... stage\n\n");
}

void print_schedule(const Json& result) {
  fmt::print("schedule: {}\n\n", text(result["name"]));
  print_timeline(result);
  fmt::print("  {:<22}{:>12}{:>14}\n", "", "simulated", "closed form");
  for (const auto& [name, key] : {std::pair{"makespan", "makespan"},
                                  {"bubble (idle / total)", "bubble_fraction"},
                                  {"peak activations", "peak_activations"}}) {
    const Json& formula = result[key + std::string("_formula")];
    fmt::print("  {:<22}{:>12.6g}{:>14}\n", name, number(result[key]),
               formula.is_null() ? "none applies" : fmt::format("{:.6g}", number(formula)));
  }
}

}  // namespace

void print_error(const std::string& message) {
  std::fflush(stdout);
  fmt::print(stderr, "shardbench: error: {}\n", message);
}

void print_note(const std::string& message) {
  fmt::print("{}\n", message);
  std::fflush(stdout);
}

void print_heading(const Json& run) {
  const size_t hosts = run["hosts"].size();
  print_note(fmt::format("shardbench {}: {} rank{} on {} host{}, backend {} ({})",
                         text(run["versions"]["shardbench"]), text(run["ranks"]),
                         run["ranks"] == 1 ? "" : "s", hosts, hosts == 1 ? "" : "s", text(run["backend"]),
                         text(run["devices"][0]["name"])));
  if (run["origin"] == "stand-in") {
    print_note("This is the stand-in: no GPU is involved, and no time below is a GPU's.");
  }
  if (run["origin"] == "measured on a shared GPU") {
    print_note(
        "With --share-gpu all traffic takes sockets: the checks cover no real link, and the times mean "
        "nothing.");
  }
}

void print_info(const Json& run) {
  fmt::print("\nversions\n");
  for (const auto& [name, version] : run["versions"].items()) row(name, text(version));
  fmt::print("\ndevices\n");
  for (const Json& device : run["devices"]) {
    std::string line =
        fmt::format("{}: {}, {}", text(device["host"]), text(device["name"]), bytes(device["memory_bytes"]));
    for (const char* key : {"cores", "ordinal", "pci", "compute_capability", "nccl_launch_order"}) {
      if (device.contains(key)) line += fmt::format(", {} {}", key, text(device[key]));
    }
    row("rank " + text(device["rank"]), line);
  }
  fmt::print("\nenvironment{}\n", run["environment"].empty() ? ": nothing that matters is set" : "");
  for (const auto& [name, value] : run["environment"].items()) fmt::print("  {}={}\n", name, text(value));
}

void print_result(const Json& result, const Json& previous) {
  const auto changed = [&](const char* key) {
    return previous.value(key, Json()) != result.value(key, Json());
  };
  if (result["kind"] == "verify") {
    print_verify(result, changed("kind"));
  } else if (result["kind"] == "collective") {
    print_collective(result, changed("collective"));
  } else if (result["kind"] == "schedule") {
    print_schedule(result);
  } else {
    print_job(result);
  }
  if (result.contains("warning")) fmt::print("        warning: {}\n", text(result["warning"]));
  if (result.contains("reason")) fmt::print("        {}\n", text(result["reason"]));
  if (result["status"] == "fail" && result.contains("command")) {
    fmt::print("        again: {}\n", text(result["command"]));
  }
  std::fflush(stdout);
}

void print_summary(const Json& document) {
  if (document["results"].empty()) return;
  std::map<std::string, int> counts;
  for (const Json& result : document["results"]) ++counts[result["status"]];
  const Json& run = document["run"];
  print_note(fmt::format("\nverdict: {} ({} of {} cases passed, {} skipped; {})", text(run["verdict"]),
                         counts["pass"], document["results"].size() - counts["skip"], counts["skip"],
                         text(run["origin"])));
  if (run.contains("error")) print_error(text(run["error"]));
}

}  // namespace shardbench
