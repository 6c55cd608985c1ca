#!/bin/bash
# Checks a node in under a minute, and drains it only if a finding names it, or a GPU is missing.
# In slurm.conf, as either or both:
#
#   Prolog=/etc/slurm/slurm-hook.sh              (it takes all GPUs, so only where jobs get whole nodes)
#   HealthCheckProgram=/etc/slurm/slurm-hook.sh
#   HealthCheckInterval=3600
#   HealthCheckNodeState=IDLE
#
# slurm-hook.conf, beside this file, can set these:
export PATH=/opt/shardbench/bin:/usr/local/bin:/usr/bin:/bin
out=/var/log/shardbench/$SLURMD_NODENAME
gpus=$(lspci -d 10de::0302 2>/dev/null | wc -l) # better the number that the node should have
flags=()
# shellcheck source=/dev/null
[[ ! -f ${0%.sh}.conf ]] || source "${0%.sh}.conf"

drain() {
  # A prolog drains its node by failing, and must not call Slurm.
  [[ ${SLURM_SCRIPT_CONTEXT:-} != prolog_slurmd ]] || exit 1
  exec scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="shardbench: $1"
}

# A mistake in this file, or a missing program, names no host. It would otherwise drain every node.
command -v nvidia-smi >/dev/null && mkdir -p "$out" && rm -f "$out/drain.txt" || exit 0
listed=$(timeout 20 nvidia-smi -L 2>&1 | tee "$out/log.txt" | grep -c ^GPU)
((listed >= gpus)) || drain "the driver has $listed of $gpus GPUs"
((listed > 0)) || exit 0

# Without the job's variables, which mpirun would take for its allocation. Slurm ends a health check at 60 s.
env -i PATH="$PATH" HOME="$out" timeout $((55 - SECONDS)) mpirun --allow-run-as-root --oversubscribe --bind-to none \
  -np "$listed" shardbench suite --preset prolog --timeout 20 --out "$out" "${flags[@]}" >>"$out/log.txt" 2>&1
[[ ! -s $out/drain.txt ]] || drain "see $out/report.html"
