#!/usr/bin/env bash
# Installs the committed code as users do, in clean environments outside the checkout, and runs it.
#   cpu  a wheel without CUDA, under the newest PyTorch
#   all  a wheel as pip builds it here, under the newest PyTorch, 2.10 and 2.1; the sdist; and git
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mode=${1:-}
if [[ $mode != cpu && $mode != all ]]; then
  echo "usage: scripts/packages.sh cpu|all" >&2
  exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" checkout
unset PYTHONPATH VIRTUAL_ENV OPFORGE_BINDING

install() { env/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

start_afresh() {
  printf '\n== %s\n' "$1"
  "${PYTHON_BIN:-python3}" -m venv --clear env
}

use() {
  local model=HuggingFaceTB/SmolLM2-135M-Instruct
  env/bin/opforge info
  env/bin/opforge info | grep -E "^binding +$1" >/dev/null
  OPFORGE_ISA=avx2 env/bin/opforge check --dtype bfloat16 2>/dev/null | tail -n 1
  env/bin/python -c 'import time, torch; start = time.perf_counter(); import opforge
print(f"import opforge adds {time.perf_counter() - start:.3f} s")'
  if env/bin/python -c "import huggingface_hub as hub; hub.hf_hub_download('$model', 'config.json')"
  then
    env/bin/opforge generate $model "What is the capital of France?" --max-new-tokens 16 | grep Paris
  else
    echo "generate is skipped: the model cannot be fetched"
  fi
}

start_afresh "a wheel, from the sdist"
if [[ $mode == cpu ]]; then
  install build scikit-build-core cmake ninja torch
  OPFORGE_CUDA=OFF PATH=$work/env/bin:$PATH \
    python -m build --no-isolation --skip-dependency-check --outdir dist checkout >build.log
else
  install build
  time env/bin/python -m build --outdir dist checkout >build.log
fi
wheel="$(echo dist/*.whl)[transformers]"
du -h dist/*
install "$wheel"
du -h env/lib/*/site-packages/opforge/lib/*.so
use stable
[[ $mode == all ]] || exit 0

start_afresh "that wheel under PyTorch 2.10"
install "$wheel" 'torch==2.10.*'
use stable

start_afresh "that wheel under PyTorch 2.1"
install "$wheel" 'torch==2.1.*' 'numpy<2'
use ctypes

export OPFORGE_CUDA=OFF
start_afresh "the sdist"
install "$(echo dist/*.tar.gz)[transformers]"
use stable

start_afresh "git"
install "opforge[transformers] @ git+file://$work/checkout"
use stable
