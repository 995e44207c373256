"""Rotate new tokens, write them to a paged cache, attend to them, and fork a block."""

import torch

import opforge

device = "cuda" if torch.cuda.is_available() else "cpu"
num_tokens, num_heads, num_kv_heads, head_dim, block_size = 5, 8, 2, 64, 16

angles = torch.outer(torch.arange(1024.0), 1e4 ** -torch.linspace(0, 1, head_dim // 2))
cos_sin_cache = torch.cat((angles.cos(), angles.sin()), dim=1).to(device)

# Views are fine: q, k and v are slices of one projection, and K and V share each block.
qkv = torch.randn(num_tokens, num_heads + 2 * num_kv_heads, head_dim, device=device).bfloat16()
query, key, value = qkv.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
key_cache, value_cache = qkv.new_zeros(4, 2, block_size, num_kv_heads, head_dim).unbind(1)

positions = torch.arange(num_tokens, device=device)
opforge.rotary_embedding(positions, query, key, head_dim, cos_sin_cache)
opforge.reshape_paged_cache(key, value, key_cache, value_cache, 2 * block_size + positions)

# One sequence, in block 2, whose tokens are all queries.
block_table, offsets = (
    torch.tensor([[2]], device=device),
    torch.tensor([0, num_tokens], device=device),
)
out = opforge.paged_attention(query, key_cache, value_cache, block_table, offsets[1:], offsets)
print("the first token sees only itself:", torch.equal(out[0, 0], value[0, 0]))

opforge.block_copy([key_cache], [value_cache], torch.tensor([[2, 0]], device=device))
print("block 0 holds the keys:", torch.equal(key_cache[0, :num_tokens], key))
