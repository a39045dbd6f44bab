"""Chooses the configuration of Blackwell's attention kernel, on the host. All of it is reasoned, not timed."""

from __future__ import annotations

import math
from typing import NamedTuple

from kernellib.attention.heuristics import AttentionShape
from tirx.ir import Target

WG_M = 128  # a softmax warpgroup's rows of a tile: one for each thread
STRIP = 32  # columns that pass through registers at a time

_MMA_MACS = 4096  # of 16 bits, in a cycle of an SM
_MUFU_SHARE = 3 / 4  # of the MMAs' cycles that the exponentials may take
_MOST_POLYNOMIALS = 11 / 32  # of the scores. With more, the issue slots are the limit
_PAIR_WASTE = 1 / 16  # of the scores, that a pair's taller tile may add


class Sm100Config(NamedTuple):
    tile_m: int  # queries of a CTA: 128 or 256
    tile_n: int  # keys of a block
    kv_stages: int  # blocks of K or of V in shared memory; in a pair, halves of blocks
    q_stages: int = 2  # with two, a tile's first MMA overlaps the last of the tile before
    polynomials: int = 0  # the columns of a block whose `exp2` is a polynomial: an even number
    late_strips: int = 0  # the last strips of P, which the PV MMA starts without
    pair: str | None = None  # 2-CTA MMAs, whose CTAs take other "heads" or other "rows"
    mma_warps: int = 1  # with two, each serves a softmax warpgroup, and they share out their issue slots


def sm100_config(shape: AttentionShape, gqa_ratio: int, sliding: bool, target: Target) -> Sm100Config:
    """Two S, and an O for each softmax warpgroup, share 512 columns of TMEM."""
    shape = shape.padded()
    tile_m = 256 if shape.queries > 128 and shape.takes(256) and shape.dim_qk < 256 else 128
    pair = _pairing(shape, tile_m, gqa_ratio, sliding)
    if pair:
        kv_stages, q_stages = {128: (6, 2), 192: (5, 1), 256: (5, 1)}[shape.dim_qk]
        config = Sm100Config(tile_m, 128, kv_stages, q_stages, pair=pair)
    elif shape.dim_qk == 256 or shape.dim_v == 192:
        config = Sm100Config(tile_m, 64, 5, q_stages=1)
    elif shape.dim_qk > 128:
        config = Sm100Config(tile_m, 96, 3 if shape.dim_qk == 192 else 4, q_stages=1)
    else:
        low = tile_m == WG_M  # its Q leaves more room
        config = Sm100Config(tile_m, 128, kv_stages={64: 8, 80: 7, 96: 5 + 2 * low, 128: 3 + 2 * low}[shape.dim_qk])
    if shape.fp8:  # its stages are half the size
        config = config._replace(kv_stages=min(2 * config.kv_stages, 8))
    config = with_softmax(shape.fitted(config), (shape.dim_qk + shape.dim_v) // (1 + shape.fp8), target)
    issue_bound = config.polynomials > STRIP and config.tile_m > WG_M and not pair
    return config._replace(mma_warps=1 + issue_bound)


def _pairing(shape: AttentionShape, tile_m: int, gqa_ratio: int, sliding: bool) -> str | None:
    """A pair halves what K and V cost shared memory and L2. That matters where the MMAs outlast the softmax."""
    wide = (256,) if shape.fp8 else (128, 192, 256)
    if shape.mask_block or shape.dim_qk not in wide or shape.dim_v not in (128, 256):
        return None
    if gqa_ratio % 2 == 0:
        return "heads"
    tiles = math.ceil(shape.queries / tile_m)
    waste = tiles % 2 / tiles + (tile_m / max(shape.keys, 1) if shape.causal else 0)
    return "rows" if waste <= _PAIR_WASTE and not sliding else None


def with_softmax(config: Sm100Config, macs: int, target: Target) -> Sm100Config:
    """With the softmax that suits `macs` multiply-adds of 16 bits for each score."""
    exponentials = 32 if target.name == "sm_103a" else 16  # in a cycle of an SM
    share = min(max(1 - _MUFU_SHARE * exponentials * macs / _MMA_MACS, 0), _MOST_POLYNOMIALS)
    # A lone warpgroup has two S, so its MMAs do not wait for its softmax.
    return config._replace(polynomials=int(share * config.tile_n / 2) * 2, late_strips=int(config.tile_m > WG_M))
