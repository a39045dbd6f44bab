"""MLA decoding on Blackwell by 2-CTA MMAs, which run at the full rate with 64 rows in each CTA.

Such an MMA folds its result: a row's first half is in one of TMEM's first 64 lanes, and its second half 64 lanes on. So
two threads share each row, and see S and O as matrices of 128 rows and half the columns.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import tirx
from kernellib.attention.mla.heuristics import GROUP, PAIR_PIECE, STRIP, TILE_M, MlaConfig
from kernellib.attention.mla.jobs import Job, Problem
from kernellib.attention.mla.pair_pipeline import MlaPairPipeline, PairLoader, cut_box, piece_columns
from kernellib.attention.mla.pipeline import WARP_M
from kernellib.attention.mla.results import Results
from kernellib.attention.mla.sm100 import lane_halves
from kernellib.parts.attention.attention_pairs import arrive_in_first
from kernellib.parts.attention.row_softmax import RowSoftmax, row_max_of
from tirx import cuda
from tirx import lang as T

_LANES = 2 * TILE_M
_SLAB = 2 * PAIR_PIECE  # columns of O in one MMA


class Tiles(NamedTuple):
    """The tiles in TMEM, and their barriers, which have a phase for each block."""

    q: T.Tensor  # its first `q_resident` features
    s: T.Tensor
    o: T.Tensor  # (slabs, rows, 256)
    s_full: cuda.Barrier
    s_empty: cuda.Barrier
    p_full: cuda.Barrier  # and O is rescaled, or stored
    pv_done: cuda.Barrier


@tirx.kernel
def mla_sm100_pair(
    problem: Problem, results: Results, scale: T.f32, cache_scale: T.f32, tiles: T.i32, splits: T.i32,
    *, config: MlaConfig, loader: type[PairLoader], dim: int, value_dim: int,
) -> None:  # fmt: skip
    """A load warp, the first CTA's MMA warp, and a softmax warpgroup that also rescales and stores O."""
    T.launch((tiles, splits), 256, cluster=2, overlap=True, barriers=False)
    pipeline = MlaPairPipeline(
        problem, results, scale, cache_scale, config, loader, dim, value_dim, releases=1, job_warps=5
    )
    arrivals = {"s_full": 1, "s_empty": 8, "p_full": 8, "pv_done": 1}  # a commit, or both CTAs' softmax warps
    barriers = [cuda.Barriers(1, count, name=name)[0] for name, count in arrivals.items()]
    exchange = T.shared((2, _LANES), T.f32)
    cuda.publish_barriers()

    with cuda.tensor_memory(pair=True) as tmem:
        o = tmem.tensor((value_dim // _SLAB, TILE_M, _SLAB), T.f32)
        s = tmem.tensor((TILE_M, config.tile_n), T.f32)
        q = tmem.tensor((TILE_M, config.q_resident), pipeline.dtype, cuda.tmem_pair_operand)
        held = Tiles(q, s, o, *barriers)
        cuda.wait_for_previous_grid()
        cuda.start_next_grid()

        with T.role(0):
            pipeline.load_warps()
        with T.role(1):
            mma_warp(pipeline, held)
        with T.role(range(4, 8)):
            softmax_warpgroup(pipeline, held, exchange)


@T.helper
def _commit(barrier: cuda.Barrier) -> None:
    if T.elect():
        cuda.commit_gemm(barrier, multicast=0b11)


@T.helper
def mma_warp(pipeline: MlaPairPipeline, tiles: Tiles) -> None:
    """Issues each block's QK MMA before the PV MMA of the block before, so that both run beside a softmax."""
    ring, resident, count = pipeline.ring, pipeline.config.q_resident, T.i32(0)

    def multiply(acc: T.Tensor, a: T.Tensor, accumulate: T.Value | bool, by_keys: bool) -> None:
        """By the ring's next piece, which is of K or of V."""
        stage = ring.pipeline.wait()
        b = ring.piece(stage, a.shape[1]).T if by_keys else ring.piece(stage)
        T.gemm(acc, a, b, accumulate=accumulate, asynchronous=True, pair=True)
        _commit(ring.pipeline.empty[stage])

    def issue_qk(count: T.Index) -> None:
        tiles.s_empty.wait(~count & 1)
        for column, width in piece_columns(resident + pipeline.q_smem.shape[1]):
            rows, first = (tiles.q, column) if column < resident else (pipeline.q_smem, column - resident)
            multiply(tiles.s, rows[:, first : first + width], column > 0, by_keys=True)
        _commit(tiles.s_full)

    def issue_pv(count: T.Index, accumulate: T.Value) -> None:
        tiles.p_full.wait(count & 1, cluster=True)
        for half in range(2):
            for slab in tiles.o:
                multiply(
                    slab, pipeline.p_smem.tile((TILE_M, TILE_M), (0, half)), accumulate | (half > 0), by_keys=False
                )
        _commit(tiles.pv_done)

    for job in pipeline:
        if T.cluster_rank() == 0:
            for column, width in piece_columns(resident):
                stage = ring.pipeline.wait()
                T.copy(tiles.q[:, column : column + width], ring.piece(stage), asynchronous=True)
                _commit(ring.pipeline.empty[stage])
            pipeline.q_pipeline.wait()
            for step in T.loop(job.blocks + 1, unroll=1):
                if step < job.blocks:
                    issue_qk(count + step)
                if step == job.blocks - 1:
                    _commit(pipeline.q_pipeline.empty[0])
                if step > 0:
                    issue_pv(count + step - 1, step > 1)
            count += job.blocks


@T.helper
def softmax_warpgroup(pipeline: MlaPairPipeline, tiles: Tiles, exchange: T.Tensor) -> None:
    """Turns each S into P. `row_max` seldom moves, so it rescales O itself."""
    s_tmem = tiles.s.reinterpret((_LANES, pipeline.config.tile_n // 2), cuda.tmem_matrix())
    o_tmem = tiles.o.reinterpret((_LANES, pipeline.value_dim // 2), cuda.tmem_matrix())
    p_smem = pipeline.p_smem.reinterpret(s_tmem.shape, cuda.swizzled())
    s, o = (T.registers(s_tmem.shape, T.f32, cuda.row_per_thread) for _ in range(2))
    softmax, count, exchanges = RowSoftmax(s, pipeline.softmax_scale()), T.i32(0), T.Cell(0, "exchanges")

    def share(halves: T.Tensor, combine: Callable[[T.Value, T.Value], T.Value]) -> None:
        """Combines, in place, what the two threads of each row have."""
        cells, rank = exchange[exchanges.value & 1], T.warpgroup.rank
        cells[rank] = halves.local[0]
        T.sync(T.warpgroup)
        halves.local[0] = combine(halves.local[0], cells[rank ^ TILE_M])
        exchanges.value += 1

    for job in pipeline:
        softmax.reset()
        for block in T.loop(job.blocks, unroll=1):
            tiles.s_full.wait(count & 1)
            T.copy(s, s_tmem)
            arrive_in_first(tiles.s_empty)
            _mask(pipeline, s, job, block)
            top = row_max_of(s)
            share(top, T.maximum)
            softmax.follow(s, top)
            softmax.update_strip(s, polynomials=0)
            if block > 0:
                tiles.pv_done.wait(~count & 1)
                if softmax.needs_rescale.value:
                    for j in T.loop(o_tmem.shape[1] // o.shape[1], unroll=1):
                        T.copy(o, o_tmem.tile(o.shape, (0, j)))
                        T.copy(o_tmem.tile(o.shape, (0, j)), o * softmax.correction, asynchronous=True)
                    cuda.wait_tmem_stores()
            T.copy(p_smem, s.to(pipeline.dtype))
            cuda.fence_proxy()
            arrive_in_first(tiles.p_full, cluster=True)
            count += 1
        share(softmax.own_sum, operator.add)
        factor = pipeline.store_stats(softmax, softmax.own_sum, job, [T.warpgroup.rank], T.warpgroup.rank < TILE_M)
        tiles.pv_done.wait(~count & 1)
        _store(pipeline, job, o_tmem, factor)


@T.helper
def _mask(pipeline: MlaPairPipeline, s: T.Tensor, job: Job, block: T.Index) -> None:
    new, tile_n = pipeline.problem.q.shape[1], pipeline.config.tile_n
    valid = job.length - (job.start + block) * tile_n
    if valid < tile_n + new - 1:
        half, row = divmod(T.warpgroup.rank, TILE_M)
        seen = pipeline.keys_seen(row, valid)
        first, shift = cut_box(valid, pipeline.config.box)
        first, seen = first - half * s.shape[1], seen - half * s.shape[1]  # as this thread counts columns

        def masked(x: T.Value, _: T.Index, column: T.Index) -> T.Value:
            is_seen = (column < T.minimum(first, seen)) | (column >= first + shift) & (column < seen + shift)
            return T.where(is_seen, x, -math.inf)

        T.map(masked, s, out=s, indexed=True)


@T.helper
def _store(pipeline: MlaPairPipeline, job: Job, o_tmem: T.Tensor, factor: T.Tensor) -> None:
    """Each warp takes 16 of its rows at a time, as an MMA's fragments, whose stores fill whole sectors."""
    o = T.registers((TILE_M, STRIP), T.f32, cuda.accumulator())
    factors, (half, first_row) = T.registers_like(o, shape=(TILE_M, 1)), divmod(T.warpgroup.warp_rank * 32, TILE_M)
    for i, rows in enumerate(o_tmem.reinterpret((2, TILE_M, o_tmem.shape[1]), lane_halves(o_tmem.shape[1]))):
        for j in range(2):
            factors.local[j] = T.shuffle(factor.local[0], i * WARP_M + j * GROUP + T.lane_id() // 4)
        for column in T.loop(0, o_tmem.shape[1], STRIP, unroll=1):
            T.copy(o, rows.tile(o.shape, (0, column // STRIP)))
            slab, within = divmod(column, PAIR_PIECE)
            pipeline.store(job, o, factors, slab * _SLAB + half * PAIR_PIECE + within, first_row + i * WARP_M)
