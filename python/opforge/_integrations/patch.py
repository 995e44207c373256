"""Puts a loaded transformers model on opforge's operators."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from opforge._integrations import layers

MODEL_TYPES = (
    "llama",
    "mixtral",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
)


@dataclass
class PatchReport:
    """What `patch` did. `print` gives a summary.

    Attributes:
        replaced: From a module's name to the operators that now do its work.
        left: From a module's name to why its own work still runs in PyTorch.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left", self.left)):
            lines.append(f"{title}: {len(entries)} modules")
            lines += [f"{n:6}  {what}" for what, n in Counter(entries.values()).most_common()]
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Put a transformers model on opforge's operators, in place and for inference only.

    Takes Llama, Mixtral, Qwen3, Qwen3-MoE, and Qwen3.5 dense and MoE. Only this model's modules
    change, and they go on using their own parameters, so no weight is copied. The model gets
    its own copy of its config, which names opforge as the attention implementation.
    """
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in MODEL_TYPES:
        raise ValueError(
            f"patch: model must be a transformers model of type {', '.join(MODEL_TYPES)}, "
            f"got {type(model).__name__} of type {model_type}"
        )
    report = PatchReport()
    modules = dict(model.named_modules())
    for name, module in modules.items():
        found = layers.replacement_for(module, parent=modules[name.rpartition(".")[0]])
        if isinstance(found, layers.Replacement):
            if found.forward is not None:
                # Unlike a bound method, a partial survives pickling and deep copies.
                module.forward = partial(found.forward, module)
            report.replaced[name] = found.operators
        elif found is not None:
            report.left[name] = found
    if "paged_attention" in report.replaced.values():
        from opforge._integrations import attention  # Only now is transformers needed.

        attention.install(model)
    return report
