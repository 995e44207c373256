"""Every tensor and every setting of a checkpoint is used, harmless, named or refused."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from safetensors.torch import save_file

from opforge import _cli
from opforge._runner.checkpoint import Checkpoint
from quantised_models import read_tensors, write_tensors
from tiny_models import FAMILIES, assert_matches, edit, load, prompts_of, saved
from tiny_tokenizers import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("error:opforge")

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_as_transformers(folder, length=9):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_matches(load(folder), model, prompts_of(length), max_new_tokens=2)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}),
        ("tokenizer_config.json", {"auto_map": ["own.Own", None], "tokenizer_class": "Own"}),
        (
            "config.json",
            {"auto_map": {"AutoConfig": "own.Own", "AutoTokenizer": ["own.Own", None]}},
        ),
        ("config.json", {"auto_map": {"AutoConfig": "own.Own"}, "model_type": "own"}),
    ],
)
def test_a_checkpoints_code_never_runs(file, changes, tmp_path, monkeypatch, capsys):
    saved(tmp_path, "llama", vocab_size=256)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / file, **changes)
    monkeypatch.setattr(sys, "stdin", answers := io.StringIO("y\n" * 9))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        _cli.main(["generate", str(tmp_path), "hi", "--device=cpu", "--max-new-tokens=1"])
    printed = capsys.readouterr()
    assert not (tmp_path / "ran").exists() and answers.tell() == 0
    assert "[y/N]" not in printed.out and re.search("auto_map|model_type", printed.err)


def test_a_template_cannot_reach_python(tmp_path):
    saved(tmp_path, "llama", vocab_size=256)
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    byte_tokenizer(escape).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="could not be tokenised"):
        load(tmp_path).generate("hi")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("stored", ["embeddings", "head", "equal", "different"])
def test_ties_are_as_transformers_loads_them(stored, is_sharded, tmp_path):
    saved(tmp_path, "qwen3")
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    tensors = read_tensors(tmp_path)
    if stored == "equal":
        tensors[HEAD] = tensors[EMBEDDINGS]
    tensors.pop({"embeddings": HEAD, "head": EMBEDDINGS}.get(stored), None)
    write_tensors(tmp_path, tensors, is_sharded and (lambda name: f"{len(name) % 3}.safetensors"))
    assert_as_transformers(tmp_path)
    parts = sum(t.nbytes for t in tensors.values()) - (stored == "equal") * 203 * 64 * 4
    assert 0 <= load(tmp_path).memory.weights - parts < 203 * 64 * 4


def test_a_head_that_is_neither_tied_nor_stored_is_refused(tmp_path):
    saved(tmp_path, "qwen3", tie_word_embeddings=True)
    edit(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match=f"lack {HEAD}"):
        load(tmp_path)


def test_shards_overrule_their_index_and_one_file_overrules_both(tmp_path):
    saved(tmp_path, "qwen3")
    tensors, index = read_tensors(tmp_path), tmp_path / "model.safetensors.index.json"
    write_tensors(tmp_path, tensors, lambda name: f"{len(name) % 3}.safetensors")
    files = json.loads(index.read_text())["weight_map"]
    del files[HEAD]
    edit(index, weight_map={**files, "model.norm.weight": files[EMBEDDINGS]})
    assert_as_transformers(tmp_path)
    save_file({**tensors, HEAD: -tensors[HEAD]}, tmp_path / "model.safetensors", {"format": "pt"})
    assert_as_transformers(tmp_path)


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    saved(tmp_path / "inner", "qwen3")
    write_tensors(
        tmp_path / "inner", read_tensors(tmp_path / "inner"), lambda _: "../a.safetensors"
    )
    with pytest.raises(ValueError, match="must be a file in the checkpoint's folder"):
        load(tmp_path / "inner")


def test_unused_tensors_are_named_unless_they_are_harmless(tmp_path):
    saved(tmp_path, "mixtral")
    harmless = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.k_proj.bias": torch.zeros(64),
        "model.layers.0.self_attn.k_scale": torch.tensor(0.5),
    }
    write_tensors(tmp_path, read_tensors(tmp_path) | harmless)
    load(tmp_path)
    unused = [f"model.layers.{x}" for x in ("1.self_attn.q_norm.weight", "1.self_attn.q_proj.bias")]
    unused += ["model.layers.4.input_layernorm.weight", "score.weight"]
    write_tensors(tmp_path, read_tensors(tmp_path) | dict.fromkeys(unused, torch.ones(32)))
    with pytest.warns(UserWarning, match="tensors of the checkpoint are not used") as caught:
        load(tmp_path)
    assert sorted(re.findall("'(.*?)'", str(caught[0].message))) == unused


def test_an_adapter_is_named(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.warns(UserWarning, match="adapter .* is not applied"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("suppress_tokens", [3], []),
        ("bad_words_ids", [[3]], None),
        ("typical_p", 0.9, 1.0),
        ("no_repeat_ngram_size", 3, 0),
        ("min_length", 5, 0),
        ("num_beams", 4, 1),
        ("forced_eos_token_id", 3, None),
        ("forced_bos_token_id", 0, None),
        ("final_logit_softcapping", 30.0, None),
    ],
)
def test_settings_that_are_not_applied_are_named(file, key, value, neutral, tmp_path):
    saved(tmp_path, "llama")
    edit(tmp_path / file, **{key: neutral})
    load(tmp_path)
    edit(tmp_path / file, **{key: value})
    with pytest.warns(UserWarning, match=f"{file} are not applied: '{key}'$"):
        assert len(load(tmp_path).generate([1], max_new_tokens=1)) == 1


def test_stop_strings_without_a_tokenizer_are_named(tmp_path):
    saved(tmp_path, "llama")
    edit(tmp_path / "generation_config.json", stop_strings=["a"])
    with pytest.warns(UserWarning, match="without a tokenizer.*'stop_strings'"):
        assert len(load(tmp_path).generate([1], max_new_tokens=1)) == 1


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_family_that_rotates_whole_heads_says_so(family, tmp_path):
    saved(tmp_path, family)
    edit(tmp_path / "config.json", partial_rotary_factor=0.5)
    with pytest.warns(UserWarning, match="'partial_rotary_factor'"):
        assert_as_transformers(tmp_path)


def test_linear_scaling_lengthens_the_context(tmp_path):
    saved(tmp_path, "llama", max_position_embeddings=32)
    scaling = {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": 500}
    edit(tmp_path / "config.json", rope_parameters=None, **scaling)
    assert_as_transformers(tmp_path, 120)
    with pytest.raises(ValueError, match="context of 128"):
        load(tmp_path).generate(prompts_of(128))


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_ministral_slides_in_the_layers_that_it_lists(model_type, tmp_path):
    saved(tmp_path, "mistral")
    layer_types = ["full_attention", "sliding_attention"] * 2
    edit(tmp_path / "config.json", model_type=model_type, layer_types=layer_types)
    assert_as_transformers(tmp_path, 50)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_odd_field_runs_or_is_refused_in_one_line(family, tmp_path):
    saved(tmp_path, family)
    path = tmp_path / "config.json"
    clean = json.loads(path.read_text())
    for key in clean:
        others = {name: value for name, value in clean.items() if name != key}
        for odd in ({}, *({key: value} for value in (None, 0, -1, 1.5, "a", [], {"a": 1}, 2**70))):
            path.write_text(json.dumps(others | odd))
            warnings.simplefilter("ignore")
            try:
                load(tmp_path).generate([1], max_new_tokens=1)
            except ValueError as refusal:
                assert "\n" not in str(refusal) and "config.json" in str(refusal), odd or key
                assert key in str(refusal) or "to match config.json" in str(refusal), odd or key


def test_generation_settings_of_the_wrong_type_are_refused(tmp_path):
    saved(tmp_path, "llama")
    for key, value in {"eos_token_id": "</s>", "top_p": 2, "max_new_tokens": 0}.items():
        (tmp_path / "generation_config.json").write_text(
            json.dumps({"do_sample": True, key: value})
        )
        with pytest.raises(ValueError, match=f"generation_config.json: {key} must be"):
            Checkpoint.open(tmp_path)


class Mirror(BaseHTTPRequestHandler):
    """Serves one model's files by name, and no listing."""

    def do_HEAD(self):
        name = re.fullmatch(r"/some/model/resolve/\w+/([\w.-]+)", self.path)
        path = name and self.server.folder / name[1]
        content = path.read_bytes() if path and path.is_file() else b""
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        if content:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.end_headers()
        return content

    def do_GET(self):
        with suppress(BrokenPipeError):
            self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_hub_that_serves_no_listing_and_then_the_cache(tmp_path, capsys):
    folder = tmp_path / "model"
    saved(folder, "llama", vocab_size=256)
    byte_tokenizer().save_pretrained(folder)
    write_tensors(folder, read_tensors(folder), lambda name: f"layers-{len(name) % 3}.safetensors")
    options = ["hi", "--device=cpu", "--max-new-tokens=5"]
    _cli.main(["generate", str(folder), *options])
    wanted = capsys.readouterr().out

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        for is_offline in "01":
            environment = {**os.environ, **variables, "HF_HUB_OFFLINE": is_offline}
            command = [sys.executable, "-m", "opforge", "generate", "some/model", *options]
            assert subprocess.check_output(command, env=environment).decode() == wanted
        server.shutdown()
