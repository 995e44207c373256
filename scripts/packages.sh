#!/usr/bin/env bash
# Installs the committed code as users do, in clean environments outside the checkout, and runs it.
#   cpu    a wheel without CUDA, under the newest PyTorch
#   wheel  a wheel as pip builds it here, under the newest PyTorch, 2.10 and 2.1
#   sdist  the sdist, without CUDA
#   git    a git URL, without CUDA
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [[ ! "$* " =~ ^((cpu|wheel|sdist|git) )+$ ]]; then
  echo "usage: scripts/packages.sh cpu|wheel|sdist|git..." >&2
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

for step in "$@"; do
  start_afresh "$step"
  rm -rf dist
  case $step in
    cpu)
      install build scikit-build-core cmake ninja torch
      # The paths and the compiler's name are as in build.sh, so that ccache knows the objects.
      OPFORGE_CUDA=OFF PATH=$work/env/bin:$PATH TMPDIR=$work CCACHE_BASEDIR=$work CXX=${CXX:-c++} \
        python -m build --no-isolation --skip-dependency-check --outdir dist checkout \
        -Cbuild-dir=build -Ccmake.define.OPFORGE_WERROR="${OPFORGE_WERROR:-OFF}" >build.log
      install "$(echo dist/*.whl)[transformers]"
      use stable
      ;;
    wheel)
      install build
      env/bin/python -m build --outdir dist checkout >build.log
      wheel="$(echo dist/*.whl)[transformers]"
      install "$wheel"
      use stable
      start_afresh "that wheel under PyTorch 2.10"
      install "$wheel" 'torch==2.10.*'
      use stable
      start_afresh "that wheel under PyTorch 2.1"
      install "$wheel" 'torch==2.1.*' 'numpy<2'
      use ctypes
      ;;
    sdist)
      install build
      env/bin/python -m build --sdist --outdir dist checkout >build.log
      OPFORGE_CUDA=OFF install "$(echo dist/*.tar.gz)[transformers]"
      use stable
      ;;
    git)
      OPFORGE_CUDA=OFF install "git+file://$work/checkout" transformers
      use stable
      ;;
  esac
done
