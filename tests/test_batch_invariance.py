"""Under `batch_invariant`, bits do not depend on the batch, the chunks, the cache or the phase."""

import json
import random

import pytest
import torch

import opforge
from helpers import assert_right, assert_same_bits, every_op, sample
from opforge import Request, _cli, _runtime
from opforge._checks.run import run
from opforge._checks.spec import Case
from opforge._specs import SPECS
from quantised_models import WIDE, quantised_checkpoint
from tiny_models import FAMILIES, generate_with_logits, load, prompts_of, saved

HYBRID = "qwen3_5_moe_text"


@pytest.fixture
def invariant():
    with opforge.override(batch_invariant=True):
        yield


@every_op
def test_results_are_still_right(op, best, invariant):
    for case in SPECS[op].cases[: None if best.type == "cuda" else 3]:
        assert_right(op, sample(op, best, case))


# Each with the arguments that have a row for each token.
BY_ROWS = [
    *(
        ("linear", Case(300, n, k, with_bias=True, kind=kind), ["x"])
        for n, k in ((264, 1024), (136, 4096))
        for kind in (None, "fp8", "fp8a", "int4", "nvfp4")
    ),
    ("linear", Case(40, 50, 100), ["x"]),
    ("norm_gated_linear", Case(200, 128, 512), ["x", "residual"]),
    ("rms_norm", Case(1100, 4096), ["x"]),
    ("softmax", Case(40, 40000), ["x"]),
    ("reduce_sum", Case(300, 40000), ["x"]),
    *(
        ("routed_moe", Case(700, 16, 4, 256, 128, kind=kind), ["x", "logits"])
        for kind in (None, "fp8", "fp8a", "int4", "nvfp4")
    ),
]


@pytest.mark.parametrize(("op", "case", "names"), BY_ROWS, ids=str)
def test_any_rows_alone(op, case, names, device, dtype, invariant):
    arguments, rng = sample(op, device, case, dtype), random.Random(0)
    whole, total = run(op, arguments), case.sizes[0]
    for count in (1, 3, 9, 17, 33, total // 2):
        rows = torch.tensor(rng.sample(range(total), count), device=device)
        some = run(op, {**arguments, **{name: arguments[name][rows] for name in names}})
        assert_same_bits(some, [result[rows] for result in whole])


EXPERTS = (300, 32, 8, 2048, 512)


FP8 = {"kind": "fp8a"}
GPT_OSS = {"with_biases": True, "activation": "clamped_swiglu"}


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("linear", Case(300, 2048, 4096, with_bias=True)),
        ("linear", Case(300, 1000, 14336)),
        ("linear", Case(300, 2048, 4096, with_bias=True, **FP8)),
        ("linear", Case(300, 5000, 1024, **FP8)),
        ("linear", Case(300, 1000, 17408, **FP8)),
        ("norm_linear", Case(300, 264, 2048)),
        ("norm_linear", Case(300, 264, 256)),
        ("norm_linear", Case(300, 264, 2048, **FP8)),
        ("norm_gated_linear", Case(300, 512, 3840)),
        ("norm_gated_linear", Case(300, 512, 3072, **FP8)),
        ("routed_moe", Case(*EXPERTS, elsewhere=100)),
        ("routed_moe", Case(*EXPERTS, renormalize=False, **GPT_OSS)),
        ("routed_moe", Case(*EXPERTS, shared_width=768)),
        ("routed_moe", Case(*EXPERTS, elsewhere=100, **GPT_OSS, **FP8)),
        ("routed_moe", Case(*EXPERTS, shared_width=768, shared_kind="fp8a", **FP8)),
        ("routed_moe", Case(300, 12, 3, 1024, 1792, **FP8)),
    ],
    ids=str,
)
@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_hoppers_gemvs_have_the_bits_of_its_gemm(op, case, half, invariant):
    if _runtime.describe(gpu := torch.device("cuda", 0)).tier != "sm90":
        pytest.skip("needs Hopper")
    arguments = sample(op, gpu, case, half)
    whole = run(op, arguments)
    assert {"gemm_sm90", "gemm_fp8_sm90"} & {*opforge.last_kernels()}
    names = arguments.keys() & {"x", "residual", "logits"}
    for rows in (
        slice(-16, None),
        slice(20, 27),
        slice(9, 13),
        slice(13, 15),
        *(slice(i, i + 1) for i in range(8)),
    ):
        some = {name: arguments[name][rows] for name in names}
        if shared := arguments.get("shared"):
            some["shared"] = shared._replace(token_weights=shared.token_weights[rows])
        assert_same_bits(run(op, arguments | some), [result[rows] for result in whole])
    [kernel] = opforge.last_kernels()
    assert "ordered" in kernel


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize(
    "options", [{}, {"window": 150}, {"softcap": 2.0}, {"e4m3": True}], ids=str
)
def test_queries_of_any_piece_of_a_sequence(head_dim, options, device, invariant):
    length = 1300 if device.type == "cuda" else 300
    a = sample("paged_attention", device, Case(1, 8, 2, head_dim, length, q_len=length, **options))
    [whole], rng = run("paged_attention", a), random.Random(0)

    def attend(pieces, is_decode=False):
        starts = torch.tensor([0, *map(len, pieces)], device=device).cumsum(0)
        rows = [row for piece in pieces for row in piece]
        batch = {
            "q": a["q"][rows],
            "block_table": a["block_table"].repeat(len(pieces), 1),
            "seq_lens": torch.tensor([piece.stop for piece in pieces], device=device),
            "cu_seqlens_q": None if is_decode else starts,
        }
        assert_same_bits(run("paged_attention", a | batch), [whole[rows]])

    def piece(count):
        first = rng.randrange(length - count)
        return range(first, first + count)

    attend([range(length - 1, length)], is_decode=True)
    attend([piece(1) for _ in range(9)], is_decode=True)
    attend([piece(count) for count in (1, 70, 2, 1, 5, 200)])


