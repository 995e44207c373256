"""`opforge generate`, and the files that it reads."""

import json
import sys

import pytest

import opforge
from helpers import torchrun
from opforge import LLM, _cli
from opforge._bench import model as model_bench
from opforge._bench.timing import Ceilings
from opforge._runner import command
from opforge._runner.prompt_file import read_prompts
from opforge._terminal import harmless
from quantised_models import quantised_checkpoint
from tiny_models import FAMILIES, SIZES, edit, tiny
from tiny_tokenizers import TEMPLATE, byte_tokenizer

TOKENIZER = byte_tokenizer(TEMPLATE + "{{ '<no thinking>' if enable_thinking is false }}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    tiny("llama", vocab_size=256, max_position_embeddings=200, eos_token_id=None).save_pretrained(
        path
    )
    TOKENIZER.save_pretrained(path)
    return path


def generate(folder, *arguments):
    return _cli.main(["generate", str(folder), "--device", "cpu", *map(str, arguments)])


def test_a_prompt_is_streamed_as_harmless_text(folder, capsys):
    [result] = opforge.LLM(folder, device="cpu").generate(
        "hi", max_new_tokens=90, temperature=3.0, seed=1
    )
    assert harmless(result.text) != result.text
    assert generate(folder, "hi", "--max-new-tokens", 90, "--temperature", 3, "--seed", 1) == 0
    printed = capsys.readouterr()
    assert printed.out == harmless(result.text) + "\n"
    assert "Loading" in printed.err and "19 prompt tokens and 90 new" in printed.err


def test_a_file_of_prompts(folder, tmp_path):
    prompts = [{"prompt": "é", "id": "a"}, {"messages": [{"role": "user", "content": "é"}]}, [5, 6]]
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_bytes("\r\n\r\n".join(map(json.dumps, prompts)).encode("utf-8-sig"))
    assert generate(folder, "--prompts", source, "--output", output, "--max-new-tokens", 5) == 0
    records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["line"])
    assert [(r["line"], r.get("id"), r["prompt_tokens"]) for r in records] == [
        (1, "a", 19),
        (3, None, 19),
        (5, None, 2),
    ]
    assert records[0]["text"] == records[1]["text"] == TOKENIZER.decode(records[0]["token_ids"])

    before = output.read_text()
    assert generate(folder, "--prompts", source, "--output", output) == 2
    assert output.read_text() == before


