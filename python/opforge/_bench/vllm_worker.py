"""Imported by the worker of a vLLM engine that is being timed, with the plugin or without."""

from typing import Any

import torch

from opforge._vllm.releases import skip_warm_up_of_other_models

skip_warm_up_of_other_models()


class Extension:
    model_runner: Any

    def randomize(self) -> None:
        """As opforge draws its own. vLLM's are near zero, so all tokens take the same experts."""
        for name, parameter in self.model_runner.get_model().named_parameters():
            if "scale" in name:
                parameter.data.fill_(2**-12)
            elif parameter.ndim > 1:
                size = (
                    16 if "embed_tokens" in name else 0.02 * 2 ** (12 * (parameter.itemsize == 1))
                )
                for part in parameter.data.split(max(2**26 // parameter[0].numel(), 1)):
                    part.copy_(
                        torch.randn_like(part, dtype=torch.float32).mul_(size).clamp_(-448, 448)
                    )
            elif "norm" in name:
                parameter.data.fill_(1)
