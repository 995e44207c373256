"""4-bit floats: MXFP4, with a power of two for each 32 weights, and NVFP4, with an e4m3 scale for
each 16 and a global one."""

from torch import Tensor

from opforge._fields import Fields
from opforge._models.formats.fp8 import E4M3
from opforge._models.formats.matrix import RUN, Format, Matrix, require_whole_runs
from opforge._models.weights import Stored, Tensors
from opforge._native import ops
from opforge._ops.tensors import rows as with_unit_stride
from opforge._ops.weights import Fp4Weight, Weight
from opforge._ops.weights.fp4 import require_global_scales

BYTES = ("U8",)

_RANDOM_SCALE = 120  # It makes random codes about as large as other random weights.


class Fp4Matrix(Matrix):
    """Repacked once, on the device that will hold it. NVFP4's `overall` scale multiplies, unless
    it `divides`."""

    def __init__(
        self, codes: Stored, scales: Stored, overall: Stored | None = None, divides: bool = False
    ) -> None:
        self._codes, self._scales, self._overall, self._divides = codes, scales, overall, divides
        self.parts = (codes, scales, *filter(None, [overall]))
        self.format = Format("nvfp4" if overall else "mxfp4", 1, RUN)

    def _global_scale(self) -> Tensor | None:
        if self._overall is None:
            return None
        stored = self._overall.view().float().reshape(1)
        factor = 1 / stored if self._divides else stored
        require_global_scales(self._overall.store.full_name(self._overall.name), factor)
        return factor

    def read(self, rows: range, columns: range, out: Weight) -> None:
        if isinstance(out, Tensor):
            depth = RUN * self._scales.shape[1] // (2 if self._overall else 1)
            whole = Fp4Weight._empty((len(rows), depth), self._overall is not None, out.device)
            self.read(rows, range(depth), whole)
            out.copy_(whole.dequantize()[:, columns.start : columns.stop])
            return
        assert isinstance(out, Fp4Weight)
        if self._codes.is_random:
            out._data.random_(), out._scale.fill_(_RANDOM_SCALE)
            return

        def fetch(stored: Stored, per_byte: int) -> Tensor:
            part = stored.view(rows).flatten(1)[
                :, columns.start // per_byte : columns.stop // per_byte
            ]
            return with_unit_stride(part.to(out._data.device))

        factor = self._global_scale()
        codes, scales = fetch(self._codes, 2), fetch(self._scales, 32 if factor is None else 16)
        by_row = None if factor is None else factor.to(codes.device).expand(len(rows))
        ops.pack_fp4(out._data, out._scale, codes, scales, by_row)


def nvfp4_matrix(
    tensors: Tensors, names: tuple[str, str, str], shape: tuple[int, int], divides: bool
) -> Matrix:
    """`names` are those of the codes, the scales and the global scale."""
    (n, k), (codes, scales, overall) = shape, names
    require_whole_runs(tensors, overall, k)
    return Fp4Matrix(
        tensors.claim(codes, (n, k // 2), dtypes=BYTES),
        tensors.claim(scales, (n, k // 16), dtypes=E4M3),
        tensors.claim(overall, (), (1,)),
        divides,
    )


class Mxfp4:
    """The method "mxfp4", which gpt-oss has."""

    def __init__(self, config: Fields) -> None:
        config.ignore("modules_to_not_convert")
        config.ignore_at({"dequantize": False})

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        if name.endswith(".weight") or not tensors.has(f"{name}_blocks"):
            return None
        n, k = shape
        require_whole_runs(tensors, f"{name}_blocks", k)
        return Fp4Matrix(
            tensors.claim(f"{name}_blocks", (n, k // 32, 16), dtypes=BYTES),
            tensors.claim(f"{name}_scales", (n, k // 32), dtypes=BYTES),
        )
