"""The two MMAs of attention for one warp, by `mma.sync`: S = Q Kᵀ and O += P V, for a block of keys."""

from __future__ import annotations

from typing import Any

from kernellib.parts.attention.kv_loaders import PAGED_TILE_N
from kernellib.parts.softmax import needs_residue, rounded_terms
from tirx import cuda
from tirx import lang as T
from tirx.layout import Iter, TileLayout

_STRIP = 16  # features of one MMA's K
_F16_TOP = 14  # the exponent that a row's greatest element of a bf16 Q gets in f16


class WarpAttention:
    """For keys and values of the type of Q.

    Args:
        q: Shared (tile_m, dim), both multiples of 16.
        dim_v: The head dimension, if `dim` is padded.
        block: The shape of a block of V, if not (16, dim). Both are multiples of 16.
    """

    def __init__(self, q: T.Tensor, dim_v: int | None = None, block: tuple[int, int] | None = None) -> None:
        keys, columns = block or (PAGED_TILE_N, q.shape[1])
        self.q, self._residue = q, needs_residue(dim_v or columns, q.dtype)
        self.s = T.registers((q.shape[0], keys), T.f32, cuda.warp_accumulator, name="s")
        self.o = T.fill(T.registers((q.shape[0], columns), T.f32, cuda.warp_accumulator, name="o"), 0)

    def multiply_keys(self, k: T.Tensor) -> None:
        """Sets `s` to Q Kᵀ.

        Args:
            k: Shared (keys, dim).
        """
        tile_m, dim = self.q.shape
        for i in range(dim // _STRIP):  # all of Q at once would leave too few registers for O
            strip = T.registers((tile_m, _STRIP), self.q.dtype, cuda.warp_operand, name="q_strip")
            T.copy(strip, self.q.tile(strip.shape, (0, i)))
            T.gemm(self.s, strip, k.T.tile((_STRIP, len(k)), (i, 0)), accumulate=i > 0)

    def multiply_values(self, v: T.Tensor) -> None:
        """Adds P V to `o`, once `s` has become P.

        Args:
            v: Shared (keys, columns).
        """
        for p in rounded_terms(self.s, self.q.dtype, self._residue):
            T.gemm(self.o, p, v)

    def output(self) -> T.Tensor:
        """O, with its columns in order."""
        return self.o


class Fp8WarpAttention(WarpAttention):
    """For FP8 keys and values, which go from shared memory to registers as bytes, and are widened there.

    `ldmatrix` deals bytes out in another order than a 16-bit MMA expects. Nothing is moved to mend that: the features
    of Q are taken in the order that those of K come in, and the columns of `o` are in the order of those of V.

    Both MMAs are in f16, to which a pair of FP8 widens in one instruction rather than bf16's four. Each row of a bf16
    Q is scaled into f16's range by a power of two, which is exact down to 2⁻³¹ of its greatest element.

    Args:
        q: Shared (16, dim), with a `dim` that is a multiple of 16.
        dim_v: The head dimension, if `dim` is padded.
        block: The shape of a block of V, if not (16, dim). Both are multiples of 16.
    """

    def __init__(self, q: T.Tensor, dim_v: int | None = None, block: tuple[int, int] | None = None) -> None:
        super().__init__(q, dim_v, block)
        self._rows = T.registers(q.shape, q.dtype, _as_loaded(*q.shape), name="q_rows")
        T.copy(self._rows, q)
        self._unscale = None
        if q.dtype is not T.f16:
            wide = self._rows.to(T.f32)
            exponent = T.map(lambda x: T.maximum(x.view(T.i32) >> 23, _F16_TOP + 1) - 127, T.max(abs(wide), 1))
            self._rows = (wide * T.map(lambda e: _power_of_two(_F16_TOP - e), exponent)).to(T.f16)
            self._unscale = T.map(lambda e: _power_of_two(e - _F16_TOP), exponent)

    def multiply_keys(self, k: T.Tensor) -> None:
        """Sets `s` to Q Kᵀ.

        Args:
            k: Shared (keys, dim).
        """
        codes = T.registers(k.shape, k.dtype, _as_loaded(*k.shape), name="k_codes")
        T.copy(codes, k)
        q, keys = (x.reinterpret(x.shape, _as_operand(*x.shape)) for x in (self._rows, codes.to(T.f16)))
        T.gemm(self.s, q, keys.T, accumulate=False)
        if self._unscale is not None:
            self.s *= self._unscale

    def multiply_values(self, v: T.Tensor) -> None:
        """Adds P V to `o`, once `s` has become P.

        Args:
            v: Shared (keys, columns).
        """
        terms = rounded_terms(self.s, T.f16, self._residue)
        for first in range(0, len(v), _STRIP):
            values = _widened(self._transposed(v[first : first + _STRIP]))
            for p in terms:
                T.gemm(self.o, p[:, first : first + _STRIP], values)

    def output(self) -> T.Tensor:
        """O, with its columns in order."""
        strips = self.o.shape[1] // _STRIP
        layout = f"((2, 8), ({strips}, 4, 2, 2)) : ((2@reg, 4@lane), (8@reg, 1@lane, 1@reg, 4@reg))"
        return self.o.reinterpret(self.o.shape, TileLayout.parse(layout))

    def _transposed(self, v: T.Tensor) -> T.Tensor:
        """Of 16 keys. Only 16-bit elements can be loaded transposed, so a word has two columns of each of two keys."""
        halves, strips = (_STRIP, v.shape[1] // 2), v.shape[1] // _STRIP
        pairs = T.registers(halves, T.u16, cuda.warp_grid(1, 1, "b"), name="v_pairs")
        T.copy(pairs, v.reinterpret(halves, self._layout_of_pairs(v), T.u16))
        evens_then_odds = f"((2, 4, 2), ({strips}, 2, 8)) : ((4@reg, 1@lane, 2@reg), (8@reg, 1@reg, 4@lane))"
        return pairs.reinterpret(v.shape, TileLayout.parse(evens_then_odds), v.dtype)

    @staticmethod
    def _layout_of_pairs(v: T.Tensor) -> Any:
        """`v` has whole rows at a pitch, or else is `cuda.swizzled`, whose narrowest strips have no swizzle."""
        if v.storage_layout.swizzles or sum(digit.dim == 1 for digit in v.digits) > 1:
            return cuda.swizzled()
        return TileLayout((Iter(_STRIP, v.strides[0] // 2), Iter(v.shape[1] // 2, 1)))


def _as_loaded(rows: int, columns: int) -> TileLayout:
    """Rows of bytes, as `ldmatrix` gives them: a lane has four neighbours in each strip."""
    shape = f"(({rows // 8}, 8), ({columns // _STRIP}, 4, 4))"
    return TileLayout.parse(f"{shape} : ((4@reg, 4@lane), ({rows // 2}@reg, 1@lane, 1@reg))")


def _as_operand(rows: int, columns: int) -> TileLayout:
    """The same registers, with the columns numbered as a 16-bit MMA takes them."""
    shape = f"(({rows // 8}, 8), ({columns // _STRIP}, 2, 4, 2))"
    return TileLayout.parse(f"{shape} : ((4@reg, 4@lane), ({rows // 2}@reg, 2@reg, 1@lane, 1@reg))")


def _power_of_two(exponent: T.Value) -> T.Value:
    return (exponent + 127 << 23).view(T.f32)


def _widened(codes: T.Tensor) -> T.Tensor:
    """In f16, with each element in the register of its own number, so that a word's pairs widen together."""
    return codes.local.to(T.f16).reinterpret(codes.shape, codes.layout)
