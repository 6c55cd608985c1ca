#include "bench/commands/links/print.h"

#include "bench/analysis/links/devices.h"
#include "bench/cli/table.h"
#include "bench/results/statistics.h"

namespace shardbench {
namespace {

using table::percent;
using table::row;

constexpr size_t kLargestMatrix = 16;

void print_matrix(const LinksResult& result) {
  if (result.members.size() == 1 || result.members.size() > kLargestMatrix) return;
  fmt::print("  {:<22}", "GB/s from \\ to");
  for (const LinkMember& member : result.members) fmt::print("{:>8}", member.rank);
  for (const auto& [from, host] : result.members) {
    fmt::print("\n  {:>3} {:<18.18}", from, host);
    for (const Nullable<double>& gbs : result.matrix_gbs[from])
      fmt::print("{:>8}", gbs ? fmt::format("{:.4g}", *gbs) : "-");
  }
  fmt::print("\n\n");
}

void print_routes(const char* name, const RouteSummary& routes) {
  row(name,
      fmt::format("{:.4g} GB/s ({:.4g} to {:.4g}){}, latency {}", routes.typical_gbs, routes.slowest_gbs,
                  routes.fastest_gbs,
                  routes.ceiling ? ", " + percent(routes.ceiling->efficiency) + " of the line rate" : "",
                  format_seconds(routes.latency_s)));
}

}  // namespace

void print_links(const LinksResult& result) {
  fmt::print("\n{}: {} in {}, messages of {}  {}\n", result.outcome.name,
             table::counted(result.members.size(), "rank"), table::counted(result.rounds, "round"),
             table::bytes(result.bytes), table::status(result.outcome));
  print_matrix(result);
  if (result.routes) row("routes", fmt::format("a sample of {}", result.routes->gbs.size()));
  if (result.inside_nodes) print_routes("inside nodes", *result.inside_nodes);
  if (result.between_nodes) print_routes("between nodes", *result.between_nodes);
  for (const DeviceRate& rate : kDeviceRates) {
    std::vector<double> values;
    values.reserve(result.devices.size());
    for (const DeviceRates& device : result.devices) values.push_back(device.*rate.value / rate.per_unit);
    const Spread spread = spread_of(values);
    const std::optional<double> share = result.shares.*rate.share;
    row(rate.name, fmt::format("{:.4g} {} ({:.4g} to {:.4g}){}", spread.median, rate.unit, spread.least,
                               spread.most, share ? ", " + percent(share) + " of the peak" : ""));
  }
  row("suspects",
      (result.suspects.empty() ? "none" : fmt::to_string(fmt::join(result.suspects, ", "))) +
          (result.cleared == 0 ? "" : fmt::format(" ({} cleared by measuring again)", result.cleared)));
  if (result.note) fmt::print("        {}\n", *result.note);
}

}  // namespace shardbench
