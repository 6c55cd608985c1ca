// NCCL's operations. In a collective every member sends to every member, itself included.
#include <algorithm>
#include <cstring>
#include <memory>

#include "runtime/bfloat16.h"
#include "tests/standin/communicator.h"
#include "tests/standin/rules.h"
#include "tests/standin/streams.h"
#include "tests/standin/transport.h"

namespace standin {
namespace {

using Purpose = ncclComm::Purpose;
using Payloads = Transfer::Payloads;

struct PointToPoint {
  Purpose purpose;
  int peer;
  Envelope envelope;
  Range data;
};

struct Issued {
  int group_depth = 0;
  std::vector<PointToPoint> group;
  ncclComm* group_comm = nullptr;
  cudaStream_t group_stream = nullptr;
  int last_communicator = 0;
  int operations = 0;
};

// Calls body(Stored(), Sum()) with the element type and the type in which two elements are added.
template <class Body>
auto with_type(ncclDataType_t type, const Body& body) {
  if (type == ncclFloat64) return body(double(), double());
  if (type == ncclFloat32) return body(float(), float());
  if (type == ncclBfloat16) return body(shardbench::Bfloat16(), float());
  if (type == ncclInt64) return body(int64_t(), int64_t());
  if (type == ncclInt32) return body(int32_t(), int64_t());
  require(type == ncclUint8, "this type is not implemented");
  return body(uint8_t(), int());
}

Range buffer(const void* start, size_t count, ncclDataType_t type) {
  const size_t element = with_type(type, [](auto stored, auto /*sum*/) { return sizeof(stored); });
  const Range range{start, count * element};
  require(on_device(range), "an NCCL buffer must lie within a device allocation; counts are elements");
  return range;
}

Range part_of(const Range& whole, int index, int parts) {
  return {whole.begin() + whole.bytes / parts * index, whole.bytes / parts};
}

void check_in_place(const Range& part, const Range& whole, int index, int parts) {
  require(!part.overlaps(whole) || part.start == part_of(whole, index, parts).start,
          "input and output overlap without being the in-place form");
}

void write(const Range& to, std::span<const std::byte> payload) {
  std::copy(payload.begin(), payload.end(), const_cast<std::byte*>(to.begin()));
}

// As in a ring: each chunk starts at another member, and is rounded to the element type at every hop.
void reduce(const Payloads& inputs, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction) {
  with_type(type, [&]<class Stored, class Sum>(Stored /*stored*/, Sum /*sum*/) {
    auto* total = static_cast<Stored*>(output);
    const size_t size = inputs.size();
    for (size_t chunk = 0; chunk < size; ++chunk) {
      for (size_t hop = 0; hop < size; ++hop) {
        const auto* term = reinterpret_cast<const Stored*>(inputs[(chunk + hop + 1) % size].data());
        for (size_t i = count * chunk / size, end = count * (chunk + 1) / size; i < end; ++i) {
          const auto a = Sum(total[i]);
          const auto b = Sum(term[i]);
          total[i] = hop == 0 ? term[i] : Stored(reduction == ncclSum ? a + b : std::max(a, b));
        }
      }
    }
  });
}

void launch(ncclComm& comm, cudaStream_t stream, const std::shared_ptr<Transfer>& transfer) {
  const auto& settings = the<NcclSettings>();
  auto& issued = the<Issued>();
  require(
      settings.orders_launches || issued.last_communicator == comm.id || follows_all_communication(stream),
      "operations of two communicators must be ordered, by streams or by NCCL_LAUNCH_ORDER_IMPLICIT");
  issued.last_communicator = comm.id;
  const bool fails = comm.world_ranks[comm.rank] == settings.failing_rank &&
                     issued.operations++ == settings.operations_before_failure;
  enqueue_communication(stream, [&comm, transfer, fails] {
    if (fails) comm.error = ncclRemoteError;
    return !fails && transfer->poll();
  });
}

ncclResult_t collective(ncclComm& comm, cudaStream_t stream, Envelope envelope,
                        const std::function<Range(int)>& sent_to,
                        std::function<void(const Payloads&)> deliver) {
  comm.check_usable();
  require(the<Issued>().group_depth == 0, "collectives within a group are not implemented");
  if (envelope.count == 0) return ncclSuccess;
  envelope.communicator = comm.id;
  const auto transfer = std::make_shared<Transfer>();
  for (int member = 0; member < comm.size(); ++member) {
    transfer->send(comm.world_ranks[member], envelope, sent_to(member));
    transfer->receive(comm.world_ranks[member], envelope);
  }
  transfer->on_arrival(std::move(deliver));
  return comm.submit([&comm, stream, transfer] {
    comm.connect_all(Purpose::Collective);
    launch(comm, stream, transfer);
    return ncclSuccess;
  });
}

ncclResult_t reduction_of(Envelope::Kind kind, const void* input, void* output, size_t count,
                          ncclDataType_t type, ncclRedOp_t reduction, ncclComm& comm, cudaStream_t stream) {
  const HostCall call;
  require(reduction == ncclSum || reduction == ncclMax, "this reduction is not implemented");
  const int parts = kind == Envelope::ReduceScatter ? comm.size() : 1;
  const Range whole = buffer(input, count * parts, type);
  check_in_place(buffer(output, count, type), whole, comm.rank % parts, parts);
  return collective(
      comm, stream, {0, kind, static_cast<int64_t>(count), type, reduction},
      [&](int member) { return part_of(whole, member % parts, parts); },
      [=](const Payloads& inputs) { reduce(inputs, output, count, type, reduction); });
}

ncclResult_t launch_group() {
  auto& issued = the<Issued>();
  if (issued.group_depth > 0 || issued.group.empty()) return ncclSuccess;
  ncclComm& comm = *issued.group_comm;
  const auto transfer = std::make_shared<Transfer>();
  std::vector<ncclComm::Handshake> handshakes;
  std::vector<Range> targets;
  int unmatched_with_self = 0;
  for (const auto& [purpose, peer, envelope, data] : std::exchange(issued.group, {})) {
    handshakes.emplace_back(purpose, peer);
    if (peer == comm.rank) unmatched_with_self += purpose == Purpose::Send ? 1 : -1;
    if (purpose == Purpose::Send) {
      transfer->send(comm.world_ranks[peer], envelope, data);
    } else {
      transfer->receive(comm.world_ranks[peer], envelope);
      targets.push_back(data);
    }
  }
  require(unmatched_with_self == 0, "a send to self needs its receive in the same group");
  transfer->on_arrival([targets](const Payloads& payloads) {
    for (size_t i = 0; i < targets.size(); ++i) write(targets[i], payloads[i]);
  });
  return comm.submit([&comm, stream = issued.group_stream, handshakes, transfer] {
    comm.connect(handshakes);
    launch(comm, stream, transfer);
    return ncclSuccess;
  });
}

ncclResult_t point_to_point(Purpose purpose, const void* start, size_t count, ncclDataType_t type, int peer,
                            ncclComm& comm, cudaStream_t stream) {
  const HostCall call;
  auto& issued = the<Issued>();
  comm.check_usable();
  require(peer >= 0 && peer < comm.size(), "a peer or root outside the communicator");
  require(issued.group.empty() || (issued.group_comm == &comm && issued.group_stream == stream),
          "groups over several communicators or streams are not implemented");
  const Range data = buffer(start, count, type);
  for (const PointToPoint& other : issued.group) {
    require(!data.overlaps(other.data) || (purpose == Purpose::Send && other.purpose == Purpose::Send),
            "a receive overlaps another message of its group");
  }
  issued.group_comm = &comm;
  issued.group_stream = stream;
  issued.group.push_back(
      {purpose, peer, {comm.id, Envelope::SendReceive, static_cast<int64_t>(count), type}, data});
  return launch_group();
}

}  // namespace
}  // namespace standin

