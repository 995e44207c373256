"""What goes into a call of opforge.LLM and what comes out, whatever surrounds it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opforge._runner.text import GrowingText
from quantised_models import quantised_checkpoint, read_tensors, write_tensors
from tiny_models import generate_with_logits, load, prompts_of, saved
from tiny_tokenizers import TEMPLATE, byte_tokenizer, sentencepiece_tokenizer

pytestmark = pytest.mark.filterwarnings("error:opforge")

HYBRID = "qwen3_5_moe_text"
BYTES, PIECES = byte_tokenizer(), sentencepiece_tokenizer()
TEXTS = st.text(st.sampled_from("ab é🌞.\n"), max_size=8)


def with_tokenizer(folder, tokenizer, vocab_size=310):
    saved(folder, "llama", vocab_size=vocab_size, eos_token_id=None)
    tokenizer.save_pretrained(folder)
    return load(folder)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(first=TEXTS, second=TEXTS)
def test_growing_text_continues_its_prompt_and_takes_nothing_back(tokenizer, first, second):
    prompt, whole = tokenizer.encode(f"x{first}"), tokenizer.encode(f"x{first}{second}")
    if whole[: len(prompt)] != prompt:  # A space has merged with a letter.
        return
    tokens, growing, shown = whole[len(prompt) :], GrowingText(tokenizer, prompt), ""
    for count in range(1, len(tokens) + 1):
        shown = growing.update(tokens[:count], count == len(tokens))
        assert second.startswith(shown)
    assert shown == second


def test_a_completion_keeps_its_leading_space_and_a_reply_does_not(tmp_path):
    llm, options = with_tokenizer(tmp_path, PIECES, 54), {"temperature": 9.0, "samples": 20}
    prompt = PIECES.encode("ab c")
    results = llm.generate("ab c", chat=False, max_new_tokens=4, seed=0, **options)
    assert any(result.text.startswith(" ") for result in results)
    for result in results:
        whole = PIECES.decode(prompt + result.token_ids, skip_special_tokens=True)
        assert "ab c" + result.text == whole

    llm._checkpoint.tokenizer.chat_template = "{{ messages[0].content }}"
    for result in llm.generate("ab c", max_new_tokens=4, seed=0, **options):
        assert result.text == PIECES.decode(result.token_ids, skip_special_tokens=True)


def test_text_gets_one_bos_token(tmp_path):
    llm = with_tokenizer(tmp_path, PIECES)
    results = llm.generate(["a", "<s>a", "<s><s>a"], chat=False, max_new_tokens=1)
    assert [result.prompt_tokens for result in results] == [2, 2, 3]


def test_content_in_parts_is_as_the_plain_string(tmp_path):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    llm = with_tokenizer(tmp_path, BYTES)
    plain, listed = (llm.generate([{"role": "user", "content": c}]) for c in ("Hi", parts))
    assert plain == listed


def test_template_options(tmp_path):
    thinking = "{% if enable_thinking is not false %}<think>{% endif %}"
    llm = with_tokenizer(tmp_path, byte_tokenizer(TEMPLATE + thinking))

    def length(**options):
        return llm.generate("hi", max_new_tokens=1, template_options=options)[0].prompt_tokens

    assert length() == length(enable_thinking=False) + len("<think>")
    with pytest.warns(UserWarning, match="does not use these options: 'thinking'"):
        length(thinking=False)
    with pytest.raises(ValueError, match="template's own, got 'tokenize'"):
        length(tokenize=True)


def test_stop_tokens_of_any_type_stop_or_are_refused(tmp_path):
    saved(tmp_path, "qwen3")
    llm = load(tmp_path)
    stop = llm.generate([1], max_new_tokens=1)[0].token_ids[0]
    tensor = torch.tensor([stop])
    for tokens in (stop, {stop}, tensor, tensor[0], list(tensor), tensor.numpy(), iter([stop])):
        assert llm.generate([1], stop_tokens=tokens)[0].token_ids == [stop]
    for tokens in ("</s>", ["</s>"], b"a", [1.5], tensor.float(), [True]):
        with pytest.raises(ValueError, match="stop_tokens must be token ids"):
            llm.generate([1], stop_tokens=tokens)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "bfloat16": lambda _: default_dtype(torch.bfloat16),
    "float64": lambda _: default_dtype(torch.float64),
    "device": lambda device: torch.device(device if device.type == "cuda" else "meta"),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "inference": lambda _: torch.inference_mode(),
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("form", ["yarn", "llama3", "on load", "fp8 by tensor", "gptq"])
def test_the_callers_global_state_changes_no_bit(state, form, best, tmp_path):
    if form in ("yarn", "llama3"):
        rope = {"rope_type": form, "factor": 4.0, "original_max_position_embeddings": 512}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if form == "llama3" else {}
        saved(tmp_path, "llama", rope_parameters={**rope, "rope_theta": 1e4})
    elif form == "on load":
        saved(tmp_path, HYBRID)
    else:
        quantised_checkpoint(tmp_path, form, "qwen3_moe")
    prompts = prompts_of(300, 2)

    def run():
        llm = load(tmp_path, best, quantize="fp8" if form == "on load" else None)
        return generate_with_logits(llm, prompts, max_new_tokens=3, temperature=0.9, seed=1)

    with STATES[state](best):
        results, logits = run()
    wanted_results, wanted = run()
    assert results == wanted_results and all(map(torch.equal, logits, wanted))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_weight_that_is_nan_is_an_error(name, temperature, best, tmp_path):
    saved(tmp_path, "llama")
    tensors = read_tensors(tmp_path)
    tensors[name][5, 5] = torch.nan
    write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match="logits for new token 1 of prompt 0 are not finite"):
        load(tmp_path, best).generate([1, 2], temperature=temperature)


def test_an_overflow_of_float16_is_an_error(best, tmp_path):
    saved(tmp_path, "llama")
    tensors = read_tensors(tmp_path)
    for name in ("up", "down"):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"] *= 1000
    write_tensors(tmp_path, tensors)
    assert load(tmp_path, best, dtype="bfloat16").generate([1, 2], max_new_tokens=3)
    with pytest.raises(ValueError, match="overflows float16 and needs bfloat16"):
        load(tmp_path, best, dtype="float16").generate([1, 2], max_new_tokens=3)


@pytest.mark.parametrize("is_shared", [False, True])
def test_two_threads(is_shared, best, tmp_path):
    saved(tmp_path, HYBRID)
    first, start = load(tmp_path, best), threading.Barrier(2)
    calls = [prompts_of(*[9] * count) for count in (1, 7, 3, 12)]
    wanted = [load(tmp_path, best).generate(prompts, max_new_tokens=12) for prompts in calls]

    def work(llm):
        start.wait()
        found = [llm.generate(prompts, max_new_tokens=12) for prompts in calls]
        streamed = [r for r in llm.stream(calls[0], max_new_tokens=12) if r.finish_reason]
        return [*found, streamed]

    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(work, (first, first if is_shared else load(tmp_path, best))):
            assert found == [*wanted, wanted[0]]


def test_limits_on_samples(tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(ValueError, match="samples must be a whole number from 1 to 65,536"):
        load(tmp_path).generate([1], samples=10**9)
    with pytest.raises(ValueError, match="prompts times samples must be at most 16,777,216"):
        load(tmp_path).generate([[1]] * 300, samples=2**16)
