#include "bench/commands/collectives/judge.h"

#include "bench/cluster/healthy_rates.h"

namespace shardbench {
namespace {

std::string miss_of_threshold(Session& session, const Thresholds& thresholds, Routine routine,
                              const std::vector<int>& members, const Spreading& spreading, double busbw) {
  std::string missed =
      thresholds.shortfall("the bus bandwidth", busbw, ceiling_gbs(session.hardware(), routine, spreading));
  // The ceiling falls to the network's when a tray leaves its fabric, and would hide just that.
  const auto off = std::ranges::find_first_of(members, session.ranks_off_the_fabric());
  if (!missed.empty() || !thresholds.min_efficiency || off == members.end()) return missed;
  return fmt::format("{} is not on one NVLink fabric with the rest of its rack, so the ceiling is too low",
                     session.control().hosts()[*off]);
}

bool is_like_published(const Session& session, const Series& series) {
  const bool is_float =
      std::ranges::count(std::array{Element::F64, Element::F32, Element::F16, Element::BF16},
                         series.element) > 0;
  return session.measures_gpus() && (!reduces(series.routine) || (is_float && series.op == Operator::Sum));
}

}  // namespace

void judge_speed(Session& session, const Thresholds& thresholds, const Series& series,
                 const std::vector<int>& members, const Spreading& spreading, CollectiveResult& result) {
  if (!result.size || !result.time) return;
  const double busbw = result.time->busbw_gbs;
  const std::optional<LeastRate> least =
      least_busbw(session.hardware(), spreading,
                  {series.routine, result.size->bytes, 1e9 * busbw * result.time->time_s,
                   session.sizes().hop_s, is_like_published(session, series)});
  if (least && session.judges_times() && busbw < least->gbs) {
    const std::vector<std::string>& hosts = session.control().hosts();
    const std::string text =
        fmt::format("{} on {} reaches {:.4g} GB/s, where at least {:.4g} is expected: {}",
                    result.outcome.name, describe_ranks(members, hosts), busbw, least->gbs, least->reason);
    // A wrong description or a common cause must not drain every host. Among several, `links` tells which it
    // is.
    const bool names_a_host = session.options().hardware.empty() && !session.spans_hosts();
    Finding finding = make_finding("below-reference", {}, names_a_host, text);
    if (names_a_host) finding.hosts = {hosts.front()};
    finding.command = result.outcome.command;
    if (session.add_finding(std::move(finding))) result.outcome.set(Status::Slow, text);
  }
  if (std::string missed = miss_of_threshold(session, thresholds, series.routine, members, spreading, busbw);
      !missed.empty())
    result.outcome.set(Status::Slow, std::move(missed));
}

void record_slowest_group(Session& session, const std::vector<CollectiveResult>& groups) {
  const auto busbw_of = [](const CollectiveResult& result) {
    return result.time ? result.time->busbw_gbs : INFINITY;
  };
  const auto slowest = std::ranges::min_element(groups, {}, busbw_of);
  if (slowest == groups.end() || !slowest->time || slowest->sweep.ranks == 1) return;
  const SweepName& sweep = slowest->sweep;
  session.record_rate(
      fmt::format("{} {}{}{}", sweep.collective, sweep.dtype,
                  sweep.op == "sum" || sweep.op == "none" ? "" : " " + sweep.op,
                  sweep.root > 0 ? fmt::format(" root {}", sweep.root) : ""),
      "GB/s", slowest->time->busbw_gbs,
      session.on_cuda() || (session.spans_hosts() && slowest->time->time_s > session.sizes().steady_s()));
}

}  // namespace shardbench
