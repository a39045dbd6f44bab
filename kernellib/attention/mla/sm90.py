"""MLA decoding on Hopper: one warpgroup makes P, and two others multiply it by half of V each.

O takes half of an SM's registers, so a CTA has only 64 rows, and reading Q from shared memory for every short block
would cost more than the MMA. So the warpgroup that holds no O holds most of Q, and shared memory is left to the blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import tirx
from kernellib.attention.mla.heuristics import P_STAGES, TILE_M, MlaConfig
from kernellib.attention.mla.jobs import Problem
from kernellib.attention.mla.loaders import LatentLoader
from kernellib.attention.mla.pipeline import WARP_M, MlaPipeline
from kernellib.attention.mla.results import Results
from kernellib.parts.softmax import any_in_warp
from tirx import cuda
from tirx import lang as T


class Handoff(NamedTuple):
    """From the softmax to the PV warpgroups: a stage for each block's P, and one more at the end of a job."""

    pipeline: cuda.Pipeline
    factors: T.Tensor  # shared (stages, rows, 1): what to multiply O by, before the block or at the end


@tirx.kernel
def mla_sm90(
    problem: Problem, results: Results, scale: T.f32, cache_scale: T.f32, tiles: T.i32, splits: T.i32,
    *, config: MlaConfig, loader: type[LatentLoader], dim: int, value_dim: int,
) -> None:  # fmt: skip
    """Load warps, a softmax warpgroup and two PV warpgroups."""
    T.launch((tiles, splits), 512, cluster=config.cluster, overlap=True, barriers=False)
    pipeline = MlaPipeline(
        problem, results, scale, cache_scale, config, loader, dim, value_dim, releases=2, job_warps=12
    )
    handoff = Handoff(
        cuda.Pipeline(P_STAGES, producers=128, consumers=8, name="p"),
        T.shared((P_STAGES, TILE_M, 1), T.f32, name="factors"),
    )
    cuda.publish_barriers()
    cuda.wait_for_previous_grid()
    cuda.start_next_grid()

    with T.role(range(4), registers=config.load_registers), T.role(range(loader.warps)):
        pipeline.load_warps()
    with T.role(range(4, 8), registers=192 - config.load_registers):
        softmax_warpgroup(pipeline, handoff, dim)
    with T.role(range(8, 16), registers=160) as pv_warps:
        pv_warpgroup(pipeline, handoff, pv_warps.warp_rank // 4)


@T.helper
def softmax_warpgroup(pipeline: MlaPipeline, handoff: Handoff, dim: int) -> None:
    """It hands a block's P over once it has issued the next QK MMA. That PV MMA then runs beside the next softmax."""
    tile_n, resident = pipeline.config.tile_n, pipeline.config.q_resident
    q = T.registers((TILE_M, resident), pipeline.dtype, cuda.register_operand())
    q_rest = T.shared((TILE_M, dim - resident), pipeline.dtype, cuda.swizzled()) if dim > resident else None
    s = T.registers((TILE_M, tile_n), T.f32, cuda.accumulator())
    softmax = pipeline.softmax(s)
    for job in pipeline:
        for rows in pipeline.q_rows():
            if q_rest is not None:
                own = q_rest.tile((rows.shape[0], dim - resident), (T.warpgroup.warp_rank, 0))
                for i in T.loop((dim - resident) // 16, unroll=1):  # unrolled, its addresses would stay in registers
                    strip = T.registers((rows.shape[0], 16), pipeline.dtype, cuda.warp_operand)
                    T.copy(strip, rows.tile(strip.shape, (0, resident // 16 + i)))
                    T.copy(own.tile(strip.shape, (0, i)), strip)
            T.copy(q.reinterpret((rows.shape[0], resident), cuda.warp_operand), rows[:, :resident])
            cuda.fence_proxy()  # the MMA will read `q_rest`, and TMA will overwrite `rows`
        softmax.reset()
        p_stage = T.i32(0)
        for block in T.loop(job.blocks, unroll=1):
            stage = pipeline.wait_block()
            k = pipeline.ring.blocks[stage]
            T.gemm(s, q, k[:, :resident].T, accumulate=False, asynchronous=True)
            if q_rest is not None:
                T.gemm(s, q_rest, k[:, resident:].T, asynchronous=True)
            if block > 0:
                handoff.pipeline.full[p_stage].arrive()
            cuda.wait_gemm(s)
            pipeline.mask(s, job, block, stage)
            softmax.update(s)
            free = handoff.pipeline.acquire()
            T.copy(handoff.factors[free], softmax.correction)
            pipeline.stage_p(free, s)
            p_stage = free
        handoff.pipeline.full[p_stage].arrive()
        factor = pipeline.finish(softmax, job, T.warpgroup.warp_rank * WARP_M)
        free = handoff.pipeline.acquire()
        T.copy(handoff.factors[free], factor)
        handoff.pipeline.full[free].arrive()


@T.helper
def pv_warpgroup(pipeline: MlaPipeline, handoff: Handoff, wg: T.Index) -> None:
    """O += P V, for half of the columns."""
    tile_n, width = pipeline.config.tile_n, pipeline.value_dim // 2
    mma_n = 128 if width == 256 else width  # ptxas fits each instruction in the 128 registers of the kernel's start
    o = T.registers((TILE_M, width), T.f32, cuda.accumulator())
    factor = T.registers_like(o, shape=(TILE_M, 1))

    def release_p(p_stage: T.Index) -> None:
        if T.elect():
            handoff.pipeline.empty[p_stage].arrive()

    for job in pipeline:
        pipeline.ring.pipeline.skip(pipeline.q_stages)
        T.fill(o, 0)
        for _ in T.loop(job.blocks, unroll=1):
            p_stage = handoff.pipeline.wait()
            T.copy(factor, handoff.factors[p_stage])
            stage = pipeline.ring.pipeline.wait()
            if any_in_warp(factor != 1):
                o *= factor
            for i in range(width // mma_n):
                v = pipeline.ring.blocks[stage].tile((tile_n, mma_n), (0, wg * (width // mma_n) + i))
                T.gemm(o.tile((TILE_M, mma_n), (0, i)), pipeline.p_smem[p_stage], v, asynchronous=True)
            cuda.wait_gemm(o)
            pipeline.release(stage)
            release_p(p_stage)
        p_stage = handoff.pipeline.wait()
        T.copy(factor, handoff.factors[p_stage])
        release_p(p_stage)
        pipeline.store(job, o, factor, wg * width)
