"""Quantised weights in the operators, and their accuracy in a model."""

import copy
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import opforge
import real_layers
from helpers import assert_refused, assert_right, assert_same_bits, cloned, offered_plans, sample
from opforge import Fp8Weight, Int4Weight
from opforge._checks.compare import Expected, compare, sum_slack
from opforge._checks.run import run
from opforge._checks.spec import Case
from opforge._specs import SPECS
from opforge._specs.gemm import through_fp8
from perplexity import perplexity
from quantised_models import WIDE, quantised_checkpoint, random_fp8, read_tensors, write_tensors
from tensor_cores import fp8_terms
from tiny_models import (
    Operators,
    assert_matches,
    generate_with_logits,
    load,
    logits_of,
    prompts_of,
    tiny,
)

CPU = torch.device("cpu")


def test_quantising_is_within_half_a_step():
    weights = torch.randn(2, 200, 288) * torch.logspace(-3, 1, 288)
    weights[0, :128, :128] = 0
    fp8 = Fp8Weight.quantize(weights)
    assert fp8.scale.shape == (2, 2, 3)
    assert ((fp8.dequantize() - weights).abs() <= weights.abs() / 16 + fp8.scale.max() / 1024).all()
    largest = weights.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1)
    for symmetric in (False, True):
        int4 = Int4Weight.quantize(weights, group_size=32, symmetric=symmetric)
        assert ((int4.dequantize() - weights).abs() <= largest / 13).all()


@pytest.mark.parametrize("rows", [1, 600])
def test_every_e4m3_value(every_kernel, dtype, rows):
    codes = torch.arange(256, dtype=torch.uint8, device=every_kernel)
    data = torch.diag(codes.where(codes % 128 != 127, 0)).view(torch.float8_e4m3fn)
    weight = Fp8Weight(data, torch.full((2, 2), 0.5, device=every_kernel))
    out = opforge.linear(torch.ones((rows, 256), dtype=dtype, device=every_kernel), weight)
    assert torch.equal(out[-1], weight.dequantize(dtype).diagonal())


@given(
    m=st.sampled_from([1, 8, 9, 33, 159, 161, 700]),
    n=st.sampled_from([1, 17, 127, 129, 520]),
    k=st.sampled_from([32, 96, 128, 160, 256, 288, 1056]),
    kind=st.sampled_from(["fp8", "fp8r", "fp8a", "int4", "int4/32", "mxfp4", "nvfp4"]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_linear(every_kernel, m, n, k, kind, dtype):
    assert_right("linear", sample("linear", every_kernel, Case(m, n, k, kind=kind), dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("linear", Case(1, 4112, 4096, kind="int4", with_bias=True)),
        ("linear", Case(7, 18000, 4352, kind="int4/256")),
        ("linear", Case(13, 2064, 8448, kind="int4", with_bias=True)),
        ("group_gemm", Case(300, 70, 1040, 256, scatter=True, spare=3, kind="int4")),
        ("fused_moe", Case(30, 48, 4, 1280, 256, kind="int4", expert_offset=5)),
        ("fused_moe", Case(90, 32, 4, 768, 768, kind="int4/256", skewed=True, activation="gelu")),
        ("fused_moe", Case(40, 64, 2, 2304, 96, kind="int4", shared_width=64)),
    ],
    ids=str,
)
def test_many_int4_weights_and_few_tokens(gpu, op, case, dtype):
    arguments = sample(op, gpu, case, dtype)
    assert_right(op, arguments)
    first = run(op, arguments)[0]
    has_tensor_cores = opforge._runtime.current_settings().tier != "simt"
    assert ("gemm_int4_sm80" in opforge.last_kernels()) == has_tensor_cores
    assert torch.equal(run(op, arguments)[0], first)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_quantised_activations_against_their_own_reference(gpu, half):
    arguments = sample("linear", gpu, Case(1500, 1032, 400, kind="fp8a"), half)
    x, weight = arguments["x"], arguments["weight"]
    x *= torch.logspace(-2, 2, len(x), device=gpu)[:, None].to(half)
    opforge.linear(x, weight)
    plan = next((plan for plan in offered_plans() if "gemm_fp8_sm90" in plan), "")
    with opforge.override(plan=plan):
        out = opforge.linear(x, weight)
    is_hopper = opforge._runtime.current_settings().tier == "sm90"
    assert ("gemm_fp8_sm90" in opforge.last_kernels()) == is_hopper
    plain = replace(weight, quantize_activations=False)
    compare(opforge.linear(x, plain), SPECS["linear"].reference(x, plain)[0])
    assert "quantize_simt" not in opforge.last_kernels()
    if is_hopper:
        compare(opforge.quantize_fp8(x)[0], SPECS["quantize_fp8"].reference(x)[0])
        terms = fp8_terms(x, weight)
        compare(out, Expected(terms.sum(0), sum_slack(terms.abs().sum(0), len(terms))))


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "width"), [(1200, 8, 384, 256), (1500, 64, 272, 448)]
)
def test_fused_moe_with_quantised_activations_equals_its_steps(
    best, tokens, experts, hidden, width
):
    """The larger one's first product rounds its own results on Hopper."""
    a = sample("fused_moe", best, Case(tokens, experts, 2, hidden, width, kind="fp8a"))
    _, order, counts = opforge.moe_compute_index(a["topk_ids"], experts)
    inner = opforge.silu_and_mul(
        opforge.group_gemm(opforge.moe_expand(a["x"], order, 2), a["w13"], counts)
    )
    steps = opforge.moe_combine(
        opforge.group_gemm(inner, a["w2"], counts, dst_to_src=order), a["topk_weights"]
    )
    # The steps round once more, which tips one in 16 of the roundings to e4m3.
    assert (opforge.fused_moe(**a) - steps).norm() < 0.02 * steps.norm()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "k"), [(300, 512), (2500, 768), (2500, 2048), (130, 16640)])
