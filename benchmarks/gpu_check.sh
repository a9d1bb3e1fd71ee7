#!/bin/sh
# Runs gpu_check.py on this checkout with $PYTHON, which must have torch. It installs nothing and needs no network.
# The other packages come from gpu-pack/pack.tar.xz if gpu_pack.py has made it, and otherwise from that Python.
set -eu
repo=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [ -e "$repo/gpu-pack/pack.tar.xz" ]; then
    "$python" -m tarfile -e "$repo/gpu-pack/pack.tar.xz" "$site"
fi
cp -R "$repo/src/sureframe" "$site"
# Without a compiler, the pack's own build of the forwarder stays in its place.
"$python" -I "$site/sureframe/backends/cuda/forwarder_build.py" || true
# The pack's DALI lacks most kernels, so CUDA must load only those that are launched.
export CUDA_MODULE_LOADING=LAZY
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" "$python" -u "$repo/benchmarks/gpu_check.py" "$@"
