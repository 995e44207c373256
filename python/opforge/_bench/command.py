"""`opforge bench`."""

import argparse
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch

from opforge import _runtime
from opforge._bench import against_vllm, plans, report
from opforge._bench.measure import Measurement, measure
from opforge._bench.model import SHAPES, Work, checkpoint_of, measure_model, works_for
from opforge._bench.results import Results, setting_of, write_whole
from opforge._bench.sweep import sweeps_for
from opforge._bench.timing import measure_ceilings
from opforge._bench.vllm_engine import MIXED
from opforge._checks.spec import Row
from opforge._runner.checkpoint import Checkpoint
from opforge._specs import rows_for
from opforge._terminal import harmless, progress, show

Named = TypeVar("Named", Row, Work, Measurement)

_PLOT_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--row",
        default="*",
        metavar="PATTERN",
        help="only rows like 'moe/qwen35/*'; with --model, also any PHASE/SEQUENCES/LENGTH",
    )
    add("--compile", action="store_true", help="add torch.compile to the peers")
    add("--sweep", action="store_true", help="time series of token counts, and name their cliffs")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("opforge-bench.svg"),
        metavar="FILE",
        help="sweep, and draw time against tokens (default: %(const)s)",
    )
    add("--every-plan", action="store_true", help="time each row under every kernel and tile")
    add(
        "--model",
        metavar="SHAPE|CHECKPOINT",
        help=f"time a whole model instead: {', '.join(SHAPES)}, a folder or a hub name",
    )
    add("--quantize", choices=["fp8"], help="with --model: opforge's weights")
    add("--no-transformers", action="store_true", help="with --model: no peer")
    add("--vllm", action="store_true", help="with --model: vLLM, with and without the plugin")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--load", type=Path, metavar="FILE", help="show or plot saved results instead")


def _check_arguments(args: argparse.Namespace) -> None:
    """Before any time goes into measuring."""
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(f"{flag} must be a file that can be written, got {str(path)!r}")
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {str(args.plot)!r}")
    if args.plot and not find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install 'opforge[plot]'")
    if args.load and (args.model or args.compile or args.json):
        raise ValueError("--load takes none of --model, --compile and --json")
    if args.model and (args.op != "all" or args.compile or args.sweep or args.plot):
        raise ValueError("--model takes none of --op, --compile, --sweep and --plot")
    if args.every_plan and (args.model or args.compile or args.plot or args.json or args.load):
        raise ValueError("--every-plan takes none of --model, --compile, --plot, --json and --load")
    if not args.model and (args.quantize or args.no_transformers):
        raise ValueError("--quantize and --no-transformers need --model")
    if args.vllm and not args.model:
        raise ValueError("--vllm needs --model")
    if args.vllm and args.row.startswith("cycle/"):
        raise ValueError("--vllm times no cycle of speculation")
    if args.vllm and (args.device not in ("auto", "cuda") or torch.cuda.device_count() == 0):
        raise ValueError("--vllm needs a GPU, and takes the first that CUDA_VISIBLE_DEVICES names")


def _matching(candidates: Sequence[Named], pattern: str, op: str = "all") -> list[Named]:
    candidates = [row for row in candidates if op in ("all", getattr(row, "op", None))]
    if not candidates:
        raise ValueError(f"none of these rows runs {op}")
    rows = [row for row in candidates if fnmatchcase(row.name, pattern)]
    if not rows:
        names = dict.fromkeys(getattr(row, "series", None) or row.name for row in candidates)
        raise ValueError(f"--row must match one of {', '.join(names)}, got {pattern!r}")
    return rows


def _rows(args: argparse.Namespace, device: torch.device) -> list[Row]:
    rows = (sweeps_for if args.sweep or args.plot else rows_for)(device)
    return _matching(rows, args.row, args.op)


def _time_every_plan(args: argparse.Namespace) -> int:
    device, dtype = _runtime.use_device(args.device), _runtime.DTYPES[args.dtype]
    rows = progress(_rows(args, device), lambda row: row.name)
    contests = [plans.time_plans(row, device, dtype) for row in rows]
    show(plans.table(contests))
    for contest in contests:
        for plan, error in contest.wrong.items():
            print(f"WRONG {contest.name} under {plan}: {error}")
    return 1 if any(contest.wrong for contest in contests) else 0


def _works(args: argparse.Namespace, device: torch.device, checkpoint: Checkpoint) -> list[Work]:
    if not (named := Work.parse(args.row)):
        return _matching(works_for(device, checkpoint), args.row)
    return [named._replace(phase="decode"), named] if named.phase == "cycle" else [named]


def _compare_with_vllm(args: argparse.Namespace) -> list[against_vllm.Comparison]:
    works = _works(args, torch.device("cuda"), checkpoint_of(args.model))
    rows = [work.name for work in works] + [MIXED] * (args.row == "*")
    return against_vllm.compare(args.model, args.quantize, args.dtype, rows)


def _measure(args: argparse.Namespace) -> Results:
    # This process takes the card last, since it would not give all of it back.
    vllm = _compare_with_vllm(args) if args.vllm else []
    device, dtype = _runtime.use_device(args.device), _runtime.DTYPES[args.dtype]
    setting = setting_of(device, args.dtype)
    if args.model:
        checkpoint = checkpoint_of(args.model)
        works = _works(args, device, checkpoint)
        ceilings = measure_ceilings(device, dtype)
        with_peer = not (args.no_transformers or args.vllm)
        rates, step = measure_model(checkpoint, works, device, dtype, with_peer, args.quantize)
        setting |= {"model": args.model, "quantize": args.quantize}
        return Results(setting, ceilings, rates=rates, step=step, vllm=vllm)
    rows = _rows(args, device)
    results = Results(setting, measure_ceilings(device, dtype))
    for row in progress(rows, lambda row: row.name):
        results.rows.append(measure(row, device, dtype, args.compile))
    return results


def bench(args: argparse.Namespace) -> int:
    _check_arguments(args)
    if args.every_plan:
        return _time_every_plan(args)
    results = Results.load(args.load) if args.load else _measure(args)
    if args.load and results.rows:
        results.rows = _matching(results.rows, args.row, args.op)
    for table in report.tables(results):
        show(table)
    for remark in report.remarks(results):
        print(harmless(remark))
    if args.json:
        write_whole(args.json, results.to_json())
    if args.plot:
        from opforge._bench.plot import draw

        write_whole(args.plot, draw(results, args.plot.suffix[1:].lower()))
    return 1 if any(row.wrong for row in results.rows) else 0
