"""A checkpoint's weights as the layers see them: matrices in any format, and plain tensors."""

import torch

from opforge._models.formats.matrix import Matrix, PlainMatrix, Scheme
from opforge._models.weights import PIECE_BYTES, Place, Stacked, Store

EMBEDDINGS, HEAD = "embed_tokens.weight", "lm_head.weight"


class Source:
    """It remembers its answers, since a model is laid out twice: for its size, and then for use."""

    def __init__(self, tensors: Store, scheme: Scheme | None) -> None:
        self.tensors, self._scheme = tensors, scheme
        self._matrices: dict[tuple[str, Place | None], Matrix] = {}
        self._is_head_a_copy: bool | None = None

    def matrix(self, name: str, shape: tuple[int, int], place: Place | None = None) -> Matrix:
        if (name, place) not in self._matrices:
            tensors = Stacked(self.tensors, place) if place else self.tensors
            quantised = self._scheme.matrix(tensors, name, shape) if self._scheme else None
            self._matrices[name, place] = quantised or PlainMatrix(tensors.claim(name, shape))
        return self._matrices[name, place]

    def has_matrix(self, name: str) -> bool:
        stem = name.removesuffix("weight")
        return any(map(self.tensors.has, (name, f"{name}_packed", f"{stem}qweight")))

    def ends(self, shape: tuple[int, int], is_tied: bool) -> tuple[str, str]:
        """The names of the embeddings and the output layer. As in transformers, a tie lets either
        stand in for the other, but never overrules two that differ."""
        stored = [name for name in (EMBEDDINGS, HEAD) if self.has_matrix(name)] or [EMBEDDINGS]
        if self._is_head_a_copy is None:
            self._is_head_a_copy = is_tied and (len(stored) == 1 or self._are_equal(shape))
        return (stored[0], stored[0]) if self._is_head_a_copy else (EMBEDDINGS, HEAD)

    def _are_equal(self, shape: tuple[int, int]) -> bool:
        first, second = (self.matrix(name, shape) for name in (EMBEDDINGS, HEAD))
        if not (isinstance(first, PlainMatrix) and isinstance(second, PlainMatrix)):
            return False
        step = max(PIECE_BYTES // (4 * shape[1]), 1)
        pieces = (range(row, row + step) for row in range(0, shape[0], step))
        return all(torch.equal(first.stored.view(r), second.stored.view(r)) for r in pieces)