def test_the_norm_quantises_as_the_gemm_would(hopper, tokens, k, half):
    a = sample("norm_linear", hopper, Case(tokens, 9000, k, kind="fp8a"), half)
    opforge.norm_linear(**a)
    plans = offered_plans()
    with opforge.override(plan=next(plan for plan in plans if "gemm_fp8" in plan)):
        out, normed, _ = opforge.norm_linear(**a)
        assert opforge.last_kernels() == ["norm_simt", "gemm_fp8_sm90"]
        assert_same_bits(out, opforge.linear(normed, a["weight"]))


def test_quantize_fp8_at_the_extremes(device):
    x = torch.zeros((4, 130), device=device)
    x[1], x[2, 5], x[3] = 3e38, torch.nan, 1e-37
    assert_right("quantize_fp8", {"x": x})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: replace(w, scale=w.scale[:, :1]), "scale must have shape [3, 2], got [3, 1]"),
        (lambda w: replace(w, scale=w.scale.half()), "scale must have dtype float32 or bfloat16"),
        (lambda w: replace(w, scale=w.scale.double()), "scale must have a float type"),
        (lambda w: replace(w, data=w.data.bfloat16()), "weight must have dtype float8_e4m3fn"),
        (lambda w: w.data, "weight must have dtype bfloat16, got float8_e4m3fn"),
    ],
)
def test_bad_weights(change, message):
    arguments = sample("linear", CPU, Case(2, 300, 256, kind="fp8"))
    assert_refused(
        "linear", {**arguments, "weight": change(arguments["weight"])}, re.escape(message)
    )


def test_under_torch_compile_and_with_the_earlier_arguments(best):
    a = sample(
        "fused_moe", best, Case(9, 4, 2, 160, 96, shared_width=48, kind="int4", shared_kind="fp8a")
    )
    torch.compiler.reset()
    compiled = torch.compile(lambda a: opforge.fused_moe(**a), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(cloned(a)), opforge.fused_moe(**a))
    x, out = a["x"], a["x"].new_empty(9, 9)
    torch.ops.opforge.linear(out, x, x, None)
    assert_same_bits(out, opforge.linear(x, x))


def relative_error(llm, model, prompts):
    pairs = [
        (ours, logits_of(model, prompts[r.prompt_index], r))
        for r, ours in zip(*generate_with_logits(llm, prompts, max_new_tokens=8), strict=True)
    ]
    ours, exact = (torch.cat(side) for side in zip(*pairs, strict=True))
    return (ours - exact).norm() / exact.norm()


