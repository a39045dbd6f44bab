"""The main loop by each warp's own MMAs: `mma.sync` on NVIDIA's GPUs, and MFMA on AMD's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernellib.parts.gemm.block_scaling import SCALE_BLOCK, promote, row_scales
from kernellib.parts.gemm.tiling import GemmConfig, Tile, is_fp8, matrix
from kernellib.parts.gemm.warp_rings import CopyRing, Feed, TmaRing
from tirx import cuda
from tirx import lang as T

_STEP_BYTES = 32  # along K, of one `mma.sync`
_MMA_M, _MMA_N = 16, 8
_SCALE_ROWS = 128  # of a block of tiled microscales

Factors = Callable[[T.Index, int], Sequence[Any]]  # of a K-tile and an accumulator: the last arguments of `promote`
Microscales = Callable[[T.Index, int], tuple[T.Tensor, T.Tensor]]  # of a stage and an accumulator: A's and B's rows


@T.helper
def warp_mma_mainloop(
    accs: Sequence[T.Tensor], config: GemmConfig, stages: tuple[T.Tensor, T.Tensor], a: T.Tensor, b: T.Tensor,
    tile: Tile, scale_a: T.Tensor | None = None, scale_b: T.Tensor | None = None, *, microscale_block: int = 0,
    tma: bool = False,
) -> None:  # fmt: skip
    """The whole CTA loads a tile's operands, and multiplies them. FP8 is promoted.

    Args:
        accs: Set to the result: one `T.accumulator` with `warps`, or if gated two.
        config: The GEMM's tiling.
        stages: Shared memory for A and B, from `config.operand_stages`.
        a: (M, K), or a batch of them.
        b: (K, N), or a batch. If it is gated and contiguous along N, N / 2 is a multiple of 8.
        tile: The tile to compute.
        scale_a: For FP8 with block scales, f32 (M, K / 128). Or on sm_120a, microscales as `quantize` tiles them:
            u32 (M / 128, scales along K / 4, 128).
        scale_b: With it, f32 (K / 128, N / 128); or microscales, of which each gated half starts at a whole block.
        microscale_block: The elements that share a microscale: 32 for an f8e8m0, or 16 for an f8e4m3.
        tma: One thread loads by TMA, through barriers of its own. A kernel then makes this call once.
    """
    a, b = matrix(a, tile.batch), matrix(b, tile.batch)
    columns = [config.b_column(tile.n, i * config.out_n, b.shape[1] // 2) for i in range(len(accs))]
    if b.unit_dim == 1:
        columns = [T.assume(column, multiple_of=8) for column in columns]
    feeds = [Feed(stages[0], a, tile.row)]
    feeds += [Feed(each, b.T, column) for each, column in zip(b_halves(config, stages[1]), columns, strict=True)]
    ring = TmaRing if tma else CopyRing
    if scale_a is None or scale_b is None:
        multiply(accs, ring(tile, feeds))
    elif microscale_block:
        scale_feeds, microscales = _tiled_scales(config, tile, scale_a, scale_b, a.dtype, microscale_block)
        multiply(accs, ring(tile, feeds + scale_feeds), microscales=microscales)
    else:
        assert not config.gated or b.shape[1] // 2 % config.out_n == 0, "a half starts in a scale block"

        def factors(k: T.Index, i: int) -> list[T.Tensor]:
            block = k // (SCALE_BLOCK // config.tile_k)
            rows = row_scales(accs[i], scale_a.window((config.tile_m, 1), (tile.row, block)))
            return [rows * scale_b[block, columns[i] // SCALE_BLOCK]]

        multiply(accs, ring(tile, feeds), factors)


def b_halves(config: GemmConfig, b_stages: T.Tensor) -> list[T.Tensor]:
    """For each accumulator, its part of B's stages as (stages, columns, depth)."""
    return [b_stages.T[:, first : first + config.out_n] for first in range(0, config.tile_n, config.out_n)]


def microscales_per_stage(config: GemmConfig, dtype: T.DType, scale_dtype: T.DType) -> int:
    return config.tile_k * (1 + (dtype is T.f4e2m1x2)) // (32 if scale_dtype is T.f8e8m0 else 16)


