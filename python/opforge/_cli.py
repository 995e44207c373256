"""The `opforge` command. It exits with 1 for a wrong result, and with 2 for bad input."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import TypeVar

import torch
from rich.table import Table

import opforge
from opforge import _runtime
from opforge._bench import report
from opforge._bench.measure import measure
from opforge._bench.model import SHAPES, Work, measure_model, works_for
from opforge._bench.rows import Row, rows_for
from opforge._bench.timing import measure_ceilings
from opforge._checks.cases import CASES, verify
from opforge._checks.compare import Mismatch
from opforge._checks.samples import Samples
from opforge._runner import command as generate
from opforge._terminal import harmless, progress, show

Named = TypeVar("Named", Row, Work)


def _choose_device(name: str) -> torch.device:
    device = _runtime.choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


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
    dtypes = [args.dtype] if args.dtype else list(_runtime.DTYPES)
    table = Table("operator", *variants, title="Worst error, as a share of its bound", box=None)
    failures = []
    for op in progress(list(CASES) if args.op == "all" else [args.op], str):
        worst = dict.fromkeys(variants, 0.0)
        for case, dtype, variant in product(CASES[op], dtypes, variants):
            try:
                with opforge.override(**variants[variant]._asdict()):
                    share = verify(op, case.arguments(op, Samples(device, _runtime.DTYPES[dtype])))
            except Mismatch as error:
                share = torch.inf
                failures.append(f"WRONG {op}/{case}, {dtype}, {variant}: {error}")
            worst[variant] = max(worst[variant], share)
        table.add_row(op, *("WRONG" if share > 1 else f"{share:.2f}" for share in worst.values()))
    show(table)
    print("\n".join(failures) or f"All results on {device} are right.")
    return 1 if failures else 0


def _matching(candidates: Sequence[Named], pattern: str) -> list[Named]:
    rows = [row for row in candidates if fnmatchcase(row.name, pattern)]
    if not rows:
        names = ", ".join(row.name for row in candidates)
        raise ValueError(f"--row must match one of {names}, got {pattern!r}")
    return rows


def _bench_model(args: argparse.Namespace, device: torch.device) -> int:
    if args.op != "all" or args.compile:
        raise ValueError("--model takes neither --op nor --compile")
    works, dtype = _matching(works_for(device), args.row), _runtime.DTYPES[args.dtype]
    ceilings = measure_ceilings(device, dtype)
    rates, shares = measure_model(
        args.model, works, device, dtype, not args.no_transformers, args.quantize
    )
    for table in report.model_tables(
        rates, shares, ceilings, f"{args.model} on {report.title(device, args.dtype)}"
    ):
        show(table)
    if args.json:
        results = {
            "model": args.model,
            "quantize": args.quantize,
            "rates": [rate._asdict() for rate in rates],
            "step": [share._asdict() for share in shares],
        }
        report.save(args.json, {"rows": [], **results}, ceilings, device, args.dtype)
    return 0


def _bench(args: argparse.Namespace) -> int:
    device, dtype = _choose_device(args.device), _runtime.DTYPES[args.dtype]
    path: Path | None = args.json
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"--json must be a file that can be written, got {str(path)!r}")
    if args.model:
        return _bench_model(args, device)

    if args.quantize or args.no_transformers:
        raise ValueError("--quantize and --no-transformers need --model")
    rows = _matching([row for row in rows_for(device) if args.op in ("all", row.op)], args.row)
    ceilings = measure_ceilings(device, dtype)
    results = [
        measure(row, device, dtype, args.compile) for row in progress(rows, lambda r: r.name)
    ]
    show(report.table(results, ceilings, report.title(device, args.dtype)))
    for result in results:
        if result.wrong or result.skipped:
            print(f"{result.name}: {result.wrong or result.skipped}")
        for peer, reason in result.peers_failed.items():
            print(f"{result.name}: {peer} did not run: {reason}")
    if path:
        report.save(
            path, {"rows": [asdict(result) for result in results]}, ceilings, device, args.dtype
        )
    return 1 if any(result.wrong for result in results) else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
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
            "--dtype", choices=_runtime.DTYPES, default=dtype, help=f"default: {dtype or 'each'}"
        )
    bench.add_argument(
        "--row", default="*", metavar="PATTERN", help="only rows like 'moe/qwen35/*'"
    )
    bench.add_argument("--compile", action="store_true", help="add torch.compile to the peers")
    bench.add_argument(
        "--model", choices=SHAPES, help="time this shape with random weights instead"
    )
    bench.add_argument("--quantize", choices=["fp8"], help="with --model: opforge's weights")
    bench.add_argument("--no-transformers", action="store_true", help="with --model: no peer")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    runner = commands.add_parser("generate", help="continue prompts with a checkpoint")
    runner.set_defaults(run=generate.generate)
    generate.add_arguments(runner)
    # Only a parser without subcommands lets an optional PROMPT follow the options.
    is_generate = list(argv[:1]) == ["generate"]
    return runner.parse_intermixed_args(argv[1:]) if is_generate else parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with torch.no_grad():
            return int(args.run(args))
    except BrokenPipeError:  # The reader has gone, and the last flush must not find that out again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
        print(f"opforge: {harmless(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
