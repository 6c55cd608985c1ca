// NCCL has no call that says how it connected two ranks, or what it has warned of, but its log does.
#pragma once

#include <deque>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace shardbench {

// Among the transports, once NCCL has gone on without the NVLS that it wanted.
constexpr const char* kFailedNvls = "NVLS/failed";

// What the lines so far have said.
struct NcclReport {
  // As NCCL names them, without channel and device numbers: "P2P/CUMEM", "SHM", "NET/IB/GDRDMA", "NVLS".
  std::set<std::string> transports;
  std::string network;                // "IB", "Socket", "Libfabric"
  std::vector<std::string> warnings;  // the first few different ones, without their process and source line
  int cuda_version = 0;               // that NCCL was built with, as 12030
  int p2p_channels_per_peer = 0;      // of the newest communicator
  std::string algorithm;              // of the last collective, as "RING LL128"
  std::string ras_address;            // where NCCL answers queries, as "127.0.0.1<28028>"
  std::deque<std::string> tail;

  void read(const std::string& line);
};

// Sends NCCL's log to a file in memory, and prints what the user's NCCL_DEBUG asks for as it comes. It must
// be made before the process first calls NCCL.
class NcclLog {
 public:
  // A full log or a file that the user has asked for is left alone, unless `in_detail`. That also has each
  // collective's algorithm logged, which takes too long for a timed run.
  explicit NcclLog(bool in_detail);
  ~NcclLog();
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;

  // From any thread.
  NcclReport report();
  // So that the next report has an algorithm only if NCCL names one.
  void forget_algorithm();

 private:
  void read_new_lines();

  int file_ = -1;
  bool print_all_ = false;
  bool print_warnings_ = false;
  std::mutex mutex_;
  off_t read_bytes_ = 0;
  std::string unfinished_line_;
  NcclReport report_;
  std::jthread reader_;
};

}  // namespace shardbench
