// The stand-in's rules on NCCL, for two ranks.
#include <mpi.h>
#include <nccl.h>

#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "tests/standin/selftest/fixture.h"

namespace standin {
namespace {

using Floats = std::vector<float>;

class Nccl : public RawCuda {
 protected:
  Nccl() { write(x, Floats(4, static_cast<float>(rank + 1))); }

  // Never destroyed: most tests leave it broken.
  ncclComm_t open() const {
    cudaSetDevice(rank);
    ncclUniqueId id{};
    if (rank == 0) ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    ncclComm_t opened = nullptr;
    ncclCommInitRank(&opened, 2, id, rank);
    return opened;
  }

  void sum(ncclComm_t on, cudaStream_t in) { ncclAllReduce(x, y, 4, ncclFloat32, ncclSum, on, in); }
  void send() { ncclSend(x, 4, ncclFloat32, peer, comm, stream); }
  void receive() { ncclRecv(y, 4, ncclFloat32, peer, comm, stream); }
  void swap_in_a_group() {
    ncclGroupStart();
    send();
    receive();
    ncclGroupEnd();
  }

  const int rank = world_rank();
  const int peer = 1 - rank;
  ncclComm_t comm = open();
};

TEST_F(Nccl, RanksMustAgreeOnCountTypeReductionRootAndKind) {
  const bool first = rank == 0;
  const std::vector<std::function<void()>> calls{
      [&] { ncclAllReduce(x, y, first ? 4 : 3, ncclFloat32, ncclSum, comm, stream); },
      [&] { ncclAllReduce(x, y, 4, first ? ncclFloat32 : ncclInt32, ncclSum, comm, stream); },
      [&] { ncclAllReduce(x, y, 4, ncclFloat32, first ? ncclSum : ncclMax, comm, stream); },
      [&] { ncclBroadcast(x, y, 4, ncclFloat32, rank, comm, stream); },
      [&] { (first ? ncclAllReduce : ncclReduceScatter)(x, y, 4, ncclFloat32, ncclSum, comm, stream); },
      [&] {
        ncclGroupStart();
        ncclSend(x, 0, ncclFloat32, peer, comm, stream);
        receive();
        ncclGroupEnd();
      }};
  for (const auto& call : calls) {
    call();
    EXPECT_TRUE(breaks("ranks disagree", [&] { finish(stream); }));
    cudaDeviceReset();
  }
}

TEST_F(Nccl, RanksMustAgreeOnTheOrderOfCommunicators) {
  const std::array comms{comm, open()};
  for (ncclComm_t each : comms) sum(each, stream);
  EXPECT_EQ(read(y, 4), Floats(4, 3));
  sum(comms[rank], stream);
  sum(comms[peer], stream);
  EXPECT_TRUE(breaks("ranks disagree", [&] { finish(stream); }));
}

TEST_F(Nccl, TwoCommunicatorsMustBeOrdered) {
  ncclComm_t second = open();
  sum(second, stream);
  finish(stream);
  sum(comm, stream);
  EXPECT_TRUE(breaks("must be ordered", [&] { sum(second, other_stream); }));
  cudaStreamWaitEvent(other_stream, record(stream));
  sum(second, other_stream);
  finish(other_stream);
}

TEST_F(Nccl, OneCommunicatorIsOneQueueOnAnyStreams) {
  sum(comm, other_stream);
  ncclAllReduce(y, y, 4, ncclFloat32, ncclSum, comm, stream);
  EXPECT_EQ(read(y, 4), Floats(4, 6));
}

TEST_F(Nccl, ArgumentsAreChecked) {
  EXPECT_TRUE(breaks("elements", [&] { ncclAllReduce(x, y, kBytes, ncclFloat32, ncclSum, comm, stream); }));
  EXPECT_TRUE(breaks("elements", [&] { ncclAllGather(x, y, kCount, ncclFloat32, comm, stream); }));
  EXPECT_TRUE(breaks("device", [&] { ncclSend(host, 1, ncclFloat32, peer, comm, stream); }));
  EXPECT_TRUE(breaks("in-place", [&] { ncclAllReduce(x, x + 1, 4, ncclFloat32, ncclSum, comm, stream); }));
  EXPECT_TRUE(breaks("in-place", [&] { ncclAllGather(x + 4 * peer, x, 4, ncclFloat32, comm, stream); }));
  EXPECT_TRUE(
      breaks("in-place", [&] { ncclReduceScatter(x, x + 4 * peer, 4, ncclFloat32, ncclSum, comm, stream); }));
  EXPECT_TRUE(breaks("in-place", [&] { ncclBroadcast(x, x + 1, 4, ncclFloat32, rank, comm, stream); }));
  EXPECT_TRUE(breaks("outside", [&] { ncclBroadcast(x, x, 4, ncclFloat32, 2, comm, stream); }));
  EXPECT_TRUE(breaks("outside", [&] { ncclRecv(x, 4, ncclFloat32, 2, comm, stream); }));
  EXPECT_TRUE(breaks("to self", [&] { ncclSend(x, 4, ncclFloat32, rank, comm, stream); }));
  EXPECT_TRUE(breaks("never started", ncclGroupEnd));
  std::thread([&] { EXPECT_TRUE(breaks("one thread", [&] { send(); })); }).join();
}

TEST_F(Nccl, AGroupReachesTheStreamAtItsOutermostEnd) {
  ncclGroupStart();
  swap_in_a_group();
  EXPECT_TRUE(breaks("overlaps", [&] { ncclSend(y, 1, ncclFloat32, peer, comm, stream); }));
  EXPECT_TRUE(std::isnan(read(y, 1)[0]));
  ncclGroupEnd();
  EXPECT_EQ(read(y, 4), Floats(4, static_cast<float>(peer + 1)));
}

// Rank 1 posts its receive only afterwards. Had it sent first as well, the two would wait for ever.
TEST_F(Nccl, ASendIsNotBuffered) {
  swap_in_a_group();
  finish(stream);
  if (rank == 0) send();
  EXPECT_EQ(stays_busy(stream), rank == 0);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1) receive();
  finish(stream);
}

TEST_F(Nccl, AnEmptyCollectiveNeedsNoPeer) {
  if (rank == 0) ncclAllReduce(x, y, 0, ncclFloat32, ncclSum, comm, stream);
  EXPECT_FALSE(stays_busy(stream));
}

// Rank 0 reports that its call has returned, which must not be before rank 1 has made its own.
TEST_F(Nccl, TheFirstCallBlocksTheHost) {
  const std::vector<std::function<void()>> calls{[&] { rank == 0 ? send() : receive(); },
                                                 [&] { rank == 0 ? receive() : send(); },
                                                 [&] { sum(comm, stream); }};
  for (const auto& call : calls) {
    if (rank == 0) call();
    MPI_Request returned = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &returned);
    if (rank == 1) {
      int early = 0;
      for (int test = 0; test < 50 && early == 0; ++test) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        MPI_Test(&returned, &early, MPI_STATUS_IGNORE);
      }
      EXPECT_EQ(early, 0);
      call();
    }
    MPI_Wait(&returned, MPI_STATUS_IGNORE);
    finish(stream);
  }
}

