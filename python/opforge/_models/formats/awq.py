"""AWQ, in its "gemm" layout."""

from opforge._fields import Fields, one_of
from opforge._models.formats.int4 import GROUP_SIZE, WORDS, Packed, groups_in, packed_matrix
from opforge._models.formats.matrix import Matrix
from opforge._models.weights import Tensors


class Awq:
    def __init__(self, config: Fields) -> None:
        # AutoAWQ's own file has the second name of each pair.
        config.read("bits", one_of(4)), config.read("w_bit", one_of(4))
        usual = config.read("q_group_size", GROUP_SIZE, 128)
        self._group_size = config.read("group_size", GROUP_SIZE, usual)
        config.read("version", one_of("gemm"))
        for key in ("format", "checkpoint_format"):
            config.read(key, one_of("gemm", "awq"))
        config.read("zero_point", one_of(True))
        config.ignore("modules_to_not_convert", "backend", "do_fuse", "fuse_max_seq_len", "meta")
        config.ignore("exllama_config", "modules_to_fuse")
        config.ignore_at({"desc_act": False, "sym": False, "lm_head": False, "pack_dtype": "int32"})

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        stem, (n, k) = name.removesuffix("weight"), shape
        if not tensors.has(f"{stem}qweight"):
            return None
        size, groups = groups_in(k, self._group_size)
        codes = tensors.claim(f"{stem}qweight", (k, -(-n // 8)), dtypes=WORDS)
        zeros = tensors.claim(f"{stem}qzeros", (groups, -(-n // 8)), dtypes=WORDS)
        scales = tensors.claim(f"{stem}scales", (groups, n))
        return packed_matrix(Packed("awq", shape, size, codes, zeros, scales), tensors)
