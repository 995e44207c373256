#!/usr/bin/env bash
# Installs each tested release of vLLM under $BUILD_DIR/vllm, where tests/test_vllm.py finds it.
# They borrow PyTorch and opforge from build.sh's environment, and leave out what only a GPU needs.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
base=${VIRTUAL_ENV:-$root/.venv}/bin/python
packages_of() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

# The release, then any versions that it needs beyond its stated ones.
install() {
  local release=$1 env=${BUILD_DIR:-$root/build}/vllm/${1%.*}
  shift
  [[ -e $env/complete ]] && return
  "$base" -m venv --clear --without-pip "$env"
  pip() { "$base" -m pip --python "$env/bin/python" install --quiet --no-compile "$@"; }
  pip --no-deps "vllm==$release" torchvision
  local site needs
  site=$(packages_of "$env/bin/python")
  needs=$(sed -n '/extra ==/d; s/^Requires-Dist: //p' "$site/vllm-$release.dist-info/METADATA")
  # These two would bring a second PyTorch.
  local apart='xgrammar|compressed-tensors'
  local for_gpus='torch|nvidia|flashinfer|tilelang|quack|tokenspeed|humming|PyNv|nvtx|fastsafe|instant'
  grep -Ev "^($apart|$for_gpus)" <<<"$needs" >"$env/needs.txt"
  grep -E "^($apart)" <<<"$needs" >"$env/apart.txt"
  printf '%s\n' "$@" >"$env/pins.txt"
  pip --no-warn-conflicts --requirement "$env/needs.txt" --constraint "$env/pins.txt" loguru
  pip --no-deps --requirement "$env/apart.txt" --constraint "$env/pins.txt"
  echo "import site; site.addsitedir('$(packages_of "$base")')" >"$site/base.pth"
  touch "$env/complete"
}

install 0.26.0 transformers==5.17.0 xgrammar==0.2.1
install 0.36.0
