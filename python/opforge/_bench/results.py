"""The results of one run, and the JSON document that holds them."""

import json
import os
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opforge._bench.against_vllm import Comparison
from opforge._bench.breakdown import Share
from opforge._bench.measure import Measurement
from opforge._bench.model import Rate
from opforge._bench.timing import Ceilings
from opforge._runtime import build_info, current_settings, describe

FORMAT_VERSION = 1

_PEER_PACKAGES = {"fla-core", "flashinfer-python", "transformers", "triton", "vllm"}


def setting_of(device: torch.device, dtype: str) -> dict[str, Any]:
    """What a run's figures depend on."""
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "build": build_info()._asdict(),
        "torch": torch.__version__,
        "packages": {name: installed[name] for name in sorted(_PEER_PACKAGES & set(installed))},
        "device": describe(device)._asdict(),
        "settings": current_settings()._asdict(),
        "dtype": dtype,
    }


@dataclass
class Results:
    setting: dict[str, Any]
    ceilings: Ceilings
    rows: list[Measurement] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)
    step: list[Share] = field(default_factory=list)
    vllm: list[Comparison] = field(default_factory=list)

    @property
    def title(self) -> str:
        model, device = self.setting.get("model"), self.setting["device"]["name"]
        place = f"{model} on {device}" if model else device
        return f"{place}, {self.setting['dtype']}, PyTorch {self.setting['torch']}"

    @property
    def best_rates(self) -> Ceilings:
        """The ceilings, raised to what any row has reached: a limit that is beaten was none.
        A step's shares do not count, since each loads weights in its predecessor's time."""
        timed = [(*row.cost, row.time_us) for row in self.rows if row.time_us]
        reached = [(size / us / 1e3, operations / us / 1e6) for size, operations, us in timed]
        return Ceilings(*map(max, zip(self.ceilings, *reached, strict=True)))

    def to_json(self) -> bytes:
        """With a line for each row."""
        head = {"version": FORMAT_VERSION, **self.setting, "ceilings": self.ceilings._asdict()}
        lists = {"rows": [asdict(row) for row in self.rows]}
        if "model" in self.setting:
            lists["rates"] = [rate._asdict() for rate in self.rates]
            lists["step"] = [share._asdict() for share in self.step]
        if self.vllm:
            lists["vllm"] = [row._asdict() for row in self.vllm]
        texts = {name: json.dumps(value) for name, value in head.items()}
        for name, items in lists.items():
            texts[name] = "[" + ",".join(f"\n  {json.dumps(item)}" for item in items) + "\n ]"
        members = ",\n".join(f' "{name}": {text}' for name, text in texts.items())
        return f"{{\n{members}\n}}\n".encode()

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
            if (version := document.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"its version is {version!r}, and not {FORMAT_VERSION}")
            results = cls(
                document,
                Ceilings(**document.pop("ceilings")),
                [Measurement(**row) for row in document.pop("rows")],
                [Rate(**rate) for rate in document.pop("rates", [])],
                [Share(**share) for share in document.pop("step", [])],
                [Comparison(**row) for row in document.pop("vllm", [])],
            )
            results._check()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{str(path)!r} holds no results of opforge bench: {why}") from None
        return results

    def _check(self) -> None:
        """That what reports print is text, and what they compute with is numbers."""
        texts: list[object] = [self.title]
        divisors: list[object] = [*self.ceilings]
        amounts: list[object] = []
        for row in self.rows:
            texts += [row.name, row.series or "", *row.peers_failed.values()]
            divisors += [*row.peers_us.values(), 1 if row.time_us is None else row.time_us]
            amounts += [row.bytes, row.operations, row.tokens or 0]
        divisors += [figure for row in self.vllm for figure in row[1:]]
        for name, *figures in (*self.rates, *self.step, *self.vllm):
            texts.append(name)
            amounts += [figure or 0 for figure in figures]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a name is not text")
        for least, numbers in ((1e-9, divisors), (0, amounts)):
            for number in numbers:
                if not isinstance(number, int | float) or not least <= number < 1e30:
                    raise TypeError(f"{number!r} is not a measurement")


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` whole, or leave it as it was."""
    if path.exists() and not path.is_file():  # A pipe or a device.
        path.write_bytes(content)
        return
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