TEST_F(Nccl, NothingMayWaitForTheDeviceWithCommunicationInFlight) {
  sum(comm, stream);
  void* more = nullptr;
  EXPECT_TRUE(breaks("in flight", [&] { cudaMalloc(&more, 4); }));
  EXPECT_TRUE(breaks("in flight", [&] { cudaMallocHost(&more, 4); }));
  EXPECT_TRUE(breaks("in flight", [&] { cudaFree(x); }));
  EXPECT_TRUE(breaks("in flight", [&] { cudaFreeHost(host); }));
  finish(stream);
}

TEST_F(Nccl, FinalizeComesBeforeDestroyAndAfterAllElse) {
  EXPECT_TRUE(breaks("before it was finalized", [&] { ncclCommDestroy(comm); }));
  ncclCommFinalize(comm);
  EXPECT_TRUE(breaks("after it was finalized", [&] { sum(comm, stream); }));
  EXPECT_EQ(ncclCommDestroy(comm), ncclSuccess);
}

// Needs NCCL_COMM_BLOCKING=0.
using NonblockingNccl = Nccl;

TEST_F(NonblockingNccl, ACallIsNotOnTheStreamUntilItHasBeenPolled) {
  const auto complete = [&] {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) ncclCommGetAsyncError(comm, &state);
  };
  EXPECT_TRUE(breaks("in progress", [&] { sum(comm, stream); }));
  complete();
  EXPECT_EQ(ncclAllReduce(x, y, 4, ncclFloat32, ncclSum, comm, stream), ncclInProgress);
  EXPECT_TRUE(std::isnan(read(y, 1)[0]));
  complete();
  EXPECT_EQ(read(y, 4), Floats(4, 3));
}

}  // namespace
}  // namespace standin
