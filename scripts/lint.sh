#!/usr/bin/env bash
# Runs every linter, after `./build.sh test`. Needs clang-tidy and shellcheck from the system.
# With --deep the static analyser also follows calls into large functions, in three times as long.
set -euo pipefail
case ${1:-} in
  '') depth=shallow ;;
  --deep) depth=deep ;;
  *)
    echo "usage: $0 [--deep]" >&2
    exit 2
    ;;
esac
cd "$(dirname "$0")/.."
export PATH=${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH
python -m pip install --quiet --group lint

ruff check .
ruff format --check .
mypy
shellcheck build.sh .ci/run scripts/*.sh
git ls-files -z '*.h' '*.c' '*.cc' '*.cuh' '*.cu' | xargs -0 clang-format --dry-run --Werror

# Each host file once, CPU kernels in their AVX2 form, and without the flags that only GCC knows.
database=$(mktemp -d)
trap 'rm -rf "$database"' EXIT
python - "${BUILD_DIR:-build}/compile_commands.json" >"$database/compile_commands.json" <<'END'
import json, re, sys
entries = [e for e in json.load(open(sys.argv[1])) if "host_simt_host" not in e["command"]]
entries.sort(key=lambda entry: "ISA=avx2" in entry["command"])
for entry in entries:
    entry["command"] = re.sub(r" -(fsched|Wno-maybe|Wno-class)\S+", "", entry["command"])
print(json.dumps(list({e["file"]: e for e in entries if e["file"].endswith(".cc")}.values())))
END
git ls-files -z '*.cc' | xargs -0 -n 1 -P "$(getconf _NPROCESSORS_ONLN)" \
  clang-tidy --quiet -p "$database" --extra-arg={-Xclang,-analyzer-config,-Xclang,"mode=$depth"} \
  2> >(grep -v ' generated\.$' >&2)
