// Judges the devices' own rates.
#pragma once

#include <array>
#include <functional>

#include "bench/analysis/links/findings.h"

namespace shardbench {

struct Hardware;

struct DeviceRate {
  double DeviceRates::*value;
  std::optional<double> SharesOfPeaks::*share;
  const char* name;
  const char* unit;
  double per_unit;
};

constexpr std::array<DeviceRate, 3> kDeviceRates{
    {{&DeviceRates::gemm_flops_per_s, &SharesOfPeaks::gemm_flops_per_s_share, "GEMMs", "TFLOP/s", 1e12},
     {&DeviceRates::memory_gbs, &SharesOfPeaks::memory_gbs_share, "memory copies", "GB/s", 1},
     {&DeviceRates::host_to_device_gbs, &SharesOfPeaks::host_to_device_gbs_share, "copies from the host",
      "GB/s", 1}}};

// Of some ranks at once, while all others rest. `rate` is an index into kDeviceRates.
using MeasureDevices = std::function<std::vector<double>(const std::vector<int>& ranks, size_t rate)>;

// `devices` is by rank, and keeps each one's best.
void judge_devices(std::vector<DeviceRates>& devices, bool on_gpus, double share,
                   const MeasureDevices& measure, Findings& findings);

// Devices that are far below are a finding `on_gpus`, and otherwise a warning.
SharesOfPeaks compare_with_peaks(const std::vector<DeviceRates>& devices, const Hardware& hardware,
                                 bool on_gpus, Findings& findings);

}  // namespace shardbench
