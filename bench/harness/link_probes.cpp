#include "bench/harness/link_probes.h"

#include <fmt/format.h>

#include <algorithm>

#include "bench/results/statistics.h"
#include "kernels/random.h"
#include "runtime/library.h"

namespace shardbench {
namespace {

constexpr int kPings = 20;
constexpr int kLevels = 1 << 20;
constexpr int kDeviceRuns = 8;
constexpr int kMostOpenLinks = 4;
// NCCL's own choice of two or one cannot fill a 400G NIC, and also holds for NVLink beside it.
constexpr LinkSettings kLinkSettings{.channels_per_net_peer = 8};
// Only so that nothing is divided by zero.
constexpr double kShortestSeconds = 1e-15;

View as_bytes(const View& view) { return {view.address(), DType::U8, 1, view.bytes()}; }

template <class Work>
double shortest_time(Compute& compute, Stream& stream, int launches, const Work& work) {
  double shortest = INFINITY;
  for (int run = 0; run < kDeviceRuns; ++run) {
    const std::shared_ptr<Event> start = stream.timestamp();
    for (int launch = 0; launch < launches; ++launch) work();
    const std::shared_ptr<Event> end = stream.timestamp();
    compute.synchronize();
    shortest = std::min(shortest, end->seconds_since(*start) / launches);
  }
  return std::max(shortest, kShortestSeconds);
}

}  // namespace

RouteProbe::RouteProbe(Session& session, Compute& compute, const RouteMap& map, int64_t message_bytes,
                       int warmup, int iters)
    : session_(session),
      compute_(compute),
      map_(map),
      message_(compute.empty(DType::F32, 1, ceil_div(message_bytes, 4))),
      answer_(compute.empty(DType::F32, 1, 2)),
      warmup_(warmup),
      iters_(iters) {}

RouteProbe::HostPair RouteProbe::hosts_of(const Direction& route) const {
  return std::minmax(map_.host_of(route.from), map_.host_of(route.to));
}

// A communicator holds one host or two. In a larger one NCCL gives each peer fewer channels, and those would
// be measured in place of the link.
void RouteProbe::connect(const std::vector<Direction>& routes) {
  const auto crosses_rails = [&](const Direction& route) {
    return !map_.inside_a_node(route) && !map_.along_a_rail(route);
  };
  if (map_.ranks_by_host().size() == 2 && std::ranges::any_of(routes, crosses_rails))
    return connect_in_pairs(routes);
  connected_ranks_.clear();
  std::set<HostPair> wanted;
  for (const Direction& route : routes) wanted.insert(hosts_of(route));
  const bool are_first = connected_.empty();
  connected_.insert(wanted.begin(), wanted.end());
  std::vector<int> links(map_.ranks_by_host().size());
  for (const auto& [first, second] : connected_) {
    for (const int host : std::set{first, second}) ++links[host];
  }
  compute_.synchronize();
  if (are_first || std::ranges::max(links) > kMostOpenLinks) {
    session_.reset_links(kLinkSettings);
    connected_ = wanted;
  }
  const int own = map_.host_of(session_.control().rank());
  for (const auto& [first, second] : wanted) {
    if (first != own && second != own) continue;
    std::vector<int> members;
    for (const int host : std::set{first, second})
      std::ranges::copy(map_.ranks_by_host()[host], std::back_inserter(members));
    open(std::move(members));
  }
}

// On two hosts only the routes across rails tell which end of a rail is slow. NCCL would send them through
// the NIC of another GPU (PXN), unless that GPU is no member of the communicator.
void RouteProbe::connect_in_pairs(const std::vector<Direction>& routes) {
  std::set<std::pair<int, int>> wanted;
  for (const auto& [from, to] : routes) wanted.insert(std::minmax(from, to));
  compute_.synchronize();
  if (!std::ranges::includes(connected_ranks_, wanted)) {
    session_.reset_links(kLinkSettings);
    connected_.clear();
    connected_ranks_ = wanted;
  }
  const int own = session_.control().rank();
  for (const auto& [first, second] : wanted) {
    if (first == own || second == own) open({first, second});
  }
}

void RouteProbe::open(std::vector<int> members) {
  members_ = std::move(members);
  compute_.progress().advance("connecting " + describe_ranks(members_, map_.hosts()), true);
  library_ = compute_.device().link("links", members_).library();
  int& channels = channels_.at(map_.inside_a_node({members_.front(), members_.back()}) ? 1 : 0);
  if (channels == 0 && session_.nccl_log() != nullptr)
    channels = session_.nccl_log()->report().p2p_channels_per_peer;
}

// The receiver answers each message, so that the sender's clock stops when the last byte has arrived.
std::vector<double> RouteProbe::round_trips(const Direction& route, const View& message, int count) {
  const bool sends = session_.control().rank() == route.from;
  const auto peer = std::ranges::find(members_, sends ? route.to : route.from) - members_.begin();
  const auto call = [&](bool sending, const View& data) {
    return LibraryCall{.routine = sending ? Routine::Send : Routine::Receive,
                       .root = static_cast<int>(peer),
                       .input = as_bytes(data),
                       .output = as_bytes(data)};
  };
  Batch batch{.per_iteration = 2, .aligned = false, .time_each = true};
  for (int i = 0; i < count; ++i)
    batch.calls.insert(batch.calls.end(), {call(sends, message), call(!sends, answer_)});
  compute_.progress().advance(fmt::format("the link from rank {} to rank {}", route.from, route.to), true);
  return library_->prepare(std::move(batch))();
}

std::vector<RouteSample> RouteProbe::measure(const std::vector<Direction>& routes) {
  connect(routes);
  Control& control = session_.control();
  control.barrier("the start of a round");
  std::vector<double> figures;
  for (const Direction& route : routes) {
    const bool is_own = control.rank() == route.from || control.rank() == route.to;
    const RouteSample own = is_own ? take_part(route) : RouteSample();
    figures.insert(figures.end(), {own.gbs, own.latency_s, static_cast<double>(own.wrong)});
  }
  figures = control.max("the end of a round", std::move(figures));
  std::vector<RouteSample> samples(routes.size());
  for (size_t i = 0; i < samples.size(); ++i)
    samples[i] = {figures[3 * i], figures[3 * i + 1], static_cast<int64_t>(figures[3 * i + 2])};
  return samples;
}

RouteSample RouteProbe::take_part(const Direction& route) {
  const bool sends = session_.control().rank() == route.from;
  const auto draw = [&](int sign, bool accumulate) {
    compute_.run("links.data",
                 RandomIntegers{random_bits(route.from, route.to), 0, kLevels, sign, message_, accumulate});
  };
  sends ? draw(1, false) : compute_.run("links.data", Fill{message_, std::nan("")});
  compute_.synchronize();

  // The first of these connects the two, and waits for the later one.
  const double round_trip = std::ranges::min(round_trips(route, message_.range(0, 1), kPings));
  std::vector<double> seconds;
  int64_t wrong = 0;
  for (int i = -warmup_; i < iters_; ++i) {
    const double each = round_trips(route, message_, 1).front();
    if (i >= 0) seconds.push_back(std::max(each, kShortestSeconds));
    if (!sends) {
      // This leaves zeros, so a message that is lost shows too.
      draw(-1, true);
      const Tensor count = compute_.empty(DType::F64, 1, 1);
      compute_.run("links.check", Sum{message_, Term::IsNonzero, count});
      wrong += static_cast<int64_t>(compute_.read("links.check", count).front());
    }
    // The sender's clock must not start while the receiver checks.
    if (i + 1 < iters_) round_trips(route, answer_, 1);
  }
  if (!sends) return {.wrong = wrong};
  return {static_cast<double>(message_.bytes()) / spread_of(seconds).median / 1e9, round_trip / 2};
}

DeviceProbe::DeviceProbe(Session& session)
    : dtype_(session.on_cuda() ? DType::BF16 : DType::F32),
      side_(session.sizes().gemm_side),
      copy_bytes_(session.sizes().copy_bytes),
      launches_(session.sizes().launches) {}

int64_t DeviceProbe::memory_bytes() const {
  return std::max(3 * side_ * side_ * size_of(dtype_), 2 * copy_bytes_) + kMiB;
}

double DeviceProbe::measure(Compute& compute, size_t rate) const {
  Stream& stream = *compute.compute_stream().stream;
  if (rate == 0) {
    const std::array matrices{compute.empty(dtype_, side_, side_), compute.empty(dtype_, side_, side_),
                              compute.empty(dtype_, side_, side_)};
    // A GPU multiplies zeros faster than numbers, since they draw less power.
    for (uint64_t key = 0; key < 2; ++key) {
      compute.run("links.data",
                  RandomFill{{key, side_, side_, 0, 1}, {0, 0, side_, side_}, 0, matrices.at(key).flat()});
    }
    const auto multiply = [&] {
      compute.run("links.gemm", Matmul{matrices[0], false, matrices[1], true, matrices[2]});
    };
    return 2 * std::pow(static_cast<double>(side_), 3) / shortest_time(compute, stream, launches_, multiply);
  }
  const auto gigabytes = static_cast<double>(copy_bytes_) / 1e9;
  const Tensor to = compute.empty(DType::U8, 1, copy_bytes_);
  if (rate == 1) {
    const Tensor from = compute.empty_like(to);
    return 2 * gigabytes /
           shortest_time(compute, stream, launches_, [&] { stream.copy(to, from); });  // read and written
  }
  const Tensor from = compute.empty_on_host(DType::U8, 1, copy_bytes_);
  return gigabytes / shortest_time(compute, stream, 1, [&] { stream.upload(to, from.data()); });
}

}  // namespace shardbench
