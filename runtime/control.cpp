#include "runtime/control.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <numeric>
#include <optional>

#include "runtime/error.h"
#include "runtime/mpi_support.h"
#include "runtime/watchdog.h"

namespace shardbench {
namespace {

constexpr char kUsageMark = 'u';
constexpr char kFailureMark = 'f';

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Before the watchdog starts and after it stops. The grace is for MPI's own work under a short timeout.
Deadline deadline_for(const char* activity, double timeout_seconds) {
  constexpr double kGraceSeconds = 6;
  const double seconds = timeout_seconds + kGraceSeconds;
  return {seconds, fmt::format("MPI did not {} within {:g} s on {}: a rank is missing or cannot be reached",
                               activity, seconds, host_name())};
}

// A length, then the bytes in pieces. `post` is MPI_Isend or MPI_Irecv.
template <class Post>
void transfer(std::string& bytes, int peer, MPI_Comm comm, const Post& post) {
  MPI_Request request = MPI_REQUEST_NULL;
  int64_t length = std::ssize(bytes);
  check_mpi(post(&length, 1, MPI_INT64_T, peer, 0, comm, &request), "a control message");
  await(request);
  bytes.resize(length);
  for (int64_t first = 0; first < length; first += kLargestMpiMessage) {
    const auto count = static_cast<int>(std::min(kLargestMpiMessage, length - first));
    check_mpi(post(bytes.data() + first, count, MPI_CHAR, peer, 0, comm, &request), "a control message");
    await(request);
  }
}

// Gathers and broadcasts take a tree, so that no rank talks to more than a few. A rank's subtree is the run
// of ranks that follows it.
struct TreePlace {
  struct Child {
    int rank = 0;
    size_t members = 0;  // of its subtree
  };

  std::optional<int> parent;
  std::vector<Child> children;
};

TreePlace place_in_tree(int rank, std::span<const int> ranks) {
  constexpr size_t kMostChildren = 8;
  TreePlace place;
  auto own = static_cast<size_t>(std::ranges::find(ranks, rank) - ranks.begin());
  for (;;) {
    const std::span<const int> below = ranks.subspan(1);
    const size_t each = (below.size() + kMostChildren - 1) / kMostChildren;
    const auto subtree = [&](size_t first) {
      return below.subspan(first, std::min(each, below.size() - first));
    };
    if (own == 0) {
      for (size_t first = 0; first < below.size(); first += each)
        place.children.push_back({below[first], subtree(first).size()});
      return place;
    }
    place.parent = ranks.front();
    ranks = subtree((own - 1) / each * each);
    own = (own - 1) % each;
  }
}

// Several ranks' bytes as one message: each is followed by its length.
std::string join_parts(std::vector<std::string> parts) {
  std::string joined;
  for (std::string& part : parts) {
    const size_t length = part.size();
    joined.empty() ? joined = std::move(part) : joined += part;
    joined.append(reinterpret_cast<const char*>(&length), sizeof length);
  }
  return joined;
}

void split_parts(std::string joined, std::span<std::string> parts) {
  for (size_t i = parts.size(); i-- > 0;) {
    size_t length = 0;
    ensure(joined.size() >= sizeof length, "a control message is too short");
    std::memcpy(&length, joined.data() + joined.size() - sizeof length, sizeof length);
    joined.resize(joined.size() - sizeof length);
    ensure(joined.size() >= length, "a control message is too short");
    if (i == 0) break;
    parts[i] = joined.substr(joined.size() - length);
    joined.resize(joined.size() - length);
  }
  parts.front() = std::move(joined);
}

// Tells the watchdog that the rank waits for others, for as long as it lives.
class Waiting {
 public:
  Waiting(Progress& progress, const std::string& label)
      : progress_(progress), after_("the work after " + label) {
    progress.advance(label, true);
  }
  ~Waiting() { progress_.advance(after_, false); }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

 private:
  Progress& progress_;
  std::string after_;
};

template <class T>
std::vector<T> reduce(std::vector<T> values, MPI_Datatype type, MPI_Op operation, MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), type, operation,
                           comm, &request),
            "MPI_Iallreduce");
  await(request);
  return values;
}

}  // namespace

struct Control::Channel {
  MPI_Comm comm = MPI_COMM_NULL;
  std::optional<Watchdog> watchdog;
  double timeout_seconds = 0;
};

