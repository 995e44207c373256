"""What the formats of weights share."""

import torch
from torch import Tensor

# Which of eight neighbours each nibble of a word holds, from the lowest.
INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)


def require(condition: bool, name: str, complaint: str) -> None:
    if not condition:
        raise ValueError(f"{name}: {complaint}")


def described(t: Tensor) -> str:
    return f"{t.dtype} {list(t.shape)}"


def require_matrices(name: str, weight: Tensor) -> None:
    require(
        weight.ndim >= 2 and weight.is_floating_point() and weight.itemsize > 1,
        name,
        f"weight must be floats [..., N, K], got {described(weight)}",
    )


def spread(scale: Tensor, dim: int, times: int, length: int) -> Tensor:
    return scale.repeat_interleave(times, dim).narrow(dim, 0, length)


def codes_in(packed: Tensor) -> Tensor:
    """Of 4-bit weights, in the order of their columns."""
    nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    places = [INTERLEAVED.index(column) for column in range(8)]
    codes: Tensor = nibbles.unflatten(-1, (-1, 8))[..., places].flatten(-2)
    return codes
