"""Tables, progress and other people's text on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import DownloadColumn, MofNCompleteColumn, Progress, ProgressColumn

T = TypeVar("T")


def harmless(text: str) -> str:
    """With the characters that would steer a terminal spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: f"\\x{ord(m[0]):02x}", text)


def show(renderable: object) -> None:
    width = None if sys.stdout.isatty() else 120
    Console(markup=False, highlight=False, emoji=False, width=width).print(renderable)


def bar(count: ProgressColumn | None = None, auto_refresh: bool = True) -> Progress:
    """On standard error, if that is a terminal."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns()[:2],
        count or MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=auto_refresh,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """A bar on a terminal, and otherwise a line per item."""
    # Without a refresh thread, nothing runs beside what is being timed.
    with bar(auto_refresh=False) as shown:
        task = shown.add_task("", total=len(items))
        for done, item in enumerate(items):
            shown.update(task, description=label(item), completed=done, refresh=True)
            if shown.disable:
                print(f"[{done + 1}/{len(items)}] {label(item)}", file=sys.stderr, flush=True)
            yield item


def bytes_progress(pieces: Iterator[int], total: int, label: str) -> Iterator[int]:
    """A bar on a terminal, and otherwise a line for every 4 GB."""
    with bar(DownloadColumn()) as shown:
        task, done, reported = shown.add_task(label, total=total), 0, -1
        for piece in pieces:
            if shown.disable and done >> 32 > reported:
                reported = done >> 32
                print(
                    f"{label}: {done / 1e9:.2f} of {total / 1e9:.2f} GB",
                    file=sys.stderr,
                    flush=True,
                )
            done += piece
            shown.advance(task, piece)
            yield piece
