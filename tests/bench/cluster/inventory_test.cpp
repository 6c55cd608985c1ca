#include "bench/cluster/inventory.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "bench/cluster/nvlink_domains.h"
#include "bench/cluster/topology.h"
#include "runtime/dry/device.h"
#include "runtime/host.h"

namespace shardbench {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

NcclReport report_of(const std::string& text) {
  NcclReport report;
  std::istringstream log(text);
  for (std::string line; std::getline(log, line);) report.read(line);
  return report;
}

TEST(NcclLog, YieldsTheTransports) {
  const NcclReport report = report_of(
      "a:1:2 [0] NCCL INFO Using network IBext_v8\n"
      "a:1:2 [0] NCCL INFO Channel 00/24 :    0   1   2   3\n"
      "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
      "a:1:2 [0] NCCL INFO Channel 01 : 0[0] -> 2[2] via SHM/direct/direct\n"
      "a:1:2 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/IBext_v8/3(1)/GDRDMA(PCI)/Shared\n"
      "a:1:2 [0] NCCL INFO Channel 03/0 : 8[0] -> 0[0] [receive] via NET/Socket/0\n"
      "a:1:2 [0] NCCL INFO 24 coll channels, 0 collnet channels, 10 nvls channels, 32 p2p channels\n");
  EXPECT_THAT(report.transports,
              ElementsAre("NET/IBext_v8/GDRDMA", "NET/Socket", "NVLS", "P2P/CUMEM", "SHM"));
  EXPECT_EQ(report.network, "IBext_v8");
  EXPECT_THAT(
      report_of("NCCL INFO Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA "
                "error 1 'invalid argument'. Proceeding without NVLS support.")
          .transports,
      ElementsAre(kFailedNvls));
  EXPECT_THAT(
      report_of("NCCL INFO 2 coll channels, 0 collnet channels, 0 nvls channels, 2 p2p channels").transports,
      IsEmpty());
}

TEST(NcclLog, YieldsWarningsChannelsAndAlgorithms) {
  const NcclReport report = report_of(
      "a:1:2 [0] NCCL INFO NCCL version 2.26.2+cuda12.2\n"
      "a:1:2 [0] NCCL INFO RAS client listening socket at ::1<28028>\n"
      "\n[2026-01-01 10:00:00] a:1:2 [0] transport/net_ib.cc:203 NCCL WARN NET/IB : mlx5_0:1 port error\n"
      "\n[2026-01-01 10:00:07] a:1:9 [0] transport/net_ib.cc:203 NCCL WARN NET/IB : mlx5_0:1 port error\n"
      "a:1:2 [0] NCCL INFO 24 coll channels, 24 collnet channels, 0 nvls channels, 32 p2p channels, 8 p2p "
      "channels per peer\n"
      "a:1:2 [0] NCCL INFO AllReduce: 1024 Bytes -> Algo NVLS_TREE proto SIMPLE channel{Lo..Hi}={0..0}\n");
  EXPECT_EQ(report.cuda_version, 12020);
  EXPECT_EQ(report.ras_address, "::1<28028>");
  EXPECT_THAT(report.warnings, ElementsAre("NET/IB : mlx5_0:1 port error"));
  EXPECT_EQ(report.p2p_channels_per_peer, 8);
  EXPECT_EQ(report.algorithm, "NVLS_TREE SIMPLE");
  EXPECT_EQ(report_of("NCCL INFO 1024 Bytes -> Algo 0 proto 1 time 6.8").algorithm, "TREE LL128");
}

class Sysfs : public testing::Test {
 protected:
  void TearDown() override {
    unsetenv("NCCL_IB_HCA");
    std::error_code absent;
    fs::remove_all(root, absent);
  }

