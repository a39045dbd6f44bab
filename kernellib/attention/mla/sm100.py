"""MLA decoding on Blackwell: `tcgen05` MMAs, with Q, S and O in TMEM.

An MMA of 64 rows uses half of TMEM's lanes. O fills that half, and Q and S are in the other.
"""

from __future__ import annotations

from typing import NamedTuple

import tirx
from kernellib.attention.mla.heuristics import P_STAGES, STRIP, TILE_M, MlaConfig
from kernellib.attention.mla.jobs import Problem
from kernellib.attention.mla.loaders import LatentLoader
from kernellib.attention.mla.pipeline import WARP_M, MlaPipeline
from kernellib.attention.mla.results import Results
from tirx import cuda
from tirx import lang as T
from tirx.layout import Iter, TileLayout

_COLUMNS = 512


def lane_halves(columns: int) -> TileLayout:
    """TMEM as (2, 64, columns): the first 16 lanes of each warp's 32, and the others."""
    return TileLayout((Iter(2, 16, "tlane"), Iter(4, 32, "tlane"), Iter(16, 1, "tlane"), Iter(columns, 1, "tcol")))


class Tiles(NamedTuple):
    """The tiles in TMEM, and the barriers that guard them. The CTA's blocks take the stages of S and P in turn."""

    q: T.Tensor
    s: T.Tensor  # (stages, rows, tile_n)
    o: T.Tensor
    q_full: cuda.Barriers
    s_full: cuda.Barriers  # and every earlier MMA is complete, so this stage of P is free
    p_full: cuda.Barriers  # and S has been read, and O rescaled
    pv_done: cuda.Barriers


