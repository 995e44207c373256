"""vLLM calls this in every process, so it stands outside opforge, and imports nothing unasked."""

import os


def register() -> None:
    value = os.environ.get("OPFORGE_VLLM") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"OPFORGE_VLLM must be 0 or 1, got {value!r}")
    if value == "1":
        from opforge._vllm.plugin import install

        install()
