"""Which configuration serves a GEMM by `mma.sync` or MFMA.

The largest tiles of `mma.sync` were timed on Hopper. The other choices are reasoned.
"""

from __future__ import annotations

from dataclasses import replace

from kernellib.matmul.heuristics import K_BYTES, GemmProblem, ceildiv
from kernellib.parts.gemm.tiling import GemmConfig, is_fp8
from tirx import lang as T
from tirx.ir import Target


def sm80_config(problem: GemmProblem, shared_bytes: int) -> tuple[GemmConfig, tuple[int, int]]:
    """With its grid of warps, for an SM that has `shared_bytes`. Large tiles give each warp 64 by 64."""
    fp8, config = is_fp8(problem.dtype), GemmConfig(64, 128, K_BYTES // problem.dtype.nbytes, gated=problem.gated)
    if problem.scale_block in (16, 32):
        return _sm120_microscaled(problem, config, shared_bytes)
    if problem.m <= 16:
        return replace(config, tile_m=16, tile_n=64 * (1 + problem.gated)), (1, 4)
    large = replace(config, tile_m=128, stages=3)
    if problem.m <= 64 or problem.ctas(large) < problem.sms // 2:
        return config, (2, 2)
    if fp8:  # promotion takes a second accumulator
        return large, (4, 2)
    wide = replace(large, tile_n=256)
    if 2 * ceildiv(problem.ctas(wide), problem.sms) > 1.15 * ceildiv(problem.ctas(large), problem.sms):
        return large, (2, 2)
    if wide.stages * (wide.tile_m + wide.tile_n) * K_BYTES > shared_bytes:
        wide = replace(wide, tile_k=wide.tile_k // 2, stages=4)
    return wide, (2, 4)


def _sm120_microscaled(
    problem: GemmProblem, config: GemmConfig, shared_bytes: int
) -> tuple[GemmConfig, tuple[int, int]]:
    """A stage has at least four scales of each row, and holds those of 128 rows however few the tile has."""
    fp4, warps = problem.dtype is T.f4e2m1x2, (2, 4)
    config = replace(config, tile_m=128, tile_k=K_BYTES // (1 + fp4))
    if problem.m <= 16:
        config, warps = replace(config, tile_m=16, tile_n=64 * (1 + problem.gated), tile_k=K_BYTES), (1, 4)
    elif problem.m <= 64 or problem.ctas(config) < problem.sms // 2:
        config = replace(config, tile_m=64)
    scales = (2 + problem.gated) * 128 * config.tile_k * (1 + fp4) // problem.scale_block
    stage = (config.tile_m + config.tile_n) * config.tile_k + scales
    return replace(config, stages=min((shared_bytes - 128) // stage, 6)), warps


def sm80_takes_tma(target: Target, config: GemmConfig, dtype: T.DType) -> bool:
    """On Hopper, TMA beats `cp.async` by a few percent with K-tiles of 128 bytes, and loses with 64."""
    return target.has("tma") and config.tile_k * dtype.nbytes == K_BYTES


def cdna_config(problem: GemmProblem, lds_bytes: int) -> tuple[GemmConfig, tuple[int, int]]:
    """With its grid of waves. There are two stages, since clang waits for all the loads that a branch may skip."""
    config = GemmConfig(64, 128, K_BYTES // problem.dtype.nbytes, stages=2, gated=problem.gated)
    if problem.m <= 16:
        return replace(config, tile_m=16, tile_n=64 * (1 + problem.gated)), (1, 4)
    # 128 by 128 fills gfx942's LDS, with no room for split-K's counter: so it is only for grids that are not split.
    large, wide = replace(config, tile_m=128), replace(config, tile_m=128, tile_n=256)
    if problem.m <= 64 or problem.ctas(large) <= problem.sms // 2:
        return config, (2, 2)
    wide_fits = wide.stages * (wide.tile_m + wide.tile_n) * K_BYTES <= lds_bytes
    if wide_fits and problem.dtype.bits == 16 and problem.n > 128 and problem.ctas(wide) >= problem.sms:
        return wide, (2, 4)
    return large, (2, 2)