def _tiled_scales(
    config: GemmConfig, tile: Tile, scale_a: T.Tensor, scale_b: T.Tensor, dtype: T.DType, microscale_block: int
) -> tuple[list[Feed], Microscales]:
    """A stage holds the whole blocks of 128 rows that a tile lies in."""
    scale_dtype = T.f8e8m0 if microscale_block == 32 else T.f8e4m3
    count, column, halves = microscales_per_stage(config, dtype, scale_dtype), tile.n * config.out_n, 1 + config.gated
    assert _SCALE_ROWS % config.tile_m == _SCALE_ROWS % config.out_n == 0
    blocks = [(scale_a, tile.row // _SCALE_ROWS)]
    blocks += [(scale_b, column // _SCALE_ROWS + i * (scale_b.shape[0] // 2)) for i in range(halves)]
    staged = [T.shared((config.stages, _SCALE_ROWS, count), scale_dtype, cuda.shared_scales) for _ in blocks]
    feeds = []
    for stages, (words, block) in zip(staged, blocks, strict=True):
        feeds.append(Feed(stages.reinterpret((config.stages, count // 4, _SCALE_ROWS), None, T.u32).T, words[block].T))

    def microscales(stage: T.Index, i: int) -> tuple[T.Tensor, T.Tensor]:
        rows = T.assume(tile.row, multiple_of=config.tile_m) % _SCALE_ROWS
        return (
            staged[0][stage].window((config.tile_m, count), (rows, 0)),
            staged[1 + i][stage].window((config.out_n, count), (column % _SCALE_ROWS, 0)),
        )

    return feeds, microscales


@T.helper
def multiply(
    accs: Sequence[T.Tensor], ring: CopyRing, factors: Factors | None = None, microscales: Microscales | None = None
) -> None:
    """Sets `accs` to a tile's GEMM. The ring's first feeds are A, and the B of each accumulator."""
    (a, *bs), is_nvidia = (feed.stages for feed in ring.feeds[: 1 + len(accs)]), T.target().has("mma")
    rule = "mma_sync_shared" if is_nvidia else None  # even where `wgmma` could take the layout
    for acc in accs:
        T.fill(acc, 0)
    has_room = sum(acc.local.size for acc in accs) <= 128 and not is_fp8(a.dtype)  # for two sets of fragments
    if is_nvidia and has_room and not microscales and a.shape[2] * a.dtype.nbytes % (2 * _STEP_BYTES) == 0:
        _multiply_a_step_behind(accs, ring, a, bs)
        return
    for k, now in ring:
        for i, (acc, b) in enumerate(zip(accs, bs, strict=True)):
            if microscales:
                scale_a, scale_b = microscales(now, i)
                T.gemm(acc, a[now], b[now].T, scale_a=scale_a, scale_b=scale_b.T)
            elif is_fp8(a.dtype):
                partial, scales = T.registers_like(acc), factors(k, i) if factors else ()
                T.gemm(partial, a[now], b[now].T, accumulate=False, rule=rule)
                promote(acc, partial, *scales)
            else:
                T.gemm(acc, a[now], b[now].T, rule=rule)


@T.helper
def _multiply_a_step_behind(accs: Sequence[T.Tensor], ring: CopyRing, a: T.Tensor, bs: Sequence[T.Tensor]) -> None:
    """Each step along K loads its fragments, starts a share of the copies, and multiplies the previous step's.

    So after a barrier the tensor cores have work at once. The first step multiplies zeros.
    """
    depth, warps = _STEP_BYTES // a.dtype.nbytes, _warp_grid_of(accs[0])
    steps = a.shape[2] // depth

    def fragments() -> list[T.Tensor]:
        left = T.registers((a.shape[1], depth), a.dtype, cuda.warp_grid(*warps, "a"), name="a_fragments")
        layout = cuda.warp_grid(*warps, "b")
        return [left, *(T.registers((depth, b.shape[1]), b.dtype, layout, name="b_fragments").T for b in bs)]

    def mma(left: T.Tensor, *rights: T.Tensor) -> None:
        """Along the rows and back, so that each MMA reuses an operand of the one before."""
        down, across = left.shape[0] // warps[0] // _MMA_M, rights[0].shape[0] // warps[1] // _MMA_N
        tall, wide = _MMA_M * warps[0], _MMA_N * warps[1]
        for acc, right in zip(accs, rights, strict=True):
            for i in T.unroll(down * across):
                m, along = divmod(i, across)
                n = T.where(m % 2 == 1, across - 1 - along, along)
                T.gemm(
                    _own_block(acc, (tall, wide), m * across + n, warps, "c"),
                    _own_block(left, (tall, depth), m, warps, "a"),
                    _own_block(right.T, (depth, wide), n, warps, "b"),
                    rule="mma_sync",
                )

    loading, loaded = fragments(), [T.fill(each, 0) for each in fragments()]
    for now, calls in ring.in_steps(steps):
        for step, (new, old) in enumerate([(loading, loaded), (loaded, loading)] * (steps // 2)):
            for fragment, stages in zip(new, (a, *bs), strict=True):
                T.copy(fragment, stages[now].tile(fragment.shape, (0, step)))
            for call in calls[step]:
                call()
            mma(*old)
    mma(*loaded)


def _own_block(x: T.Tensor, shape: tuple[int, int], number: T.Index, warps: tuple[int, int], operand: str) -> T.Tensor:
    """What each warp gives to one MMA, of an operand or the accumulator."""
    blocks = x.size // math.prod(shape)
    return x.local.reshape(blocks, x.local.size // blocks)[number].reinterpret(shape, cuda.warp_grid(*warps, operand))


def _warp_grid_of(acc: T.Tensor) -> tuple[int, int]:
    """How many warps lie along its M and its N."""
    down, across = (math.prod(x.extent for x in acc.digits if (x.dim, x.axis) == (dim, "warp")) for dim in (0, 1))
    return down, across
