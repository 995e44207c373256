"""A few layers of a real checkpoint with their real inputs, kept in one small file.

The file lets a GPU machine without a network run the test: make it elsewhere with
`python tests/real_layers.py`, and bring tests/.cache along.
"""

from pathlib import Path

import pytest
import torch
import transformers

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE = Path(__file__).parent / ".cache" / "smollm2_layers.pt"
LAYERS = (0, 11, 20, 29)


def load_checkpoint():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    except OSError as error:
        pytest.skip(f"{CHECKPOINT} could not be downloaded: {error}")


def load():
    """The configuration, and (weights, input) for each layer."""
    if not FILE.exists():
        model, tokenizer = load_checkpoint()
        text = (Path(__file__).parents[1] / "LICENSE").read_text()
        ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[:, :256]
        with torch.no_grad():
            inputs = model(ids, output_hidden_states=True).hidden_states
        layers = [(model.model.layers[i].bfloat16().state_dict(), inputs[i]) for i in LAYERS]
        FILE.parent.mkdir(exist_ok=True)
        torch.save((model.config.to_json_string(), layers), FILE)
    return torch.load(FILE)


if __name__ == "__main__":
    load()
