"""The MTP head as vLLM's draft model. Its weights are the target's, which has read them."""

from collections.abc import Iterable
from types import SimpleNamespace

from torch import Tensor, nn
from vllm.config import VllmConfig

from opforge._vllm.caches import Caches
from opforge._vllm.guest import Guest


class OpforgeMtp(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        layers = vllm_config.compilation_config.static_forward_context.values()
        self._guest: Guest = next(layer.guest for layer in layers if hasattr(layer, "guest"))
        model = self._guest.model
        assert model.mtp is not None
        self.config, self._head = vllm_config.model_config.hf_text_config, model.mtp
        self.caches = Caches(self._head.stack.blocks, vllm_config, f"{prefix}.mtp")
        self.model = SimpleNamespace(embed_tokens=SimpleNamespace(weight=model.embeddings))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self._guest.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        with self._guest.forward_pass(self.caches, positions) as (steps, pools):
            hidden: Tensor = self._head(x, hidden_states, steps[0], pools)
        return hidden

    def compute_logits(self, hidden_states: Tensor, spec_step_idx: int = 0) -> Tensor:
        return self._guest.logits(hidden_states, is_draft=True)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        pass
