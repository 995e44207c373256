#!/usr/bin/env bash
# Runs every GPU kernel under compute-sanitizer's memcheck and racecheck. Arguments go to
# `opforge check`.
set -euo pipefail

# With PyTorch's caching allocator, an access just outside a tensor would land in valid memory.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kernel_substring=opforge \
    python -m opforge check --device cuda "$@"
done
