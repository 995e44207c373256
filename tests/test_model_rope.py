"""The runner's rope scalings, with transformers' own models as the oracle."""

import pytest
import torch
import transformers

from tiny_models import assert_matches, edit, generate_with_logits, load, prompts_of, saved

pytestmark = pytest.mark.filterwarnings("error:opforge")

ORIGINAL = 70
FACTORS = {
    "short_factor": [1 + i / 8 for i in range(6)],
    "long_factor": [2.0 + 3 * i for i in range(6)],
}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scalings(rope, tmp_path):
    model = saved(
        tmp_path,
        "llama",
        max_position_embeddings=256,
        rope_parameters={"rope_theta": 500.0, **rope},
    )
    assert_matches(load(tmp_path), model, prompts_of(150), max_new_tokens=3)


def saved_with_longrope(folder, name="longrope", **factors):
    """As Phi-3's configs are published: the original length stands outside the scaling."""
    saved(folder, "phi3", head_dim=16, sliding_window=None, max_position_embeddings=512)
    edit(
        folder / "config.json",
        rope_parameters=None,
        rope_theta=500.0,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=ORIGINAL,
        rope_scaling={"type": name, **FACTORS, **factors},
    )


@torch.no_grad()
def assert_matches_at_each_length(llm, model, prompts, **options):
    """transformers chooses the factors for a whole pass, so each token gets a pass of its own."""
    results, logits = generate_with_logits(llm, prompts, **options)
    for result, ours in zip(results, logits, strict=True):
        prompt, tokens = prompts[result.prompt_index], result.token_ids
        theirs = [
            model(torch.tensor([prompt + tokens[:n]])).logits[0, -1] for n in range(len(ours))
        ]
        torch.testing.assert_close(ours, torch.stack(theirs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("limits", [{}, {"chunk_tokens": 23, "max_sequences": 3}], ids=str)
def test_longrope_follows_each_sequences_own_length(limits, best, tmp_path):
    """Sequences that stay short, that grow long, and that start long, with samples of each."""
    saved_with_longrope(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    llm = load(tmp_path, best, **limits)
    prompts = prompts_of(5, ORIGINAL - 3, 150, ORIGINAL, ORIGINAL + 1, ORIGINAL - 5)
    options = {"max_new_tokens": 6, "samples": 2, "temperature": 1.0, "seed": 1}
    assert_matches_at_each_length(llm, model, prompts[:1], **options)
    assert_matches_at_each_length(llm, model, prompts, **options)


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi3s_earlier_names_for_longrope(name, tmp_path):
    saved_with_longrope(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    saved_with_longrope(tmp_path, name)
    assert_matches_at_each_length(load(tmp_path), model, prompts_of(ORIGINAL), max_new_tokens=2)


@pytest.mark.parametrize("key", FACTORS)
@pytest.mark.parametrize("factors", [None, [1.0], [0] * 6, "a"])
def test_bad_factors_are_refused_before_any_sequence_needs_them(key, factors, tmp_path):
    saved_with_longrope(tmp_path, **{key: factors})
    with pytest.raises(ValueError, match=f"config.json.*{key}"):
        load(tmp_path)
