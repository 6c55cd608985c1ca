#include "runtime/control.h"

#include <unistd.h>

#include <algorithm>
#include <array>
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

template <class Post>
void post_in_pieces(std::string& bytes, const Post& post) {
  for (int64_t first = 0; first < std::ssize(bytes); first += kLargestMpiMessage) {
    MPI_Request request = MPI_REQUEST_NULL;
    const auto count = static_cast<int>(std::min(kLargestMpiMessage, std::ssize(bytes) - first));
    check_mpi(post(bytes.data() + first, count, &request), "a control message");
    await(request);
  }
}

}  // namespace

struct Control::Channel {
  MPI_Comm comm = MPI_COMM_NULL;
  std::optional<Watchdog> watchdog;
};

Control::Control(double timeout_seconds) : channel_(std::make_unique<Channel>()) {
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
  progress_.advance(label, true);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(channel_->comm, &request), "MPI_Ibarrier");
  await(request);
  progress_.advance("the work after " + label, false);
}

std::vector<std::string> Control::all_gather(const std::string& label, const std::string& text) {
  progress_.advance(label, true);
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
  progress_.advance("the work after " + label, false);
  return texts;
}

std::vector<double> Control::max(const std::string& label, std::vector<double> values) {
  progress_.advance(label, true);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX,
                           channel_->comm, &request),
            "MPI_Iallreduce");
  await(request);
  progress_.advance("the work after " + label, false);
  return values;
}

std::vector<int64_t> Control::sum(const std::string& label, std::vector<int64_t> values) {
  progress_.advance(label, true);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, MPI_SUM,
                           channel_->comm, &request),
            "MPI_Iallreduce");
  await(request);
  progress_.advance("the work after " + label, false);
  return values;
}

std::vector<std::string> Control::gather(const std::string& label, std::string bytes,
                                         const std::vector<int>& ranks) {
  progress_.advance(label, true);
  MPI_Comm comm = channel_->comm;
  const int root = ranks.front();
  std::vector<std::string> gathered;
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank_ == root) {
    gathered.push_back(std::move(bytes));
    for (const int peer : std::span(ranks).subspan(1)) {
      int64_t length = 0;
      check_mpi(MPI_Irecv(&length, 1, MPI_INT64_T, peer, 0, comm, &request), "MPI_Irecv");
      await(request);
      post_in_pieces(gathered.emplace_back(length, '\0'), [&](char* data, int count, MPI_Request* piece) {
        return MPI_Irecv(data, count, MPI_CHAR, peer, 0, comm, piece);
      });
      progress_.advance(label, true);
    }
  } else {
    const int64_t length = std::ssize(bytes);
    check_mpi(MPI_Isend(&length, 1, MPI_INT64_T, root, 0, comm, &request), "MPI_Isend");
    await(request);
    post_in_pieces(bytes, [&](char* data, int count, MPI_Request* piece) {
      return MPI_Isend(data, count, MPI_CHAR, root, 0, comm, piece);
    });
  }
  progress_.advance("the work after " + label, false);
  return gathered;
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

void Control::on_abort(std::function<void(const std::string&)> handler) {
  channel_->watchdog->on_abort(std::move(handler));
}

void Control::abort(const std::string& message) {
  channel_->watchdog->report_failure(describe_ranks({rank_}, hosts_) + ": " + message);
}

void Control::finish() {
  barrier("the last barrier");
  channel_->watchdog.reset();
  MPI_Finalize();
}

std::string describe_ranks(const std::vector<int>& ranks, const std::vector<std::string>& hosts) {
  constexpr size_t kLongest = 120;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (text.size() > kLongest) return fmt::format("{} and {} more", text, ranks.size() - first);
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  const std::string& host = hosts[ranks.front()];
  const bool one_host =
      std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return hosts[rank] == host; });
  return one_host ? text + " on " + host : text;
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace shardbench