Control::Control(double timeout_seconds) : channel_(std::make_unique<Channel>()) {
  channel_->timeout_seconds = timeout_seconds;
  const Deadline deadline = deadline_for("start", timeout_seconds);
  avoids_ucx_ = avoid_ucx_without_threads();
  int threading = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading), "MPI_Init_thread");
  ensure(threading >= MPI_THREAD_MULTIPLE,
         "this MPI library lacks MPI_THREAD_MULTIPLE, which the watchdog and the CPU streams need");
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &channel_->comm), "MPI_Comm_dup");
  int world = 0;
  MPI_Comm_rank(channel_->comm, &rank_);
  MPI_Comm_size(channel_->comm, &world);
  hosts_.resize(world);
  hosts_ = all_gather("start-up", host_name());

  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(channel_->comm, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &node),
            "MPI_Comm_split_type");
  MPI_Comm_rank(node, &local_rank_);
  MPI_Comm_size(node, &local_size_);
  MPI_Comm_free(&node);
  channel_->watchdog.emplace(progress_, hosts_, timeout_seconds);
}

Control::~Control() = default;

void Control::barrier(const std::string& label) {
  const Waiting waiting(progress_, label);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(channel_->comm, &request), "MPI_Ibarrier");
  await(request);
}

std::vector<std::string> Control::all_gather(const std::string& label, const std::string& text) {
  const Waiting waiting(progress_, label);
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(size());
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, channel_->comm, &request),
            "MPI_Iallgather");
  await(request);

  std::vector<int> offsets(size());
  std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
  std::string joined(offsets.back() + lengths.back(), '\0');
  if (!joined.empty()) {
    check_mpi(MPI_Iallgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), offsets.data(),
                              MPI_CHAR, channel_->comm, &request),
              "MPI_Iallgatherv");
    await(request);
  }
  std::vector<std::string> texts(size());
  for (int rank = 0; rank < size(); ++rank) texts[rank] = joined.substr(offsets[rank], lengths[rank]);
  return texts;
}

std::vector<double> Control::max(const std::string& label, std::vector<double> values) {
  const Waiting waiting(progress_, label);
  return reduce(std::move(values), MPI_DOUBLE, MPI_MAX, channel_->comm);
}

std::vector<int64_t> Control::sum(const std::string& label, std::vector<int64_t> values) {
  const Waiting waiting(progress_, label);
  return reduce(std::move(values), MPI_INT64_T, MPI_SUM, channel_->comm);
}

std::vector<std::string> Control::gather(const std::string& label, std::string bytes,
                                         const std::vector<int>& ranks) {
  const Waiting waiting(progress_, label);
  const TreePlace place = place_in_tree(rank_, ranks);
  std::vector<std::string> gathered;
  gathered.push_back(std::move(bytes));
  for (const auto& [child, members] : place.children) {
    std::string joined;
    transfer(joined, child, channel_->comm, MPI_Irecv);
    gathered.resize(gathered.size() + members);
    split_parts(std::move(joined), std::span(gathered).last(members));
    progress_.advance(label, true);
  }
  if (!place.parent) return gathered;
  std::string joined = join_parts(std::move(gathered));
  transfer(joined, *place.parent, channel_->comm, MPI_Isend);
  return {};
}

std::string Control::broadcast(const std::string& label, std::string bytes, const std::vector<int>& ranks) {
  const Waiting waiting(progress_, label);
  const TreePlace place = place_in_tree(rank_, ranks);
  if (place.parent) transfer(bytes, *place.parent, channel_->comm, MPI_Irecv);
  for (const TreePlace::Child& child : place.children) transfer(bytes, child.rank, channel_->comm, MPI_Isend);
  return bytes;
}

void Control::agree(const std::string& label, const std::function<void()>& work) {
  std::string outcome;
  try {
    work();
  } catch (const UsageError& error) {
    outcome = kUsageMark + std::string(error.what());
  } catch (const std::exception& error) {
    outcome = kFailureMark + std::string(error.what());
  }
  const std::vector<std::string> outcomes = all_gather(label, outcome);
  const auto first =
      std::find_if(outcomes.begin(), outcomes.end(), [](const std::string& text) { return !text.empty(); });
  if (first == outcomes.end()) return;

  std::vector<int> affected;
  for (int rank = 0; rank < size(); ++rank) {
    if (outcomes[rank] == *first) affected.push_back(rank);
  }
  std::string message = first->substr(1);
  if (std::ssize(affected) < size()) message += " (" + describe_ranks(affected, hosts_) + ")";
  throw AgreedError(message, first->front() == kUsageMark);
}

void Control::disarm() { channel_->watchdog.reset(); }

void Control::on_abort(AbortHandler handler) { channel_->watchdog->on_abort(std::move(handler)); }

void Control::set_last_words(LastWords words) { channel_->watchdog->set_last_words(std::move(words)); }

void Control::abort(const std::string& message) {
  channel_->watchdog->report_failure(describe_ranks({rank_}, hosts_) + ": " + message);
}

void Control::finish() {
  barrier("the last barrier");
  // At the first exit srun kills those who are still cleaning up, and reports that in place of the verdict.
  std::signal(SIGTERM, SIG_IGN);
  const Deadline deadline = deadline_for("end", channel_->timeout_seconds);
  disarm();
  MPI_Finalize();
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace shardbench