@pytest.mark.parametrize("head_dim", [16, 128, 136])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_recurrence_in_any_pieces(head_dim, transposed, device, dtype, invariant):
    case = Case(1, 100, 2, 4, head_dim, 128, transposed=transposed)
    a = sample("gated_deltanet", device, case, dtype)
    a |= {"slots": None, "has_state": None}
    pools = ("conv_state", "state")
    whole = a | {name: a[name].clone() for name in pools}
    wanted, first = opforge.gated_deltanet(**whole), 0
    for count in (1, 2, 59, *[1] * 10, 17, 11):
        rows = slice(first, first := first + count)
        starts = torch.tensor([0, count], device=device) if count > 1 else None
        some = {name: a[name][rows] for name in ("qkv", "z", "a", "b")} | {"cu_seqlens": starts}
        assert_same_bits(opforge.gated_deltanet(**a | some), wanted[rows])
    assert_same_bits([a[name] for name in pools], [whole[name] for name in pools])


def differing(folder, device, **options):
    """How many runs give other bits than each prompt alone, at each of the three levels."""
    rng, shared = random.Random(0), prompts_of(140)[0]
    prompts = [*prompts_of(70, 1, 9, 33), shared, shared[:130] + [5] * 20]
    requests = [Request(p, seed=i) for i, p in enumerate(prompts)]
    drawing = {"max_new_tokens": 5, "temperature": 1.0, "logprobs": 0}
    llm = load(folder, device, **options)
    alone = [generate_with_logits(llm, [request], **drawing) for request in requests]

    def count_in(engine):
        order = rng.sample(range(len(prompts)), len(prompts))
        _, logits = generate_with_logits(engine, [requests[i] for i in order], **drawing)
        pairs = zip(order, logits, strict=True)
        return sum(not torch.equal(ours, alone[i][1][0]) for i, ours in pairs)

    limits = {"chunk_tokens": rng.randrange(17, 60), "max_sequences": 3, "prefix_cache": True}
    chunked = load(folder, device, **options, **limits)
    results = [result for (result,), _ in alone]
    whole = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    scored = llm.generate(whole, max_new_tokens=0, prompt_logprobs=0)
    return (
        count_in(llm),
        count_in(chunked) + count_in(chunked),
        sum(
            later.prompt_logprobs[-len(drawn.logprobs) :] != drawn.logprobs
            for drawn, later in zip(results, scored, strict=True)
        ),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, best, dtype, tmp_path):
    saved(tmp_path, family)
    assert differing(tmp_path, best, dtype=dtype, batch_invariant=True) == (0, 0, 0)


@pytest.mark.parametrize("form", ["fp8", "fp8 by channel", "gptq", "awq", "modelopt"])
def test_every_format(form, device, tmp_path):
    quantised_checkpoint(tmp_path, form, **WIDE)
    options = {"dtype": "bfloat16", "kv_cache": "fp8" if form == "fp8" else "auto"}
    assert differing(tmp_path, device, **options, batch_invariant=True) == (0, 0, 0)


def test_every_instruction_set(every_kernel, tmp_path):
    saved(tmp_path, HYBRID, head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128)
    assert differing(tmp_path, every_kernel, dtype="bfloat16", batch_invariant=True) == (0, 0, 0)


def test_each_level_fails_without_the_setting(best, tmp_path):
    saved(tmp_path, HYBRID)
    assert all(differing(tmp_path, best, dtype="float32"))


def test_the_setting_reaches_an_engine_that_has_run_without_it(best, tmp_path):
    saved(tmp_path, HYBRID)
    llm, prompts = load(tmp_path, best, prefix_cache=True), prompts_of(150, 3)
    options = {"max_new_tokens": 4, "logprobs": 0}
    wanted = load(tmp_path, best, batch_invariant=True).generate(prompts, **options)
    assert llm.generate(prompts, **options) != wanted
    with opforge.override(batch_invariant=True):
        assert llm.generate(prompts, **options) == wanted


def test_the_flag(tmp_path, capsys):
    saved(tmp_path, HYBRID)
    prompts, file = prompts_of(40, 3), tmp_path / "prompts.json"
    file.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    flags = [
        "--batch-invariant",
        "--prefix-cache",
        "--device",
        "cpu",
        "--logprobs",
        "0",
        "--max-new-tokens",
        "4",
    ]
    assert _cli.main(["generate", str(tmp_path), "--prompts", str(file), *flags]) == 0
    lines = sorted(
        map(json.loads, capsys.readouterr().out.splitlines()), key=lambda x: x["prompt_index"]
    )
    llm = load(tmp_path, batch_invariant=True)
    for line, prompt in zip(lines, prompts, strict=True):
        assert line["logprobs"] == llm.generate(prompt, max_new_tokens=4, logprobs=0)[0].logprobs
