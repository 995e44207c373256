"""Real vLLM with the plugin, against transformers. scripts/vllm_env.sh makes the environments; one
whose own Python has vLLM uses that, on its GPU."""

import json
import os
import pickle
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from quantised_models import gpt_oss_checkpoint, int4, quantised_checkpoint
from tiny_models import FAMILIES, SIZES, edit, prompts_of, saved, saved_with_mtp, tiny

HERE = Path(__file__).parent
PYTHONS = {
    path.parents[1].name: path
    for path in sorted(
        Path(os.environ.get("BUILD_DIR", HERE.parent / "build")).glob("vllm/*/bin/python")
    )
}
ON_GPU = torch.cuda.is_available() and find_spec("vllm") is not None

ENVIRONMENT = {
    "OPFORGE_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For the worker's own function.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",  # Or every engine would compile all of vLLM again.
}
WITHOUT_A_GPU = {
    "PYTHONPATH": str(HERE / "vllm_host"),
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "block_size": 16,
    "kv_cache_memory_bytes": 8 << 20,
    "enable_prefix_caching": True,
    "enforce_eager": not ON_GPU,
    "gpu_memory_utilization": 0.05,
}
HYBRID = {"family": "qwen3_5_moe_text", "linear_key_head_dim": 32}

pytestmark = [pytest.mark.slow, *[pytest.mark.gpu] * ON_GPU]


@pytest.fixture(params=["installed"] if ON_GPU else PYTHONS)
def python(request):
    return sys.executable if ON_GPU else PYTHONS[request.param]


on_one_release = pytest.mark.parametrize(
    "python", ["installed"] if ON_GPU else list(PYTHONS)[-1:], indirect=True
)


def runs_every_kernel(python):
    """On a CPU, releases after 0.26 have no top-k, drafts or grammar masks that work."""
    return ON_GPU or "0.26" in Path(python).parts


def environment(**changes):
    return os.environ | ENVIRONMENT | ({} if ON_GPU else WITHOUT_A_GPU) | changes


def step(prompts, new_tokens=6, **more):
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    return {"prompts": prompts, "sampling": {"max_tokens": new_tokens, "ignore_eos": True}, **more}


def play(python, folder, steps, with_plugin=True, **options):
    """The results of each step, and the log."""
    path = folder / "steps.pickle"
    path.write_bytes(pickle.dumps(({"model": str(folder), **OPTIONS, **options}, steps)))
    command = [python, HERE / "vllm_worker.py", path]
    done = subprocess.run(
        command,
        env=environment(OPFORGE_VLLM=str(int(with_plugin))),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert done.stdout.count("opforge runs this") == with_plugin, done.stdout
    return pickle.loads(path.read_bytes()), done.stdout


@torch.no_grad()
def assert_agree(results, model, tolerance=1e-3, **inputs):
    """Each token is transformers' choice too, with the same log probability."""
    for result in results:
        tokens = torch.tensor(result["tokens"])
        ids = torch.tensor([result["prompt"] + result["tokens"][:-1]])
        if inputs:
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        logits = model(ids, **inputs).logits[0]
        theirs = logits[-len(tokens) :].log_softmax(-1)
        ours = torch.tensor(result["logprobs"])
        for wanted in (theirs.gather(1, tokens[:, None])[:, 0], theirs.amax(-1)):
            torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance)


def test_a_hybrid_model_batched_chunked_cached_and_updated(python, tmp_path):
    model = saved(tmp_path, **HYBRID)
    prompts = prompts_of(150, 1, 20, 7, 33, 1)
    changed = tiny(**HYBRID)
    for parameter in changed.parameters():
        parameter.data *= 0.9
    torch.save(changed.state_dict(), tmp_path / "new.pt")
    steps = [
        step(prompts),
        step([prompts[0][:140] + prompts[2], *prompts[1:3]]),
        step(prompts[2:5], weights=str(tmp_path / "new.pt")),
        step(prompts[2:3], reloads=True),
    ]
    (first, cached, updated, reloaded), _ = play(python, tmp_path, steps)
    assert_agree(first + cached + reloaded, model)
    assert cached[0]["cached"] > 0
    assert_agree(updated, changed)


