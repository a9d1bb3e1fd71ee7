#!/usr/bin/env bash
# Makes every figure in docs/performance.md, in the page's order, and keeps each benchmark's tables in out/figures.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

mkdir -p out/figures

run() {
    local name=$1
    shift
    echo "## $name"
    "$python" "$@" | tee "out/figures/$name.md"
}

for name in small_reads caller epochs training remote sampling right_frames models audio tone_mapping wide_inputs starting scaling scanning; do
    run "$name" "benchmarks/$name.py"
done
run auditing benchmarks/auditing.py
run grouping benchmarks/auditing.py --million
for name in ledger endurance scheduling dali_colours; do
    run "$name" "benchmarks/$name.py"
done
tests/standin/install
run gpu_simulated tests/standin "$python" benchmarks/gpu_simulated.py
