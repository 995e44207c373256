"""The `opforge` command. It exits with 1 for a wrong result, and with 2 for bad input."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

import opforge
from opforge import _runtime
from opforge._bench import report
from opforge._bench.measure import measure
from opforge._bench.rows import rows_for
from opforge._bench.timing import measure_ceilings
from opforge._checks.cases import CASES, verify
from opforge._checks.compare import Mismatch
from opforge._checks.samples import Samples

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

T = TypeVar("T")


def _show(renderable: object) -> None:
    width = None if sys.stdout.isatty() else 120
    Console(markup=False, highlight=False, emoji=False, width=width).print(renderable)


def _progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """A bar on a terminal, and otherwise a line per item, on standard error."""
    console = Console(stderr=True)
    # Without a refresh thread, nothing runs beside what is being timed.
    with Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=len(items))
        for done, item in enumerate(items):
            bar.update(task, description=label(item), completed=done, refresh=True)
            if not console.is_terminal:
                print(f"[{done + 1}/{len(items)}] {label(item)}", file=sys.stderr, flush=True)
            yield item


def _choose_device(name: str) -> torch.device:
    present = {str(device): device for device in _runtime.devices()}
    wanted = {"auto": "cuda:0" if "cuda:0" in present else "cpu", "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        why = "" if _runtime.build_info().cuda_version else " (this build has no CUDA)"
        raise ValueError(f"--device must be one of auto, {', '.join(present)}{why}, got {name!r}")
    if present[wanted].type == "cuda":
        torch.cuda.set_device(present[wanted])
    return present[wanted]


def _info(_: argparse.Namespace) -> int:
    build = _runtime.build_info()
    cuda = (
        f"CUDA {build.cuda_version} for {build.cuda_architectures}"
        if build.cuda_version
        else "no CUDA"
    )
    lines = {
        "opforge": f"{build.version}, under PyTorch {torch.__version__}",
        "build": f"{build.compiler}, {cuda}",
        "tiers": ", ".join(build.tiers),
        "settings": ", ".join(f"{k}={v}" for k, v in _runtime.current_settings()._asdict().items()),
    }
    for device in _runtime.devices():
        info = _runtime.describe(device)
        if device.type == "cpu":
            details = f"{info.isa}, {info.num_units} threads"
        else:
            details = (
                f"{info.num_units} multiprocessors, {info.shared_bytes >> 10} KiB shared memory, "
                f"{info.l2_bytes >> 20} MiB L2"
            )
        lines[str(device)] = f"{info.name}: tier {info.tier}, {details}"
    if "cuda:0" not in lines:
        lines["cuda"] = "no usable GPU"
    for name, text in lines.items():
        print(f"{name:9} {text}")
    return 0


def _check(args: argparse.Namespace) -> int:
    device = _choose_device(args.device)
    variants = _runtime.variants(device)
    dtypes = [args.dtype] if args.dtype else list(_DTYPES)
    table = Table("operator", *variants, title="Worst error, as a share of its bound", box=None)
    failures = []
    for op in _progress(list(CASES) if args.op == "all" else [args.op], str):
        worst = dict.fromkeys(variants, 0.0)
        for case, dtype, variant in product(CASES[op], dtypes, variants):
            try:
                with opforge.override(**variants[variant]._asdict()):
                    share = verify(op, case.arguments(op, Samples(device, _DTYPES[dtype])))
            except Mismatch as error:
                share = torch.inf
                failures.append(f"WRONG {op}/{case}, {dtype}, {variant}: {error}")
            worst[variant] = max(worst[variant], share)
        table.add_row(op, *("WRONG" if share > 1 else f"{share:.2f}" for share in worst.values()))
    _show(table)
    print("\n".join(failures) or f"All results on {device} are right.")
    return 1 if failures else 0


def _bench(args: argparse.Namespace) -> int:
    device, dtype = _choose_device(args.device), _DTYPES[args.dtype]
    candidates = [row for row in rows_for(device) if args.op in ("all", row.op)]
    rows = [row for row in candidates if fnmatchcase(row.name, args.row)]
    if not rows:
        names = ", ".join(row.name for row in candidates)
        raise ValueError(f"--row must match one of {names}, got {args.row!r}")
    path: Path | None = args.json
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"--json must be a file that can be written, got {str(path)!r}")

    ceilings = measure_ceilings(device, dtype)
    results = [
        measure(row, device, dtype, args.compile) for row in _progress(rows, lambda r: r.name)
    ]
    _show(report.table(results, ceilings, device, args.dtype))
    for result in results:
        if result.wrong or result.skipped:
            print(f"{result.name}: {result.wrong or result.skipped}")
        for peer, reason in result.peers_failed.items():
            print(f"{result.name}: {peer} did not run: {reason}")
    if path:
        report.save(path, results, ceilings, device, args.dtype)
    return 1 if any(result.wrong for result in results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opforge", description="Operators for LLM inference.")
    parser.add_argument("--version", action="version", version=opforge.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the build, devices and tiers").set_defaults(run=_info)
    check = commands.add_parser("check", help="compare every tier with a float64 reference")
    bench = commands.add_parser("bench", help="check operators, and time them beside PyTorch")
    for command, run, dtype in ((check, _check, None), (bench, _bench, "bfloat16")):
        command.set_defaults(run=run)
        command.add_argument("--op", choices=["all", *CASES], default="all", metavar="NAME|all")
        command.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
        command.add_argument(
            "--dtype", choices=_DTYPES, default=dtype, help=f"default: {dtype or 'each'}"
        )
    bench.add_argument(
        "--row", default="*", metavar="PATTERN", help="only rows like 'moe/qwen35/*'"
    )
    bench.add_argument("--compile", action="store_true", help="add torch.compile to the peers")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with torch.no_grad():
            return int(args.run(args))
    except (ValueError, OSError) as error:
        print(f"opforge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