  void write(const fs::path& file, const std::string& text) const {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text << '\n';
  }
  void add_device(const fs::path& link, const std::string& place, int node) const {
    write("devices/" + place + "/numa_node", std::to_string(node));
    fs::create_directories((root / link).parent_path());
    fs::create_directory_symlink(root / "devices" / place, root / link);
  }
  void add_port(const std::string& name, int port, const char* state, int gbits, const char* layer) const {
    const fs::path folder = "class/infiniband/" + name + "/ports/" + std::to_string(port);
    write(folder / "state", state);
    write(folder / "rate", std::to_string(gbits) + " Gb/sec (4X)");
    write(folder / "link_layer", layer);
  }
  void add_nic(const std::string& name, const std::string& place, int node, int gbits = 400,
               const char* layer = "InfiniBand") const {
    add_device("class/infiniband/" + name + "/device", place, node);
    add_port(name, 1, "4: ACTIVE", gbits, layer);
  }
  // Returns its address.
  std::string add_gpu(int number, const std::string& above, int node) const {
    const std::string pci = fmt::format("0000:{:02x}:00", 0x10 + number);
    add_device("bus/pci/devices/" + pci + ".0", above + "/" + pci + ".0", node);
    write("bus/pci/devices/" + pci + ".0/vendor", "0x10de");
    write("bus/pci/devices/" + pci + ".0/class", "0x030200");
    return pci;
  }
  static std::string switch_of(int number) {
    return fmt::format("pci0000:00/0000:00:0{}.0/0000:01:00.0", number);
  }

  // The names, and then the path.
  std::vector<std::string> nearest(const std::string& pci) const {
    const NearestNics found = Topology(root).nearest_nics(pci).value_or(NearestNics());
    std::vector<std::string> words;
    words.reserve(found.nics.size() + 1);
    for (const Nic& nic : found.nics) words.push_back(nic.name);
    words.push_back(found.path);
    return words;
  }
  // Per rank and alone, with a rank on each of the first GPUs.
  std::pair<double, double> rates(int ranks) const {
    struct Gpu : dry::DryDevice {
      std::string pci;
      DeviceInfo info() const override { return {.details = {{"pci", pci}}}; }
    };
    std::vector<RankDevice> devices;
    for (int rank = 0; rank < ranks; ++rank) {
      auto gpu = std::make_unique<Gpu>();
      gpu->pci = fmt::format("0000:{:02x}:00", 0x10 + rank);
      devices.push_back(
          describe_device(rank, "a", {std::move(gpu), make_dry_backend().kernels}, Topology(root), {}));
    }
    const NetworkRates best = best_network_rates(devices);
    return {best.per_rank_gbs, best.alone_gbs};
  }