@pytest.mark.skipif(not ON_GPU, reason="needs vLLM on a GPU")
@pytest.mark.parametrize(
    "more",
    [
        {"enable_prefix_caching": False},
        {"enable_prefix_caching": True},
        {
            "enable_prefix_caching": False,
            "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        },
    ],
    ids=["plain", "prefixes", "mtp"],
)
def test_graphs_and_their_padding_on_the_tuned_kernels(more, python, tmp_path):
    """Steps of 3, 5 and 7 sequences are padded."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
    dense = {"mlp_only_layers": [0, 1, 2, 3]}  # In float16, a router may choose otherwise.
    model, _ = saved_with_mtp(tmp_path, "qwen3_next", **heads, **dense, initializer_range=0.05)
    steps = [step(prompts_of(*range(1, 1 + 13 * count, 13)), 20) for count in (7, 3, 5, 1)]
    options = {"max_num_seqs": 8, "dtype": "float16", "kv_cache_memory_bytes": 64 << 20}
    options |= {**more, "max_num_batched_tokens": 1024}
    results, log = play(python, tmp_path, steps, **options)
    assert "Capturing CUDA graphs" in log
    assert_agree([result for some in results for result in some], model, tolerance=0.02)


@on_one_release
def test_vllms_batch_invariance_switch(python, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, prompts = saved(tmp_path, **HYBRID), prompts_of(7, 70, 1, 33)
    steps = [step(prompts), *(step([prompt]) for prompt in prompts)]
    (batched, *alone), _ = play(python, tmp_path, steps)
    assert [r["logprobs"] for r in batched] == [r["logprobs"] for (r,) in alone]
    assert_agree(batched, model)


@on_one_release
def test_a_sliding_window_under_preemption(python, tmp_path):
    model = quantised_checkpoint(tmp_path, int4("gptq", 32, stored_zero=8), family="mistral")
    options = {"num_gpu_blocks_override": 9, "max_model_len": 64, "dtype": "float16"}
    (results,), _ = play(python, tmp_path, [step(prompts_of(14, 15, 13, 12), 40)], **options)
    assert_agree(results, model, tolerance=0.03)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_text", "deepseek_v3"])
@on_one_release
def test_families_whose_caches_differ(family, python, tmp_path):
    """A hybrid under another name; heads for each layer type, and shared caches; and latents."""
    if family == "gemma4_text" and ON_GPU and version("vllm").startswith("0.26"):
        pytest.skip("0.26 cannot read a config whose heads differ by layer")
    changes = {
        "qwen3_next": {"linear_key_head_dim": 32},
        "gemma4_text": FAMILIES["gemma4_text-small"],
    }
    model = saved(tmp_path, family, **changes.get(family, {}))
    prompts, chunks = prompts_of(70, 3), {}
    if family == "deepseek_v3":  # Long enough to be expanded, in two chunks.
        prompts, chunks = prompts_of(3, 600), {"max_model_len": 640, "max_num_batched_tokens": 320}
    (results,), _ = play(python, tmp_path, [step(prompts)], **chunks)
    assert_agree(results, model)


@on_one_release
def test_gpt_oss_in_mxfp4(python, tmp_path):
    """vLLM takes that format only in bfloat16."""
    model = gpt_oss_checkpoint(tmp_path, num_experts_per_tok=8)
    (results,), _ = play(python, tmp_path, [step(prompts_of(70, 3))], dtype="bfloat16")
    assert_agree(results, model, tolerance=0.15)


def test_ngram_speculation_changes_no_token(python, tmp_path):
    if not runs_every_kernel(python):
        pytest.skip("later releases draft in a kernel that Triton's interpreter cannot run")
    model = saved(tmp_path, **HYBRID)
    drafting = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_max": 2,
        "prompt_lookup_min": 1,
    }
    prompts = [list(range(203)), [7, 8] * 9]  # Whatever follows the first, it has been seen.
    options = {"speculative_config": drafting, "enable_prefix_caching": False}
    (results,), _ = play(python, tmp_path, [step(prompts, 12)], **options)
    assert_agree(results, model)


@on_one_release
def test_mtp_speculation_changes_no_token(python, tmp_path):
    """So few tokens are likely that some drafts are accepted. 0.26 cannot cache prefixes too."""
    model, _ = saved_with_mtp(tmp_path, "qwen3_next", linear_key_head_dim=32, vocab_size=3)
    prompts = [[token % 3 for token in prompt] for prompt in prompts_of(110, 1, 20)]
    caches = not runs_every_kernel(python)
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    options |= {"enable_prefix_caching": caches, "disable_log_stats": False}
    steps = [step(prompts, 30), step([prompts[0] + prompts[2]])]
    (first, again), log = play(python, tmp_path, steps, **options)
    assert_agree(first + again, model)
    assert int(re.findall(r"accepted (\d+) drafts", log)[-1]) > 0


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_one_release
def test_two_ranks_with_an_fp8_checkpoint(python, tmp_path):
    wide = {"head_dim": 128, "moe_intermediate_size": 128, "intermediate_size": 256}
    model = quantised_checkpoint(tmp_path, "fp8", family="qwen3_moe", **wide)
    options = {"tensor_parallel_size": 2, "dtype": "float16"}
    (results,), _ = play(python, tmp_path, [step(prompts_of(30, 3))], **options)
    assert_agree(results, model, tolerance=0.03)


@on_one_release
def test_dummy_weights_then_a_trainers_with_an_fp8_cache(python, tmp_path):
    model = saved(tmp_path, "mixtral", initializer_range=0.03)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "new.pt")
    steps = [step(prompts_of(60, 1, 9), weights=str(tmp_path / "new.pt"))]
    options = {"load_format": "dummy", "dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    (results,), _ = play(python, tmp_path, steps, **options)
    assert_agree(results, model, tolerance=0.08)


def with_a_vision_tower(folder, **changes):
    """Laid out as Qwen3.5 is published, but with no blocks in the tower."""
    from tokenizers import Tokenizer, models

    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = {word: i for i, word in enumerate([*map(str, range(199)), *special])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    processor = {
        **patches,
        "size": {"shortest_edge": 1024, "longest_edge": 16384},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe",
        text_config={**SIZES, **FAMILIES["qwen3_5_moe_text"], "rope_parameters": rope, **changes},
        vision_config={"depth": 0, "hidden_size": 128, "num_heads": 2, "out_hidden_size": 64},
        **{
            f"{name}_token_id": 199 + i
            for i, name in enumerate(("vision_start", "vision_end", "image", "video"))
        },
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def test_an_image_through_vllms_own_vision_tower(python, tmp_path):
    model = with_a_vision_tower(tmp_path)
    # One colour, so that its patches need no image processor.
    image = torch.full((3, 64, 96), 191, dtype=torch.uint8).permute(1, 2, 0).numpy()
    prompt = {"prompt_token_ids": [5, 6, 199, 201, 200, 7, 8], "multi_modal_data": {"image": image}}
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    (seen, text), _ = play(python, tmp_path, [step([prompt]), step([[3, 1, 4]])], **options)
    assert seen[0]["prompt"].count(201) == 6
    pixels = torch.full((24, 3 * 2 * 16 * 16), 191 / 127.5 - 1)
    assert_agree(seen, model, pixel_values=pixels, image_grid_thw=torch.tensor([[1, 4, 6]]))
    assert_agree(text, model)


@pytest.mark.skipif(not ON_GPU, reason="stock vLLM needs a GPU")
def test_the_mtp_heads_logits_are_vllms_own(python, tmp_path):
    """Without Gated DeltaNet, whose kernels stock vLLM takes minutes to compile."""
    text = {"layer_types": ["full_attention"] * 4, "mtp_num_hidden_layers": 1}
    text["num_experts_per_tok"] = 8  # All, so that rounding changes no choice.
    saved_with_mtp(tmp_path, HYBRID["family"], partial(with_a_vision_tower, **text))
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    options |= {"enable_prefix_caching": False, "enforce_eager": True, "dtype": "float16"}
    options |= {"language_model_only": True, "skip_tokenizer_init": False}
    steps = [step(prompts_of(40), 4, records_drafts=True)]
    ours, theirs = (
        torch.tensor(play(python, tmp_path, steps, with_plugin, **options)[0][0][0]["drafts"][:6])
        for with_plugin in (True, False)
    )
    assert theirs.shape == (6, 203) and theirs.std() > 0.5
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03)


def test_the_benchmark_drives_an_engine_in_its_own_process(python, tmp_path):
    if not runs_every_kernel(python):
        pytest.skip("on a CPU, later releases' top-k needs an extension that their wheel lacks")
    saved(tmp_path, **HYBRID)
    path, rows = tmp_path / "figures.json", ["decode/2/8", "prefill/1/40", "shared/3/32"]
    path.write_text(json.dumps([{"model": str(tmp_path), **OPTIONS}, rows]))
    command = [python, "-m", "opforge._bench.vllm_engine", path]
    subprocess.run(command, env=environment(VLLM_ENABLE_V1_MULTIPROCESSING="1"), check=True)
    figures = json.loads(path.read_text())
    assert list(figures) == [*rows, "start"]
    assert all(figure > 0 for figure in figures.values())


CHOICES = """
import json, sys, vllm
for options in json.loads(sys.argv[1]):
    arguments = vllm.EngineArgs(skip_tokenizer_init=True, max_model_len=64, **options)
    config = arguments.create_engine_config()
    print("chose", config.model_config.hf_config.architectures[0], flush=True)
print("imported", "opforge" in sys.modules)
"""


def choices(python, cases, **variables):
    command = [python, "-c", CHOICES, json.dumps(cases, default=str)]
    done = subprocess.run(
        command,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def test_what_opforge_cannot_serve_is_left_to_vllm_with_one_line(python, tmp_path):
    qwen, odd, other = (tmp_path / name for name in ("qwen", "odd", "other"))
    saved(qwen, "qwen3"), saved(odd, "qwen3")
    edit(odd / "config.json", logit_softcap=30)
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(other)
    cases = {
        "LoRA": {"model": qwen, "enable_lora": True},
        "cache_dtype='fp8_e5m2'": {"model": qwen, "kv_cache_dtype": "fp8_e5m2"},
        "load_format='pt'": {"model": qwen, "load_format": "pt"},
        "'logit_softcap'": {"model": odd},
        "'gpt2'": {"model": other},
    }
    *logs, served, _ = choices(python, [*cases.values(), {"model": qwen}]).split("\n" + "chose")
    for reason, log in zip(cases, logs, strict=True):
        (line,) = [line for line in log.splitlines() if "opforge is not used" in line]
        assert reason in line
    assert not any("Opforge" in log for log in (*logs, served))
    assert "opforge runs this Qwen3 model" in served


@on_one_release
def test_without_the_variable_opforge_is_not_even_imported(python, tmp_path):
    saved(tmp_path, "qwen3")
    log = choices(python, [{"model": tmp_path}], OPFORGE_VLLM="")
    assert "chose Qwen3ForCausalLM" in log
    assert "imported False" in log


@contextmanager
def serving(python, model, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 256 --kv-cache-memory-bytes 50000000"
    flags += " --served-model-name smol --gpu-memory-utilization 0.05" + " --enforce-eager" * (
        not ON_GPU
    )
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags.split()]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(**body):
        url, data = f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        return json.load(opener.open(request, timeout=300))["choices"][0]["message"]["content"]

    variables = environment(VLLM_ENABLE_V1_MULTIPROCESSING="1")
    with log.open("w") as file:
        server = subprocess.Popen(command, env=variables, stdout=file, stderr=subprocess.STDOUT)
    try:
        for _ in range(600):
            assert server.poll() is None, log.read_text()[-6000:]
            with suppress(OSError):
                opener.open(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            time.sleep(1)
        yield post
    finally:
        server.terminate()
        server.wait(60)


def test_a_chat_with_smollm2_over_http(python, tmp_path):
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    try:
        paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in files]
    except Exception as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    with serving(python, Path(paths[0]).parent, tmp_path / "log") as post:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chat = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 12}
        assert "Paris" in post(**chat)
        if runs_every_kernel(python):
            assert post(**chat, structured_outputs={"choice": ["Lyon", "Nice"]}) in ("Lyon", "Nice")
    assert (tmp_path / "log").read_text().count("opforge runs this Llama model") == 1
