"""The online softmax on Blackwell, where a thread holds a whole row and the exponentials outlast the MMAs."""

from __future__ import annotations

import math
import operator

from kernellib.parts.softmax import OnlineSoftmax, any_in_warp
from tirx import cuda
from tirx import lang as T

_EXP2 = 0.999928073, 0.693260986, 0.242611128, 0.0551716701  # the minimax cubic on [−1/2, 1/2]: within 7.5e-5
_RANGE = 256  # of exponents, from −127 on, that `exp2_polynomial` maps to [0, 1]
_ROUNDER = (2**23 + 512 - 127) / _RANGE  # adding it to such a number leaves the nearest exponent in the low 9 bits
_CHAINS = 4  # of maxima that do not wait for each other


class RowSoftmax(OnlineSoftmax):
    """For S in the layout `cuda.row_per_thread`. It computes in f32x2, and makes P a strip of columns at a time.

    For each block, call `update_max`, and then `update_strip` for each strip. It needs no `reduce_row_sum`.
    """

    @property
    def own_sum(self) -> T.Tensor:
        """The registers of `row_sum`, to which a thread that holds only part of a row adds the rest before `finish`."""
        return self._row_sum

    @T.helper
    def update_max(self, s: T.Tensor, bound: T.Tensor | None = None) -> None:
        """After it, `correction` and `needs_rescale` are known.

        Args:
            s: The block's f32 scores.
            bound: No score exceeds its row of this tile, which is NaN if a score is. Most blocks then need no maximum
                of their own.
        """
        if bound is None:
            self.follow(s, row_max_of(s))
        elif self._exceeds(bound):
            self._raise_max(s, row_max_of(s))

    @T.helper
    def follow(self, s: T.Tensor, block_max: T.Tensor) -> None:
        """`update_max`, where the block's maximum is known.

        Args:
            s: The block's f32 scores, or this thread's part of them.
            block_max: The greatest in each whole row.
        """
        if self._exceeds(block_max):
            self._raise_max(s, block_max)

    def _exceeds(self, top: T.Tensor) -> T.Value:
        T.fill(self.correction, 1)
        self.needs_rescale.value = any_in_warp(T.map(lambda x, limit: ~(x <= limit), top, self._limit))
        return self.needs_rescale.value

    def _raise_max(self, s: T.Tensor, block_max: T.Tensor) -> None:
        super()._raise_max(s, block_max)
        self._row_sum += T.where(block_max < math.inf, 0.0, math.nan)  # `exp2_polynomial` would hide such a score

    def update_strip(self, strip: T.Tensor, polynomials: int) -> None:
        """Turns some columns of S into P, in place, and adds them to `row_sum`.

        Args:
            strip: Those columns.
            polynomials: How many of them take `exp2_polynomial`, to spare the MUFU: an even number.
        """
        first = strip.shape[1] - polynomials
        by_mufu, by_fma = strip[:, :first], strip[:, first:]
        T.map(lambda *x: T.exp2(T.fma(*x), fast=True), by_mufu, self.scale, self._offset, out=by_mufu, rule="f32x2")
        if polynomials:
            scale, offset = _anew(self.scale), T.map(_anew, self._offset)
            T.map(exp2_polynomial, by_fma, scale, offset, out=by_fma, rule="f32x2")
        p = strip
        while p.shape[1] % 4 == 0:
            p = T.map(operator.add, p[:, : p.shape[1] // 2], p[:, p.shape[1] // 2 :], rule="f32x2")
        self._row_sum += T.sum(p, 1)


def _anew(x: T.Value | float) -> T.Value:
    """What is computed from this copy stays where it is used. Hoisted, it would hold registers, and spill."""
    return cuda.ptx("mov.b32 $result, $x;", x=T.f32(x), returns=T.f32, name="anew")


def row_max_of(s: T.Tensor) -> T.Tensor:
    """Each row's maximum, or NaN if it has one. It has less latency than `T.max(s, 1)`."""
    rows, columns = s.shape
    chains = T.reduce(max_or_nan, s.reshape(rows, _CHAINS, columns // _CHAINS), 2)
    return T.reduce(max_or_nan, chains, 1).reshape(rows, 1)


def max_or_nan(a: T.Value, b: T.Value) -> T.Value:
    return cuda.ptx("max.NaN.f32 $result, $a, $b;", a=a, b=b, returns=T.f32, pure=True, name="max_or_nan")


def exp2_polynomial(s: T.Value, scale: T.Value, offset: T.Value) -> T.Value:
    """2^(s · scale + offset) within 8.5e-5 of itself, by the FMA units, for an exponent under 127.

    It is 0 from −127 down, and for a NaN.
    """
    # With the constant term moved into the exponent, the cubic is exactly 1 where the exponent saturates at −127.
    bias = (127 + math.log2(_EXP2[0])) / _RANGE
    x = cuda.ptx(
        "fma.rn.sat.f32 $result, $a, $b, $c;", a=s, b=scale / _RANGE, c=T.fma(offset, 1 / _RANGE, bias),
        returns=T.f32, pure=True, name="saturated_fma",
    )  # fmt: skip
    rounded = x + _ROUNDER
    coefficients = [each / _EXP2[0] * _RANGE**power for power, each in enumerate(_EXP2)]
    fraction, result = x - (rounded - _ROUNDER), T.f32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = T.fma(result, fraction, coefficient)
    return (result.view(T.u32) + (rounded.view(T.u32) << 23)).view(T.f32)