  const fs::path root = fs::path(testing::TempDir()) / ("sysfs" + std::to_string(getpid()));
};

TEST_F(Sysfs, FindsTheNicAndTheCoresBesideAGpu) {
  const std::string first = add_gpu(0, switch_of(1), 0);
  const std::string second = add_gpu(1, "pci0000:80/0000:80:01.0", 1);
  add_nic("mlx5_0", "pci0000:00/0000:00:02.0/0000:09:00.0", 0);
  add_nic("mlx5_1", switch_of(1) + "/0000:04:00.0", 0);
  add_nic("mlx5_2", "pci0000:80/0000:80:01.0/0000:84:00.0", 1);
  add_port("mlx5_2", 1, "1: DOWN", 400, "InfiniBand");
  add_device("devices/system/node/node1/cpu7", "system/cpu/cpu7", 1);

  EXPECT_THAT(nearest(first), ElementsAre("mlx5_1", "same PCIe switch"));
  EXPECT_THAT(nearest(second), ElementsAre("mlx5_0", "mlx5_1", "across NUMA nodes"));
  add_port("mlx5_2", 2, "4: ACTIVE", 400, "InfiniBand");
  EXPECT_THAT(nearest(second), ElementsAre("mlx5_2:2", "same PCIe switch"));
  const Topology topology(root);
  EXPECT_EQ(topology.numa_node_of_gpu(second), 1);
  EXPECT_THAT(topology.numa_nodes_of({6, 7}), ElementsAre(1));
  EXPECT_THAT(topology.cores_near_gpu(second, {6, 7}), ElementsAre(7));
  EXPECT_THAT(topology.cores_near_gpu(first, {6, 7}), IsEmpty());
}

TEST_F(Sysfs, HyperVsBusIsNoSwitch) {
  const auto below_vmbus = [](int domain) {
    return fmt::format("LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/guid{0}/pci000{0}:00", domain);
  };
  for (int k = 0; k < 4; ++k) {
    add_gpu(k, below_vmbus(k), k / 2);
    add_nic(fmt::format("ib{}", k), below_vmbus(4 + k) + "/0101:00:00.0", k / 2);
  }
  EXPECT_THAT(nearest("0000:10:00"), ElementsAre("ib0", "ib1", "through the CPU"));
  EXPECT_THAT(nearest("0000:13:00"), ElementsAre("ib2", "ib3", "through the CPU"));
  EXPECT_EQ(rates(4), std::pair(50.0, 50.0));
  EXPECT_EQ(rates(1), std::pair(50.0, 50.0));
}

TEST_F(Sysfs, AGpuGetsAllItsNics) {
  for (int k = 0; k < 8; ++k) add_gpu(k, switch_of(k), 0);
  for (int k = 0; k < 32; ++k)
    add_nic(fmt::format("rdmap{}", k), fmt::format("{}/0000:{}:00.0", switch_of(k / 4), 50 + k), 0, 100,
            "Unknown");
  setenv("NCCL_IB_HCA", "mlx5", 1);
  EXPECT_EQ(rates(8), std::pair(50.0, 50.0));
}

TEST_F(Sysfs, NicsThatNcclLeavesAloneRaiseNoCeiling) {
  for (int k = 0; k < 8; ++k) add_gpu(k, switch_of(k / 2), 0);
  for (int k = 0; k < 6; ++k)
    add_nic(fmt::format("mlx5_{}", k), fmt::format("{}/0000:{}:00.0", switch_of(k % 4), 50 + k), 0);
  setenv("NCCL_IB_HCA", "^mlx5_4,mlx5_5", 1);
  EXPECT_EQ(rates(8), std::pair(25.0, 50.0));
  EXPECT_EQ(rates(1), std::pair(50.0, 50.0));
}

TEST(Topology, ReadsTheListOfNicsAsNcclDoes) {
  for (const char* list : {"", "mlx5", "mlx5_1", "=mlx5_10", "ib,mlx5_10:2", "^ib", "^=mlx5_1", "^mlx5_10:1"})
    EXPECT_TRUE(nccl_takes(list, "mlx5_10", 2)) << list;
  for (const char* list : {"ib", "=mlx5_1", "mlx5_10:1", "^mlx5_1", "^=mlx5_10:2"})
    EXPECT_FALSE(nccl_takes(list, "mlx5_10", 2)) << list;
}

TEST_F(Sysfs, AJobsMemoryLimitCountsUnderBothVersionsOfCgroups) {
  write("proc/meminfo", "MemAvailable:   1000 kB");
  EXPECT_EQ(host_available_bytes(root), 1024000);
  write("proc/self/cgroup", "5:cpuset:/slurm\n4:memory:/slurm/uid_1/job_2/step_0\n0::/");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  write("sys/fs/cgroup/memory/slurm/uid_1/job_2/memory.limit_in_bytes", "5000");
  write("sys/fs/cgroup/memory/slurm/uid_1/job_2/memory.stat", "total_rss_huge 7\ntotal_rss 1000");
  EXPECT_EQ(host_available_bytes(root), 4000);
  write("proc/self/cgroup", "0::/job/step");
  write("sys/fs/cgroup/job/step/memory.max", "max");
  write("sys/fs/cgroup/job/memory.max", "3000");
  EXPECT_EQ(host_available_bytes(root), 3000);
}

TEST(NvlinkDomains, JoinHostsByTheirFabricOrElseAsDescribed) {
  const std::vector<std::string> hosts{"a", "a", "b", "b", "c", "c"};
  const std::vector<std::string> none(6);
  EXPECT_EQ(find_nodes(hosts, none), hosts);
  EXPECT_THAT(find_nodes(hosts, none, 2), ElementsAre("a", "a", "a", "a", "c", "c"));
  EXPECT_THAT(find_nodes(hosts, {"1.0", "1.0", "2.0", "2.0", "1.0", "1.0"}, 18),
              ElementsAre("a", "a", "b", "b", "a", "a"));
  EXPECT_THAT(find_nodes(hosts, {"1.0", "1.0", "1.0", "", "1.0", "1.0"}),
              ElementsAre("a", "a", "b", "b", "a", "a"));

  const auto off = [&](const std::vector<std::string>& fabrics, bool built_for_racks = false) {
    return find_ranks_off_the_fabric(hosts, fabrics, built_for_racks);
  };
  EXPECT_THAT(off(none, true), IsEmpty());
  EXPECT_THAT(off({"1.0", "1.0", "2.0", "2.0", "1.0", "1.0"}), IsEmpty());
  EXPECT_THAT(off({"1.0", "1.0", "1.0", "", "1.0", "1.0"}), ElementsAre(3));
  EXPECT_THAT(off({"1.0", "1.0", "1.7", "1.7", "1.0", "1.0"}), ElementsAre(2, 3));
  EXPECT_THAT(off({"1.0", "1.0", "2.0", "2.0", "", ""}), IsEmpty());
  EXPECT_THAT(off({"1.0", "1.0", "2.0", "2.0", "", ""}, true), ElementsAre(4, 5));
  EXPECT_THAT(off({"1.0", "1.0", "1.7", "1.7", "1.8", "1.8"}), IsEmpty());
  EXPECT_THAT(off({"1.0", "1.0", "1.7", "1.7", "1.8", "1.8"}, true), ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(NvlinkDomains, ARackThatHasSplitIsNamedAndTwoRacksAreNot) {
  const auto off = [](int first, int second) {
    std::vector<std::string> hosts, fabrics;
    for (int host = 0; host < first + second; ++host) {
      hosts.push_back(std::to_string(host));
      fabrics.emplace_back(host < first ? "1.0" : "1.7");
    }
    return find_ranks_off_the_fabric(hosts, fabrics, true);
  };
  EXPECT_THAT(off(16, 2), ElementsAre(16, 17));
  EXPECT_THAT(off(2, 2), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(off(18, 18), IsEmpty());
  EXPECT_THAT(off(18, 1), ElementsAre(18));
}

TEST(Warnings, NameAHostWithAPortDown) {
  EXPECT_THAT(find_warnings({{.host = "a", .host_network_gbs = 350}, {.host = "b", .host_network_gbs = 400}},
                            {}, false),
              ElementsAre(StartsWith("rank 0 on a: the host's active RDMA NICs add up to 350")));
}

TEST(Warnings, NameAHostWithAnotherModel) {
  const std::vector<RankDevice> devices{
      {.host = "a", .name = "H200"}, {.host = "b", .name = "H100"}, {.host = "c", .name = "H200"}};
  EXPECT_THAT(find_warnings(devices, {}, false),
              ElementsAre("rank 1 on b: the device differs: it is H100 here, and H200 on other ranks"));
}

TEST(Warnings, NameTheRanksThatDiffer) {
  const std::vector<RankDevice> devices{
      {.host = "a", .transports = {"NET/IB/GDRDMA", "P2P/CUMEM"}},
      {.host = "b", .transports = {"NET/IB"}},
      {.host = "c", .cpu_numa_nodes = {0}, .gpu_numa_node = 1, .transports = {"NET/IB"}}};
  const std::vector<SharedSettings> settings{
      {{"nccl", "2.26.2"}}, {{"nccl", "2.28.3"}}, {{"nccl", "2.28.3"}}};
  EXPECT_THAT(find_warnings(devices, settings, false),
              ElementsAre(StartsWith("ranks 1-2 on b, c: GPUDirect RDMA is off"),
                          StartsWith("rank 2 on c: its cores are on another NUMA node"),
                          "rank 0 on a: nccl differs: it is 2.26.2 here, and 2.28.3 on other ranks"));
  const std::vector<SharedSettings> secrets{
      {{"NCCL_AUTH", "hush"}}, {{"NCCL_AUTH", "hush"}}, {{"NCCL_AUTH", "psst"}}};
  EXPECT_EQ(find_warnings(devices, secrets, false).back(),
            "rank 2 on c: NCCL_AUTH differs from that of other ranks");
}

}  // namespace
}  // namespace shardbench
