"""SmolLM3: Llama, with no position embedding in some layers, which may slide."""

from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields, list_of, whole
from opforge._models.architecture import SLIDING_LAYERS
from opforge._models.families.llama import Llama
from opforge._models.rope import FULL, UNROTATED


class SmolLM3(Llama):
    title = "SmolLM3"
    model_types = ("smollm3",)
    fields: ClassVar = {
        **Llama.fields,
        **SLIDING_LAYERS,
        "use_sliding_window": FLAG,
        "no_rope_layers": list_of(whole(0, 1)),
        "no_rope_layer_interval": SIZE,
    }
    has_unrotated_layers = True

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        stored.ignore("max_window_layers")  # Its layer types decide.
        return stored

    def check(self, text: Fields) -> None:
        super().check(text)
        config = self.config
        if len(config.no_rope_layers) < config.num_hidden_layers:
            raise text.refusal("no_rope_layers", "have an entry for each of num_hidden_layers")
        # transformers would then slide or not, by its implementation of attention.
        if "sliding_attention" in config.layer_types and not config.use_sliding_window:
            raise text.refusal("use_sliding_window", "be true where layer_types has sliding layers")

    def rope_kind(self, index: int) -> str:
        return FULL if self.config.no_rope_layers[index] else UNROTATED
