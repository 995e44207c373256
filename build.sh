#!/usr/bin/env bash
# Sets up, builds, runs and tests opforge from this checkout.
set -euo pipefail

usage() {
  cat <<'END'
usage: ./build.sh MODE [ARGUMENT...]

Each of env, configure and build includes the ones before it.
  env        install the build's Python packages in the active virtual environment, or in .venv
  configure  run CMake
  build      compile, and install the checkout in the environment as an editable package
  run        build, then check and time every operator; arguments go to `opforge bench`
  test       build, then run the C++ and Python tests; arguments go to pytest
  all        test, then run
  clean      remove what the build made

Variables:
  BUILD_DIR                  where CMake works (build)
  PYTHON_BIN                 the Python that makes .venv (python3)
  CMAKE_GENERATOR            (Ninja)
  CMAKE_CUDA_ARCHITECTURES   (those of the cards that are present, or else all)
  OPFORGE_CUDA               AUTO, ON or OFF; AUTO builds CUDA if there is a GPU
  OPFORGE_VENDOR             nvidia, corex or maca; the last two build the cpu and simt tiers
  COREX_ROOT, MACA_PATH      their toolkits (/usr/local/corex, /opt/maca)
  OPFORGE_CUTE               AUTO, ON or OFF; OFF leaves out the sm90 tier
  CUTLASS_ROOT               a CUTLASS tree to use instead of the nvidia-cutlass wheel
  OPFORGE_GPU_FLOAT16        OFF leaves out the GPU's float16 kernels, for a quicker build
  OPFORGE_WERROR             ON makes compiler warnings errors
  OPFORGE_FORCE_RECONFIGURE  1 discards CMake's cache first
END
}

say() { printf 'opforge: %s\n' "$*" >&2; }
fail() {
  say "$@"
  exit 2
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
absolute() { if [[ -z $1 || $1 == /* ]]; then echo "$1"; else echo "$PWD/$1"; fi; }
build_dir=$(absolute "${BUILD_DIR:-$root/build}")
cutlass_root=$(absolute "${CUTLASS_ROOT:-}")
venv=${VIRTUAL_ENV:-$root/.venv}
python=$venv/bin/python
cuda=${OPFORGE_CUDA:-AUTO}
cute=${OPFORGE_CUTE:-AUTO}
vendor=${OPFORGE_VENDOR:-nvidia}

find_vendor_compiler() {
  local variable=COREX_ROOT toolkit=${COREX_ROOT:-/usr/local/corex} compilers=(bin/clang++) compiler
  if [[ $vendor == maca ]]; then
    variable=MACA_PATH toolkit=${MACA_PATH:-/opt/maca}
    compilers=(tools/cu-bridge/bin/cucc mxgpu_llvm/bin/mxcc)
  fi
  for compiler in "${compilers[@]}"; do [[ ! -x $toolkit/$compiler ]] || return 0; done
  fail "OPFORGE_VENDOR is $vendor, but '$toolkit' has no ${compilers[0]}:" \
    "set $variable to the folder of the toolkit"
}

choose_tiers() {
  [[ $cuda =~ ^(AUTO|ON|OFF)$ ]] || fail "OPFORGE_CUDA must be AUTO, ON or OFF, got '$cuda'"
  [[ $cute =~ ^(AUTO|ON|OFF)$ ]] || fail "OPFORGE_CUTE must be AUTO, ON or OFF, got '$cute'"
  [[ $vendor =~ ^(nvidia|corex|maca)$ ]] ||
    fail "OPFORGE_VENDOR must be nvidia, corex or maca, got '$vendor'"
  if [[ $vendor != nvidia ]]; then
    cute=OFF
    # Before anything is downloaded.
    [[ $cuda == OFF ]] || find_vendor_compiler
  elif [[ $cuda == AUTO ]] && ! nvidia-smi -L >/dev/null 2>&1; then
    say "no GPU found, so the CUDA build is skipped (OPFORGE_CUDA=ON builds it anyway)"
    cuda=OFF
  fi
}

pip_install() { (cd "$root" && "$python" -m pip install --quiet "$@"); }

make_env() {
  choose_tiers
  local base=$python
  [[ -x $base ]] || base=${PYTHON_BIN:-python3}
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "Python 3.10 or later is needed, and '$base' is not one; set PYTHON_BIN"
  [[ -x $python ]] || "$base" -m venv "$venv"
  export PATH=$venv/bin:$PATH
  say "installing Python packages in $venv"
  "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip
  pip_install 'pip>=25.1'
  pip_install --group build
  if [[ $cuda != OFF && $cute != OFF && -z $cutlass_root ]]; then
    # Only its headers are used. Among the environment's packages, pip would miss its dependencies.
    local folder=$venv/share/opforge-cute
    cutlass_root=$folder/cutlass_library/source
    [[ -d $cutlass_root ]] || pip_install --no-deps --target "$folder" --group cute
  fi
}

configure() {
  make_env
  local options=()
  case ${OPFORGE_FORCE_RECONFIGURE:-0} in
    0 | OFF | off | false) ;;
    *) options+=(--fresh) ;;
  esac
  cmake -S "$root" -B "$build_dir" -G "${CMAKE_GENERATOR:-Ninja}" "${options[@]}" \
    -DPython_EXECUTABLE="$python" -DOPFORGE_CUDA="$cuda" -DOPFORGE_CUTE="$cute" \
    -DOPFORGE_VENDOR="$vendor" -DOPFORGE_GPU_FLOAT16="${OPFORGE_GPU_FLOAT16:-ON}" \
    -DCUTLASS_ROOT="$cutlass_root" -DOPFORGE_WERROR="${OPFORGE_WERROR:-OFF}" \
    -DCMAKE_CUDA_ARCHITECTURES="${CMAKE_CUDA_ARCHITECTURES:-}"
}

compile() {
  cmake --build "$build_dir" --config Release "$@" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}"
}

build() {
  configure
  compile
  cmake --install "$build_dir" --config Release --component python --prefix "$root/python/opforge"
  pip_install --no-build-isolation --config-settings wheel.cmake=false --editable .
}

run_tests() {
  pip_install --group test
  compile --target host_simt
  ctest --test-dir "$build_dir" --build-config Release --output-on-failure
  (cd "$root" && BUILD_DIR=$build_dir "$python" -m pytest "$@")
}

run_bench() { "$python" -m opforge bench "$@"; }

clean() {
  if [[ -e $build_dir ]]; then
    [[ -f $build_dir/CMakeCache.txt && ! -f $build_dir/CMakeLists.txt ]] ||
      fail "'$build_dir' is not a CMake build folder, so it is left alone"
    rm -rf "$build_dir"
  fi
  rm -rf "$root/python/opforge/lib"
}

mode=${1:-}
[[ $# -eq 0 ]] || shift
case $mode in
  env) make_env ;;
  configure) configure ;;
  build) build ;;
  run)
    build
    run_bench "$@"
    ;;
  test)
    build
    run_tests "$@"
    ;;
  all)
    build
    run_tests
    run_bench "$@"
    ;;
  clean) clean ;;
  -h | --help | help) usage ;;
  *)
    [[ -z $mode ]] || say "unknown mode '$mode'"
    usage >&2
    exit 2
    ;;
esac