class QuantisedActivations(torch.overrides.TorchFunctionMode):
    """Before every product with one of WIDE's quantised weights."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and len(args[1]) not in (1, 4, 8, 203):
            args = (through_fp8(args[0]).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_a_quantised_checkpoint_in_bfloat16(method, best, tmp_path):
    """As close to float32 as transformers is, with the roundings that the checkpoint permits."""
    model = quantised_checkpoint(tmp_path, method, num_experts_per_tok=8, **WIDE).to(best)
    model.set_experts_implementation("eager")
    rounded, llm = copy.deepcopy(model), load(tmp_path, best, dtype="bfloat16")
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    for prompts in (prompts_of(5), prompts_of(300, 300, 300, 300, 3)):
        may_quantise = method == "fp8" and best.type == "cuda" and len(prompts) > 1
        errors = torch.zeros(2)
        for result, ours in zip(
            *generate_with_logits(llm, prompts, max_new_tokens=24), strict=True
        ):
            exact = logits_of(model, prompts[result.prompt_index], result)
            with QuantisedActivations() if may_quantise else nullcontext():
                theirs = logits_of(rounded, prompts[result.prompt_index], result)
            errors += torch.stack([(x - exact).square().sum() for x in (ours, theirs)])
        assert 0 < errors[0].sqrt() <= 1.1 * errors[1].sqrt()


@pytest.mark.parametrize("fused", [False, True])
def test_quantising_as_it_loads(fused, best, tmp_path):
    model = tiny("qwen3_5_moe_text", **WIDE)
    model.save_pretrained(tmp_path, save_original_format=not fused)
    for name, parameter in model.named_parameters():
        if re.search(r"(_proj|_qkv|_z)(\.weight)?$", name):
            parameter.data = Fp8Weight.quantize(parameter).dequantize()
    assert_matches(load(tmp_path, best, quantize="fp8"), model, prompts_of(20), max_new_tokens=3)


def test_an_fp8_cache(best, tmp_path):
    model = tiny("qwen3")
    model.save_pretrained(tmp_path)
    llms = [load(tmp_path, best, dtype="float16", kv_cache=kind) for kind in ("auto", "fp8")]
    errors = [relative_error(llm, model, prompts_of(100, 30)) for llm in llms]
    assert errors[0] < errors[1] < 0.15
    assert llms[1].memory.caches < 0.65 * llms[0].memory.caches
    with pytest.raises(ValueError, match="kv_cache must be one of auto, got 'fp8'"):
        load(tmp_path, kv_cache="fp8")


@pytest.mark.parametrize("name", ["self_attn.{}_scale", "self_attn.{0}_proj.{0}_scale"])
def test_an_fp8_cache_takes_the_checkpoints_scales(name, best, tmp_path):
    """Without them, these values would saturate."""
    model = tiny("qwen3")
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 2000
        layer.self_attn.o_proj.weight.data /= 2000
    model.save_pretrained(tmp_path)

    def error():
        llm = load(tmp_path, best, dtype="bfloat16", kv_cache="fp8")
        return relative_error(llm, model, prompts_of(100, 30))

    assert error() > 0.5
    scales = {
        f"model.layers.{layer}.{name.format(x)}": torch.tensor(scale)
        for layer in range(4)
        for x, scale in (("k", 0.05), ("v", 20.0))
    }
    write_tensors(tmp_path, read_tensors(tmp_path) | scales)
    assert error() < 0.15


@torch.no_grad()
def test_patch_takes_transformers_fp8_modules(best):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    plain, model = (tiny("qwen3_moe", hidden_size=128, moe_intermediate_size=128) for _ in range(2))
    replace_with_fp8_linear(
        model, ["lm_head"], transformers.FineGrainedFP8Config(), pre_quantized=True
    )
    state = plain.state_dict()
    for name, tensor in model.state_dict().items():
        if tensor.dtype == torch.float8_e4m3fn:
            state[name], state[name + "_scale_inv"], dense = random_fp8(*tensor.shape)
            plain.get_parameter(name).copy_(dense)
    model.load_state_dict(state, assign=True)
    report = opforge.patch(model.to(best))
    assert report.replaced["model.layers.0.mlp.experts"] == "fused_moe"
    ids = torch.tensor(prompts_of(30), device=best)
    with Operators() as seen:
        logits = model(ids).logits
    assert not seen & {"aten::mm", "aten::addmm", "aten::_grouped_mm"}
    torch.testing.assert_close(logits, plain.to(best)(ids).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_perplexity_of_a_real_model_in_fp8():
    real_layers.load_checkpoint()
    plain, fp8 = (perplexity(load(real_layers.CHECKPOINT, quantize=kind)) for kind in (None, "fp8"))
    print(f"perplexity: bfloat16 {plain:.3f}, fp8 {fp8:.3f}")
    assert fp8 != plain and fp8 < 1.02 * plain
