#!/usr/bin/env bash
# Checks the CUDA backend on real GPUs, even a single one. Installs nothing and needs no network.
#
#   scripts/gpu-check.sh [--out FILE.json] [--prebuilt BUILD_FOLDER] [--time-factor N] [--stand-in]
#
# --prebuilt uses the programs of an existing build. --time-factor multiplies the stages' time limits.
# --stand-in rehearses the script on the tests' stand-in.
set -euo pipefail
out=$PWD/gpu-check.json prebuilt='' stand_in=false factor=1
while (($# > 0)); do
  case $1 in
    --out) out=$(realpath -m "${2:?--out needs a file}") && shift ;;
    --prebuilt) prebuilt=$(realpath "${2:?--prebuilt needs a folder}") && shift ;;
    --time-factor) factor=${2:?--time-factor needs a whole number} && shift ;;
    --stand-in) stand_in=true ;;
    *) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
  esac
  shift
done
source "$(dirname "$0")/common.sh"
: >"$out" && rm "$out" || exit 2 # it must be writable, and an older verdict must not outlive this run

build=${prebuilt:-build-gpu}
if $stand_in; then
  gpus=1 program=tests/shardbench-standin tests=tests/backend-tests-standin
  export CUDA_VISIBLE_DEVICES=0
  small=(--model mini-llama --seq 32)
  speed=("${small[@]}") sweep=(-b 1K -e 64K -f 8) every=(--heads 2 --seq 4)
else
  gpus=$(count_gpus) program=shardbench tests=tests/backend-tests
  small=(--model wide --seq 256)
  speed=(--model medium --seq 2048 --micro-batch 2) sweep=(-b 1K -e 256M -f 8) every=()
fi
if ((gpus == 0)); then
  echo "gpu-check: nvidia-smi shows no GPU" >&2
  exit 2
fi
if [[ -z $prebuilt ]]; then
  if ! has_header gmock/gmock.h; then
    echo "gpu-check: GoogleTest is missing; install libgtest-dev and libgmock-dev, or use --prebuilt" >&2
    exit 2
  fi
  architectures=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -u | paste -sd ';' || true)
  configure -B "$build" -DSHARDBENCH_CUDA=ON -DSHARDBENCH_TESTS=ON -DSHARDBENCH_STANDIN="$stand_in" \
    -DCMAKE_CUDA_ARCHITECTURES="${architectures:-90}"
  cmake --build "$build" --parallel "$(nproc)" --target "${program##*/}" "${tests##*/}"
fi

parts=$(mktemp -d)
trap 'rm -rf "$parts"' EXIT
# stage NAME SECONDS RANKS COMMAND...: the limits add up to six minutes.
stage() {
  local name=$1 limit=$(($2 * factor)) ranks=$3 share=() status=0
  ((ranks <= gpus)) || share=(--share-gpu)
  echo "== $name"
  timeout --kill-after 5 "$limit" mpirun -np "$ranks" "${@:4}" --backend cuda "${share[@]}" 2>&1 </dev/null |
    tee "$parts/$name.log" | tail -n 4 || status=$?
  printf '%s\t%s\n' "$name" "$status" >>"$parts/stages.tsv"
}
shardbench() { stage "$1" "$2" "$3" "$build/$program" "${@:4}" --json "$parts/$1.json"; }

several=$((gpus > 2 ? gpus : 2))
stage kernels 50 1 "$build/$tests" --gtest_brief=1
stage conformance 40 2 "$build/$tests" --gtest_brief=1 '--gtest_filter=-*Kernel.*'
if nvcc=$(find_nvcc); then PATH=$PATH:$(dirname "$(realpath "$nvcc")"); fi
if ! $stand_in && has compute-sanitizer; then
  stage sanitizer 50 1 compute-sanitizer --error-exitcode 1 "$build/$program" verify --dp 1 --model mini-mixtral --dtype bf16
else
  printf 'sanitizer\tskip\n' >>"$parts/stages.tsv"
fi
shardbench step 30 "$gpus" step "${speed[@]}" --dtype bf16
shardbench collectives 20 "$gpus" collectives "${sweep[@]}"
shardbench verify-fp64 50 4 verify --tp 2 --sp --zero 3 "${small[@]}" --dtype fp64
shardbench verify-bf16 120 "$several" verify "${every[@]}" --dtype bf16

python3 scripts/merge_stages.py "$parts" "$out"