def test_results_are_written_as_they_finish(folder, tmp_path, monkeypatch):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("one\ntwo\nthree\n")
    stream = opforge.LLM._stream

    def interrupted(llm, jobs):
        for result in stream(llm, jobs):
            if result.prompt_index == 2:
                assert len(output.read_text().splitlines()) == 2
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(opforge.LLM, "_stream", interrupted)
    options = ("--max-new-tokens", 3, "--max-sequences", 1)
    assert generate(folder, "--prompts", source, "--output", output, *options) == 130


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (b"fine\n" + b"x" * 300, [], "line 2, has 317 tokens, which leaves no room"),
        (b'{"prompt": "a"}\n{"prompt": "b', [], "line 2, is not one JSON value"),
        (b'{"question": "a"}', [], "line 1, must have one of the keys prompt, messages"),
        (b'{"prompt": 3}', [], "line 1, must be text, token ids or chat messages, got 3"),
        (b'{"prompt": "\\ud800"}', [], "line 1, could not be tokenised"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', [], "only text"),
        (b'{"prompt": "a", "echo": true}', [], "line 1: echo must be left out"),
        (b'{"prompt": "a", "stop": [""]}', [], "line 1, has a bad option: stop must be"),
        (b"a", ["--logit-bias", "3"], "--logit-bias must be a JSON object"),
        (b'{"prompt": "a", "top_logprobs": 2}', [], "line 1: top_logprobs must come with"),
        (b'{"prompt": "a", "top_p": 7}', [], "line 1, has a bad option: sample: top_p must"),
        (b'{"prompt": "a", "n": 2, "samples": 3}', [], "n must agree with the samples beside it"),
        (b'{"prompt": "a", "top_p": NaN}', [], "top_p must be a number, got nan"),
        (b"a", ["--samples", "1000000000"], "samples must be a whole number from 1 to 65,536"),
        (b"a", ["--template-options", "[]"], "--template-options must be a JSON object"),
        (b"a\ncaf\xe9", [], "line 2, is not valid UTF-8"),
        (b"PK\3\4\0\0", [], "is not text"),
        (b" \r\n\r\n", [], "holds no prompts"),
        (b"a", ["--top-p", "7"], "top_p must be from 0 to 1, got 7"),
        (b"a", ["also a prompt"], "either a PROMPT or --prompts"),
        (b"a", ["--output", "/no/such/folder/out"], "--output must be a file that can be written"),
    ],
)
def test_bad_input_is_one_line_before_any_loading(
    folder, data, arguments, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(command, "LLM", None)
    (tmp_path / "in").write_bytes(data)
    assert _cli.main(["generate", str(folder), *arguments, "--prompts", str(tmp_path / "in")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_prompt_may_follow_the_options(folder, capsys):
    assert generate(folder, "--max-new-tokens", 1, "hi") == 0
    assert "1 new" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline, tmp_path):
    prompts = ["  café", "a\u2028b\x0cc", "[1, 2]", "{x}"]
    for name, lines in (("p.txt", prompts), ("p.JSONL", map(json.dumps, prompts))):
        (tmp_path / name).write_bytes(f"{newline} {newline}".join(lines).encode(encoding))
        entries = read_prompts(str(tmp_path / name))
        assert entries == [(prompt, {"line": 1 + 2 * i}, {}) for i, prompt in enumerate(prompts)]


def records(folder, tmp_path, capsys, entries, *arguments):
    (tmp_path / "in.json").write_text(json.dumps(entries, indent=2))
    assert generate(folder, "--prompts", tmp_path / "in.json", *arguments) == 0
    found = map(json.loads, capsys.readouterr().out.splitlines())
    return sorted(found, key=lambda record: (record["prompt_index"], record["sample_index"]))


def test_an_entrys_options_go_over_the_commands(folder, tmp_path, capsys):
    own = {"temperature": 2.0, "seed": 5, "top_k": 30}
    entries = [
        "hi",
        {"prompt": "hi", "max_tokens": 7.0, "n": None, **own},
        {"prompt": "hi", "n": 2, "chat_template_kwargs": {"enable_thinking": False}},
    ]
    found = records(folder, tmp_path, capsys, entries, "--max-new-tokens", 3)
    llm = opforge.LLM(folder, device="cpu")
    assert [(r["item"], r["prompt_tokens"]) for r in found] == [(1, 19), (2, 19), (3, 32), (3, 32)]
    assert found[0]["token_ids"] == llm.generate("hi", max_new_tokens=3)[0].token_ids
    assert found[1]["token_ids"] == llm.generate("hi", max_new_tokens=7, **own)[0].token_ids
    [record] = records(folder, tmp_path, capsys, ["hi"], "--no-thinking", "--temp", 0)
    assert record["prompt_tokens"] == 32


def test_flags_and_openais_keys_mean_what_the_options_do(folder, tmp_path, capsys):
    llm, bias = opforge.LLM(folder, device="cpu"), {"70": 2.5, "71": 2.0}
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.1}
    [free] = llm.generate("hi", max_new_tokens=30, logit_bias=bias, **options)
    options["stop"] = next(x for x in free.text[4:] if x.isalnum() and x not in free.text[:4])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--logit-bias", json.dumps(bias), "--logprobs=2", "--prompt-logprobs=0"]
    options |= {"logit_bias": bias, "prompt_logprobs": 0}
    [wanted] = llm.generate("hi", logprobs=2, **options)
    assert wanted.finish_reason == "stop" and free.text.startswith(wanted.text + options["stop"])
    entry = {"prompt": "hi", "logprobs": True, "top_logprobs": 2, "min_tokens": 0, **options}
    for entries, arguments in ((["hi"], flags), ([entry], [])):
        [record] = records(folder, tmp_path, capsys, entries, *arguments)
        assert record == {"item": 1, **json.loads(json.dumps(vars(wanted)))}


def test_one_prompt_is_scored_as_json(folder, capsys):
    assert generate(folder, "hi", "--raw", "--max-new-tokens=0", "--prompt-logprobs=1") == 0
    printed = capsys.readouterr()
    record = json.loads(printed.out)
    assert record["token_ids"] == [] and "logprobs" not in record
    assert record["prompt_logprobs"][0] is None and record["prompt_logprobs"][1] < 0
    assert "2 prompt tokens and 0 new" in printed.err


@pytest.mark.parametrize("prompt", [[5, 6, 7], [{"role": "user", "content": "a"}] * 2])
def test_an_array_of_ids_or_messages_is_one_prompt(prompt, tmp_path):
    for indent in (None, 2):
        for content, count in ((prompt, 1), ([prompt] * 2, 2)):
            (tmp_path / "in.json").write_text(json.dumps(content, indent=indent))
            assert [e.prompt for e in read_prompts(str(tmp_path / "in.json"))] == [prompt] * count


def test_other_keys_are_named_as_harmless_text(folder, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "answer\\u001b[2J": 4, "max_tokens": 1}')
    assert generate(folder, "--prompts", tmp_path / "in.jsonl") == 0
    printed = capsys.readouterr().err
    assert "in.jsonl are not used: 'answer" in printed and "\x1b[2J" not in printed


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_reads_and_prints(folder, capsys):
    generate(folder, "hi", "--max-new-tokens", 8)
    arguments = ["-m", "opforge", "generate", folder, "--max-new-tokens=8", "--device=cpu"]
    assert torchrun(2, *arguments, "hi") == capsys.readouterr().out
    lines = torchrun(2, *arguments, "--prompts=-", input="one\ntwo\n").splitlines()
    assert [json.loads(line)["prompt_tokens"] for line in lines] == [20, 20]


COUNT_GLOO_THREADS = """
import atexit, os, pathlib, sys

def count():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum("gloo" in name.read_text() for name in names)

atexit.register(lambda: os.write(1, f"{running > 0} {count()}\\n".encode()))  # It runs last.
import opforge, torch
from opforge._models.ranks import Ranks
Ranks.join(torch.device("cpu"))  # As the command does, before transformers is imported.
llm = opforge.LLM(sys.argv[1], device="cpu")
llm.generate([{"role": "user", "content": "hi"}], max_new_tokens=2)
running = count()
"""


@pytest.mark.slow
def test_under_torchrun_gloos_threads_end_before_the_interpreter(folder):
    """One that frees a tensor any later aborts its rank, and torchrun then kills the others."""
    printed = torchrun(2, "--no-python", sys.executable, "-c", COUNT_GLOO_THREADS, folder)
    assert printed.splitlines() == ["True 0"] * 2


@pytest.mark.parametrize("is_quantised", [False, True])
def test_bench_of_a_checkpoint(is_quantised, best, tmp_path, capsys, monkeypatch):
    """Only a quantised one needs its weights, and it has no peer in its format."""
    monkeypatch.setattr("opforge._bench.command.measure_ceilings", lambda *_: Ceilings(50, 1))
    folder, path = tmp_path / "model", tmp_path / "run.json"
    if is_quantised:
        quantised_checkpoint(folder, "awq", "llama")
    else:
        tiny("llama").config.save_pretrained(folder)
    edit(folder / "config.json", max_position_embeddings=300)
    bench = ["bench", "--model", str(folder), "--device", best.type, "--json", str(path), "--row"]
    for row, name in (("decode/3/17", "decode/3/17"), ("prefill/*", "prefill/1/150")):
        assert _cli.main([*bench, row]) == 0
        saved = json.loads(path.read_text())
        [rate] = saved["rates"]
        assert (rate["name"], rate["transformers"] is None) == (name, is_quantised)
        assert bool(saved["step"]) == (best.type == "cuda")
    assert _cli.main([*bench, "decode/1/295"]) == 2
    assert "context" in capsys.readouterr().err


def test_bench_times_only_sequences_that_run_together(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("opforge._bench.command.measure_ceilings", lambda *_: Ceilings(50, 1))
    tiny("llama").config.save_pretrained(tmp_path)
    bench = ["bench", "--model", str(tmp_path), "--device", "cpu", "--no-transformers"]
    assert _cli.main([*bench, "--row", "decode/70/4"]) == 0
    assert [model_bench.Work("decode", count, 1024).spare_steps for count in (64, 256)] == [16, 63]
    monkeypatch.setattr(model_bench, "LLM", lambda *a, **o: LLM(*a, **o | {"max_sequences": 2}))
    assert _cli.main([*bench, "--row", "decode/3/4"]) == 2
    assert "fit in memory together" in capsys.readouterr().err


def test_bench_of_a_model(best, tmp_path, capsys, monkeypatch):
    family, path = "qwen3_5_moe_text", tmp_path / "run.json"
    monkeypatch.setitem(model_bench.SHAPES, "tiny", (family, {**SIZES, **FAMILIES[family]}))
    monkeypatch.setattr("opforge._bench.command.measure_ceilings", lambda *_: Ceilings(50, 1))
    assert (
        _cli.main(
            [
                "bench",
                "--model",
                "tiny",
                "--row",
                "*/1/*",
                "--device",
                best.type,
                "--json",
                str(path),
            ]
        )
        == 0
    )
    saved = json.loads(path.read_text())
    decode, prefill = saved["rates"]
    assert (decode["name"][:8], prefill["name"][:9]) == ("decode/1", "prefill/1")
    assert f"{decode['opforge'] / decode['transformers']:.1f}x" in capsys.readouterr().out
    if best.type == "cuda":
        assert {share["name"]: share["calls"] for share in saved["step"]}["gated_deltanet"] == 3
