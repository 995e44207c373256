"""MXFP4 and NVFP4 weights, against their definitions."""

import pytest
import torch

import opforge
from opforge import Fp4Weight
from opforge._bench.model import checkpoint_of
from opforge._models.layers import Caching
from opforge._models.loader import Loader
from opforge._models.model import Model
from opforge._models.ranks import Ranks
from opforge._models.source import Source
from opforge._models.weights import RandomWeights
from quantised_models import E2M1, random_e2m1, random_mxfp4, random_nvfp4


@pytest.mark.parametrize("k", [32, 96, 256])
@pytest.mark.parametrize("leading", [(), (3,)])
def test_published_fp4_packings(k, leading, device):
    for make, repack in (random_mxfp4, Fp4Weight.from_mxfp4), (random_nvfp4, Fp4Weight.from_nvfp4):
        *tensors, weights = make(*leading, 24, k)
        packed = repack(*(t.to(device) for t in tensors))
        assert packed.shape == weights.shape
        assert torch.equal(packed.dequantize().cpu(), weights)
        if not leading:
            assert torch.equal(opforge.linear(torch.eye(k, device=device), packed).cpu(), weights.T)


def assert_exact(weight, weights, rows, dtype, device):
    """Each of the first tokens picks one column."""
    x = torch.eye(rows, weights.shape[1], dtype=dtype, device=device)
    assert torch.equal(opforge.linear(x, weight).cpu(), x.cpu().float().mm(weights.T).to(dtype))


@pytest.mark.parametrize("rows", [8, 32, 300])
def test_every_code_under_every_e4m3_scale(rows, every_kernel, dtype):
    """Also the negative and the subnormal ones."""
    data, values = random_e2m1(256, 32)
    bits = torch.arange(256, dtype=torch.uint8)
    scale = torch.stack((bits, bits.flip(0)), 1)
    scale = scale.where(scale % 128 != 127, 0).view(torch.float8_e4m3fn)
    overall = 2.0 ** torch.randint(-2, 3, (256,))
    weight = Fp4Weight.from_nvfp4(*(t.to(every_kernel) for t in (data, scale, overall)))
    weights = values * scale.float().repeat_interleave(16, 1) * overall[:, None]
    assert_exact(weight, weights, rows, dtype, every_kernel)


@pytest.mark.parametrize("rows", [8, 300])
def test_every_code_under_large_and_small_powers_of_two(rows, every_kernel, dtype):
    data, values = random_e2m1(200, 1, 32)
    most = 13 if dtype == torch.float16 else 100
    exponents = torch.linspace(-most, most, 200).round()[:, None]
    scales = (exponents + 127).byte().view(torch.float8_e8m0fnu)
    weight = Fp4Weight.from_mxfp4(data.to(every_kernel), scales.to(every_kernel))
    assert_exact(weight, values[:, 0] * 2**exponents, rows, dtype, every_kernel)


@pytest.mark.parametrize(("form", "block", "step"), [("mxfp4", 32, 1 / 4), ("nvfp4", 16, 1 / 5.5)])
def test_quantising_is_within_half_a_step(form, block, step):
    weights = torch.randn(2, 40, 288) * torch.logspace(-2, 1, 288)
    weights[0, :8] = 0
    largest = weights.unflatten(-1, (-1, block)).abs().amax(-1).repeat_interleave(block, -1)
    error = Fp4Weight.quantize(weights, format=form).dequantize() - weights
    assert (error.abs() <= step * largest).all()
    exact = E2M1.repeat(3, 2) / 8
    torch.testing.assert_close(Fp4Weight.quantize(exact, format=form).dequantize(), exact)


def test_bad_fp4_packings_are_refused():
    (blocks, scales, _), (data, scale, *_) = random_mxfp4(4, 64), random_nvfp4(2, 4, 64)
    for make, arguments, message in [
        (Fp4Weight.from_mxfp4, (blocks.flatten(1), scales), r"blocks must be .* got .* \[4, 32\]"),
        (Fp4Weight.from_mxfp4, (blocks, scales.float()), r"scales must be uint8 \[4, 2\]"),
        (Fp4Weight.from_nvfp4, (data[..., :24], scale, 1.0), "a K that 32 divides"),
        (Fp4Weight.from_nvfp4, (data, scale[0], 1.0), r"scale must be float8_e4m3fn \[2, 4, 4\]"),
        (Fp4Weight.from_nvfp4, (data, scale, torch.ones(4)), "global_scale must be one number"),
        (Fp4Weight.from_nvfp4, (data, scale, 3000.0), "global_scale must multiply by less than"),
        (Fp4Weight.quantize, (torch.ones(4, 48),), "32 must divide K, got 48"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(*arguments)


def test_gpt_oss_120b_fits_one_h100():
    checkpoint, meta = checkpoint_of("gpt-oss-120b"), torch.device("meta")
    loader = Loader(Source(RandomWeights(), checkpoint.quantization), torch.bfloat16, meta)
    Model(checkpoint.arch, loader, Ranks(meta), Caching(torch.bfloat16))
    assert 65e9 < loader.total_bytes < 66e9  # Its files hold 65.2 GB.
