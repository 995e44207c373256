"""The `opforge` command. It exits with 1 for a wrong result, and with 2 for bad input."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from itertools import product

import torch
from rich.table import Table

import opforge
from opforge import _native, _runtime
from opforge._bench import command as benchmarks
from opforge._checks.compare import Mismatch
from opforge._checks.run import verify
from opforge._checks.samples import Samples
from opforge._models.families import FAMILIES
from opforge._runner import command as generate
from opforge._specs import SPECS
from opforge._terminal import harmless, progress, show


def _info(_: argparse.Namespace) -> int:
    build = _runtime.build_info()
    cuda = (
        f"CUDA {build.cuda_version} for {build.cuda_architectures}"
        if build.cuda_version
        else "no CUDA"
    )
    lines = {
        "opforge": f"{build.version}, under PyTorch {torch.__version__}",
        "binding": _native.BINDING,
        "build": f"{build.compiler}, {cuda}",
        "tiers": ", ".join(build.tiers),
        "families": ", ".join(family.title for family in FAMILIES),
        "settings": ", ".join(f"{k}={v}" for k, v in _runtime.current_settings()._asdict().items()),
    }
    for device in _runtime.devices():
        info = _runtime.describe(device)
        if device.type == "cpu":
            details = f"{info.isa}, {info.num_units} threads"
        else:
            details = (
                f"{info.num_units} SMs, {info.shared_bytes >> 10} KiB shared memory, "
                f"{info.l2_bytes >> 20} MiB L2"
            )
        lines[str(device)] = f"{info.name}: tier {info.tier}, {details}"
    if "cuda:0" not in lines:
        lines["cuda"] = f"no usable GPU: {_runtime.why_no_gpu()}"
    for name, text in lines.items():
        print(f"{name:9} {text}")
    return 0


def _check(args: argparse.Namespace) -> int:
    device = _runtime.use_device(args.device)
    variants = _runtime.variants(device)
    dtypes = [args.dtype] if args.dtype else list(_runtime.DTYPES)
    table = Table("operator", *variants, title="Worst error, as a share of its bound", box=None)
    failures = []
    for op in progress(list(SPECS) if args.op == "all" else [args.op], str):
        worst = dict.fromkeys(variants, 0.0)
        for case, dtype, variant in product(SPECS[op].cases, dtypes, variants):
            try:
                with opforge.override(**variants[variant]._asdict()):
                    share = verify(
                        op, SPECS[op].arguments(case, Samples(device, _runtime.DTYPES[dtype]))
                    )
            except Mismatch as error:
                share = torch.inf
                failures.append(f"WRONG {op}/{case}, {dtype}, {variant}: {error}")
            worst[variant] = max(worst[variant], share)
        table.add_row(op, *("WRONG" if share > 1 else f"{share:.2f}" for share in worst.values()))
    show(table)
    print("\n".join(failures) or f"All results on {device} are right.")
    return 1 if failures else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="opforge", description="Operators for LLM inference.")
    parser.add_argument("--version", action="version", version=opforge.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the build, model families and devices").set_defaults(
        run=_info
    )
    check = commands.add_parser("check", help="compare every tier with a float64 reference")
    bench = commands.add_parser("bench", help="check operators, and time them beside PyTorch")
    for command, run, dtype in ((check, _check, None), (bench, benchmarks.bench, "bfloat16")):
        command.set_defaults(run=run)
        command.add_argument("--op", choices=["all", *SPECS], default="all", metavar="NAME|all")
        command.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
        command.add_argument(
            "--dtype", choices=_runtime.DTYPES, default=dtype, help=f"default: {dtype or 'each'}"
        )
    benchmarks.add_arguments(bench)
    runner = commands.add_parser("generate", help="continue prompts with a checkpoint")
    runner.set_defaults(run=generate.generate)
    generate.add_arguments(runner)
    # Only a parser without subcommands lets an optional PROMPT follow the options.
    is_generate = list(argv[:1]) == ["generate"]
    return runner.parse_intermixed_args(argv[1:]) if is_generate else parser.parse_args(argv)


def _complain(text: object) -> None:
    print(f"opforge: {harmless(' '.join(str(text).splitlines()))}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _complain(f"warning: {str(message).removeprefix('opforge: ')}")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(args.run(args))
    except BrokenPipeError:  # The reader has gone, and the last flush must not find that out again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, torch.cuda.OutOfMemoryError) as error:
        _complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
