"""A norm, a router and a mixture-of-experts layer: fused, and as seven separate steps."""

import torch

import opforge

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
num_tokens, hidden_size, num_experts, width, top_k = 64, 512, 16, 256, 4


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


router = random(num_experts, hidden_size)
w13, w2 = random(num_experts, 2 * width, hidden_size), random(num_experts, hidden_size, width)
x = opforge.rms_norm(random(num_tokens, hidden_size), random(hidden_size), weight_offset=1.0)
weights, ids = opforge.moe_topk(opforge.linear(x, router), top_k)

fused = opforge.fused_moe(x, w13, w2, weights, ids)
print("fused_moe ran", ", ".join(opforge.last_kernels()))

_, dst_to_src, counts = opforge.moe_compute_index(ids, num_experts)
rows = opforge.moe_expand(x, dst_to_src, top_k)
inner = opforge.silu_and_mul(opforge.group_gemm(rows, w13, counts))
y = opforge.group_gemm(inner, w2, counts, dst_to_src=dst_to_src)
stepwise = opforge.moe_combine(y, weights)

print(f"relative difference: {(fused - stepwise).norm() / fused.norm():.4f}")
