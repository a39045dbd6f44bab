"""Chooses the MLA kernels' configurations, on the host. Most are reasoned, not timed."""

from __future__ import annotations

import math
from typing import NamedTuple

import tirx

TILE_M = 64  # rows of queries in a CTA: their O fills two warpgroups' registers, or TMEM
GROUP = 8  # rows that TMA moves together, of keys or of one token's heads
STRIP = 64  # features in a row of the 128-byte swizzle
P_STAGES = 2
PAIR_PIECE = 128  # features in a stage of the 2-CTA kernel
NARROW_M = 16  # rows of queries in a CTA of the `mma.sync` kernel

_SPARE_BYTES = 2048  # for barriers, jobs, factors and alignment
# On Hopper, by whether TMA loads: the features of Q in registers, and what that leaves the load warps.
_SM90_REGISTERS = {True: (384, 40), False: (320, 56)}
_MAX_STAGES = 8
_SMALLEST_BOX = 16  # keys. With fewer, the 2-CTA kernel would wait for TMA's instructions
_WIDENED_STAGES = 3  # one each for the QK MMA, the PV MMA and the cast


class MlaConfig(NamedTuple):
    tile_n: int  # keys of a block: 32, or 64 where the registers allow; 128 for 2-CTA MMAs
    stages: int  # blocks in shared memory, of the type of `q`
    fp8_stages: int  # blocks of an FP8 cache that are on their way to those
    q_resident: int  # features of Q that stay in registers or TMEM; the rest stay in shared memory
    load_registers: int  # of Hopper's load warps, which share 192 with the softmax warpgroup
    cluster: int  # CTAs that share each block by multicast: 1 or 2
    evict: str | None  # the blocks' priority in L2
    gap: int = 6  # what starting and finishing a sequence costs, in blocks; also the least size of a split
    box: int = 0  # for 2-CTA MMAs, the keys of a TMA box. `stages` then counts pieces of blocks


class NarrowConfig(NamedTuple):
    ctas: int  # on an SM
    stages: int = 3  # blocks in shared memory: at least 3
    gap: int = 2  # as in `MlaConfig`


class MergeConfig(NamedTuple):
    rows: int  # of a CTA
    at_once: int  # partial results that a thread loads together


@tirx.heuristic
def mla_config(architecture: str, tiles: int, dim: int, is_fp8: bool, by_tma: bool, shared_bytes: int) -> MlaConfig:
    """For `tiles` tiles of queries in each sequence. Short blocks leave the most bytes in flight."""
    tile_n, (in_registers, load_registers) = 32, _SM90_REGISTERS[by_tma]
    q_resident = dim if architecture == "sm100" else min(dim, in_registers)
    block = 2 * tile_n * dim
    room = shared_bytes - _SPARE_BYTES - 2 * TILE_M * (dim - q_resident + P_STAGES * tile_n)
    stages = _WIDENED_STAGES if is_fp8 else min(room // block, _MAX_STAGES)
    fp8_stages = min((room - stages * block) // (block // 2), _MAX_STAGES) if is_fp8 else 0
    cluster = 2 if by_tma and tiles % 2 == 0 else 1
    evict = "first" if tiles == cluster else None  # else other CTAs are about to read the same block
    return MlaConfig(tile_n, stages, fp8_stages, q_resident, load_registers, cluster, evict)


@tirx.heuristic
def pair_config(tiles: int, dim: int, value_dim: int, page_size: int, shared_bytes: int) -> MlaConfig | None:
    """Blackwell's 2-CTA kernel, if it serves. With one tile the memory is the limit, even at half the MMAs' rate."""
    box, tile_n, q_resident = math.gcd(page_size, TILE_M), 128, 384  # Q takes the columns of TMEM that S and O leave
    if tiles % 2 or box < _SMALLEST_BOX or dim <= q_resident or value_dim % (2 * PAIR_PIECE):
        return None
    room = shared_bytes - _SPARE_BYTES - 2 * TILE_M * (dim - q_resident + tile_n) - 1024  # and the rows' exchange
    return MlaConfig(tile_n, room // (2 * TILE_M * PAIR_PIECE), 0, q_resident, 0, 2, None, gap=2, box=box)


@tirx.heuristic
def narrow_config(rows: int, batch: int) -> NarrowConfig | None:
    """The `mma.sync` kernel for an FP8 cache, if it serves so many rows of queries. This one was timed on Hopper.

    With few sequences, twice the partial results take longer to merge than a second CTA saves.
    """
    return NarrowConfig(ctas=1 if batch <= 2 else 2) if rows <= NARROW_M else None


@tirx.heuristic
def mla_splits(tiles: int, sms: int) -> int:
    """One wave, in which the tiles of a split read the same blocks at the same time."""
    return max(sms // tiles, 1)


@tirx.heuristic
def merge_config(batch: int, splits: int) -> MergeConfig:
    """Many sequences have about two partial results each. A few have many, and need more loads in flight."""
    return MergeConfig(4, 3) if 2 * batch >= splits else MergeConfig(1, 9 if 8 * batch >= splits else 33)
