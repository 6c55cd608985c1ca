#include "bench/cluster/nccl_log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace shardbench {
namespace {

constexpr size_t kMostWarnings = 4;
constexpr size_t kTailLines = 40;
constexpr std::chrono::milliseconds kReadInterval{50};

std::string upper_case_variable(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value == nullptr ? "" : value;
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return text;
}

// "NET/IB/3(1)/GDRDMA(PCI)/Shared" is "NET/IB/GDRDMA".
std::string transport_name(const std::string& route) {
  std::istringstream parts(route);
  std::string kind;
  std::string detail;
  std::getline(parts, kind, '/');
  std::getline(parts, detail, '/');
  if (kind == "SHM") return kind;
  return kind + "/" + detail + (route.find("/GDRDMA") == std::string::npos ? "" : "/GDRDMA");
}

// "RING proto LL128 channel...". Before 2.25 or so, NCCL gives numbers.
std::string algorithm_name(const std::string& text) {
  std::string algorithm;
  std::string protocol;
  std::istringstream(text) >> algorithm >> protocol >> protocol;
  const auto named = [](const std::string& word, const std::vector<std::string>& names) {
    const size_t number = word.size() == 1 ? word.front() - '0' : names.size();
    return number < names.size() ? names[number] : word;
  };
  return named(algorithm, {"TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"}) +
         " " + named(protocol, {"LL", "LL128", "SIMPLE"});
}

}  // namespace

void NcclReport::read(const std::string& line) {
  if (line.empty()) return;
  tail.push_back(line);
  if (tail.size() > kTailLines) tail.pop_front();
  const auto after = [&](std::string_view marker) {
    const size_t at = line.find(marker);
    return at == std::string::npos ? std::string() : line.substr(at + marker.size());
  };
  if (const std::string warning = after("NCCL WARN "); !warning.empty()) {
    if (warnings.size() < kMostWarnings && std::ranges::count(warnings, warning) == 0)
      warnings.push_back(warning);
    return;
  }
  const bool connects = !after("INFO Channel ").empty() || !after("INFO CollNet ").empty();
  if (connects && !after(" via ").empty()) transports.insert(transport_name(after(" via ")));
  if (!after("INFO Using network ").empty()) network = after("INFO Using network ");
  if (!after(" nvls channels").empty() && after(" 0 nvls channels").empty()) transports.insert("NVLS");
  if (!after("Proceeding without NVLS").empty()) transports.insert(kFailedNvls);
  if (line.ends_with(" p2p channels per peer"))
    std::istringstream(after(" p2p channels, ")) >> p2p_channels_per_peer;
  if (!after(" Bytes -> Algo ").empty()) algorithm = algorithm_name(after(" Bytes -> Algo "));
  if (!after("RAS client listening socket at ").empty())
    ras_address = after("RAS client listening socket at ");
  if (!after("NCCL version ").empty()) {
    int major = 0;
    int minor = 0;
    std::istringstream version(after("+cuda"));
    if ((version >> major).ignore() >> minor) cuda_version = 1000 * major + 10 * minor;
  }
}

NcclLog::NcclLog(bool in_detail) {
  const std::string level = upper_case_variable("NCCL_DEBUG");
  const bool to_file = !upper_case_variable("NCCL_DEBUG_FILE").empty();
  print_all_ = level == "INFO" || level == "TRACE";
  print_warnings_ = to_file || (!level.empty() && level != "VERSION");
  if ((to_file || print_all_) && !in_detail) return;
  file_ = memfd_create("nccl-log", MFD_CLOEXEC);
  if (file_ < 0) return;
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_FILE", ("/proc/self/fd/" + std::to_string(file_)).c_str(), 1);
  std::string parts = print_all_ ? upper_case_variable("NCCL_DEBUG_SUBSYS") : "";
  if (print_all_ && parts.empty()) parts = "BOOTSTRAP,ENV";  // with INIT, NCCL's default
  if (!parts.starts_with('^')) parts = (in_detail ? "INIT,TUNING," : "INIT,") + parts;
  setenv("NCCL_DEBUG_SUBSYS", parts.c_str(), 1);
  // A job that hangs or is killed runs no destructor.
  reader_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kReadInterval)) {
      const std::lock_guard lock(mutex_);
      read_new_lines();
    }
  });
}

NcclLog::~NcclLog() {
  if (file_ < 0) return;
  reader_ = {};
  read_new_lines();
  close(file_);
}

NcclReport NcclLog::report() {
  const std::lock_guard lock(mutex_);
  read_new_lines();
  return report_;
}

void NcclLog::forget_algorithm() {
  const std::lock_guard lock(mutex_);
  read_new_lines();
  report_.algorithm.clear();
}

void NcclLog::read_new_lines() {
  std::array<char, 1 << 14> buffer{};
  for (ssize_t count = 0; (count = pread(file_, buffer.data(), buffer.size(), read_bytes_)) > 0;) {
    read_bytes_ += count;
    // So that a long run's log does not fill the memory.
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, read_bytes_);
    for (const char letter : std::string_view(buffer.data(), count)) {
      if (letter != '\n') {
        unfinished_line_ += letter;
        continue;
      }
      const std::string line = std::exchange(unfinished_line_, {});
      report_.read(line);
      if (print_all_ || (print_warnings_ && line.find("NCCL WARN") != std::string::npos)) {
        std::puts(line.c_str());
        std::fflush(stdout);
      }
    }
  }
}

}  // namespace shardbench