@tirx.kernel
def mla_sm100(
    problem: Problem, results: Results, scale: T.f32, cache_scale: T.f32, tiles: T.i32, splits: T.i32,
    *, config: MlaConfig, loader: type[LatentLoader], dim: int, value_dim: int,
) -> None:  # fmt: skip
    """Load warps, a softmax warpgroup that also rescales and stores O, and an MMA warp."""
    T.launch((tiles, splits), 288, cluster=config.cluster, overlap=True, barriers=False)
    pipeline = MlaPipeline(
        problem, results, scale, cache_scale, config, loader, dim, value_dim, releases=1, job_warps=5
    )
    barriers = (
        cuda.Barriers(1, 128, name="q_full"),
        cuda.Barriers(P_STAGES, name="s_full"),
        cuda.Barriers(P_STAGES, 128, name="p_full"),
        cuda.Barriers(P_STAGES, name="pv_done"),
    )
    cuda.publish_barriers()

    with cuda.tensor_memory() as tmem:
        lower, upper = tmem.tensor((2, TILE_M, _COLUMNS), T.f32, lane_halves(_COLUMNS), name="halves")
        q = upper.reinterpret((TILE_M, dim), cuda.tmem_matrix(), pipeline.dtype)
        s = upper[:, dim // 2 :].reinterpret((P_STAGES, TILE_M, config.tile_n), cuda.tmem_matrix())
        held = Tiles(q, s, lower.reinterpret((TILE_M, value_dim), cuda.tmem_matrix()), *barriers)
        cuda.wait_for_previous_grid()
        cuda.start_next_grid()

        with T.role(range(loader.warps)):
            pipeline.load_warps()
        with T.role(range(4, 8)):
            softmax_warpgroup(pipeline, held)
        with T.role(8):
            mma_warp(pipeline, held)


def _turn(count: T.Index) -> tuple[T.Index, T.Index]:
    """The stage of S and P that the CTA's `count`-th block takes, and the parity of its phase."""
    lap, stage = divmod(T.assume(count, at_least=0), P_STAGES)
    return stage, lap & 1


@T.helper
def mma_warp(pipeline: MlaPipeline, tiles: Tiles) -> None:
    """Issues each block's QK MMA before the PV MMA of the block before, so that both run beside a softmax."""
    ring, (tile_n, cluster) = pipeline.ring, (pipeline.config.tile_n, pipeline.config.cluster)
    width = pipeline.value_dim // (1 if pipeline.value_dim <= 256 else 2)
    count, q_phase = T.i32(0), T.i32(0)

    def issue_qk(count: T.Index) -> T.Index:
        stage, (turn, _) = pipeline.wait_block(), _turn(count)
        T.gemm(tiles.s[turn], tiles.q, ring.blocks[stage].T, accumulate=False, asynchronous=True)
        if T.elect():
            cuda.commit_gemm(tiles.s_full[turn])
        return stage

    for job in pipeline:
        tiles.q_full[0].wait(q_phase)
        q_phase ^= 1
        ring.pipeline.skip(pipeline.q_stages)
        ahead = issue_qk(count)
        for block in T.loop(job.blocks, unroll=1):
            stage = T.assume(ahead, at_least=0, at_most=ring.pipeline.stages - 1)
            if block < job.blocks - 1:
                ahead = issue_qk(count + 1)
            turn, parity = _turn(count)
            tiles.p_full[turn].wait(parity)
            for i in range(pipeline.value_dim // width):
                o, v = tiles.o.tile((TILE_M, width), (0, i)), ring.blocks[stage].tile((tile_n, width), (0, i))
                T.gemm(o, pipeline.p_smem[turn], v, accumulate=block > 0, asynchronous=True)
            if T.elect():
                cuda.commit_gemm(ring.pipeline.empty[stage], multicast=(1 << cluster) - 1 if cluster > 1 else None)
                cuda.commit_gemm(tiles.pv_done[turn])
            count += 1


@T.helper
def softmax_warpgroup(pipeline: MlaPipeline, tiles: Tiles) -> None:
    """Turns each S into P. `row_max` seldom moves, so it rescales O itself."""
    s = T.registers(tiles.s.shape[1:], T.f32, cuda.accumulator())
    o = T.registers((TILE_M, 2 * STRIP), T.f32, cuda.accumulator())
    softmax, count = pipeline.softmax(s), T.i32(0)

    def wait_pv(count: T.Index) -> None:
        turn, parity = _turn(count)
        tiles.pv_done[turn].wait(parity)

    for job in pipeline:
        for rows in pipeline.q_rows():
            for i in range(rows.shape[1] // STRIP):
                strip = T.registers((TILE_M, STRIP), pipeline.dtype, cuda.register_operand())
                own = strip.reinterpret((rows.shape[0], STRIP), cuda.warp_operand)
                T.copy(own, rows.tile(own.shape, (0, i)))
                T.copy(tiles.q.tile(strip.shape, (0, i)), strip, asynchronous=True)
            cuda.wait_tmem_stores()
            tiles.q_full[0].arrive()
        softmax.reset()
        for block in T.loop(job.blocks, unroll=1):
            turn, parity = _turn(count)
            stage = pipeline.ring.pipeline.wait()
            tiles.s_full[turn].wait(parity)
            T.copy(s, tiles.s[turn])
            pipeline.mask(s, job, block, stage)
            softmax.update(s)
            pipeline.stage_p(turn, s)
            if block > 0 and softmax.needs_rescale.value:
                wait_pv(count - 1)
                for j in T.loop(pipeline.value_dim // o.shape[1], unroll=1):
                    T.copy(o, tiles.o.tile(o.shape, (0, j)))
                    T.copy(tiles.o.tile(o.shape, (0, j)), o * softmax.correction, asynchronous=True)
                cuda.wait_tmem_stores()
            tiles.p_full[turn].arrive()
            count += 1
        factor = pipeline.finish(softmax, job, T.warpgroup.warp_rank * WARP_M)
        wait_pv(count - 1)
        for j in T.loop(pipeline.value_dim // o.shape[1], unroll=1):
            T.copy(o, tiles.o.tile(o.shape, (0, j)))
            pipeline.store(job, o, factor, j * o.shape[1])