using namespace standin;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are in another style
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return reduction_of(Envelope::AllReduce, input, output, count, type, reduction, *comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return reduction_of(Envelope::ReduceScatter, input, output, count, type, reduction, *comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const HostCall call;
  const int size = comm->size();
  const Range part = buffer(input, count, type);
  const Range whole = buffer(output, count * size, type);
  check_in_place(part, whole, comm->rank, size);
  return collective(
      *comm, stream, {0, Envelope::AllGather, static_cast<int64_t>(count), type},
      [&](int /*member*/) { return part; },
      [=](const Payloads& parts) {
        for (int member = 0; member < size; ++member) write(part_of(whole, member, size), parts[member]);
      });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const HostCall call;
  require(root >= 0 && root < comm->size(), "a peer or root outside the communicator");
  const Range source = comm->rank == root ? buffer(input, count, type) : Range();
  const Range target = buffer(output, count, type);
  check_in_place(source, target, 0, 1);
  return collective(
      *comm, stream, {0, Envelope::Broadcast, static_cast<int64_t>(count), type, root},
      [&](int /*member*/) { return source; }, [=](const Payloads& sent) { write(target, sent[root]); });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(Purpose::Send, data, count, type, peer, *comm, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(Purpose::Receive, data, count, type, peer, *comm, stream);
}

ncclResult_t ncclGroupStart() {
  const HostCall call;
  ++the<Issued>().group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const HostCall call;
  require(the<Issued>().group_depth > 0, "a group was ended that was never started");
  --the<Issued>().group_depth;
  return launch_group();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
