"""Prefill attention on Blackwell: `tcgen05` MMAs, with S, P and O in TMEM."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import tirx
from kernellib.attention.sm100_heuristics import STRIP, WG_M, Sm100Config
from kernellib.parts.attention.attention_pairs import PairPipeline, PairScheduler, arrive_in_first
from kernellib.parts.attention.attention_pipeline import AttentionPipeline
from kernellib.parts.attention.attention_scheduler import AttentionScheduler
from kernellib.parts.attention.block_lists import BlockLists
from kernellib.parts.attention.kv_loaders import DenseKV
from kernellib.parts.attention.masks import Scales, ScoreFunction, ScoreMod, UserData, Window
from kernellib.parts.attention.row_softmax import RowSoftmax, max_or_nan
from kernellib.parts.softmax import any_in_warp, rounded_terms
from tirx import cuda
from tirx import lang as T

_SLOTS = 2  # of S: one for each of two softmax warpgroups, or both for a lone one
# Of the warps that load, store or issue MMAs; of the correction warpgroup; of those of softmax; of a load warpgroup.
_REGISTERS = {False: (56, 56, 200, 0), True: (56, 40, 208, 0)}  # by whether over a strip's columns are polynomials
_REGISTERS_WITH_LOADS = {1: (80, 80, 232, 120), 2: (40, 32, 184, 40)}  # by the count of softmax warpgroups


class Tiles(NamedTuple):
    """The tiles in TMEM, and their barriers. All but `o_done` have one for each slot of S, and a phase for each use."""

    s: T.Tensor  # (slots, rows, tile_n). P overwrites the first columns of its S, and any residue the others
    o: T.Tensor  # (warpgroups, rows, dim_v)
    s_full: cuda.Barriers  # and the warpgroup's earlier MMAs are complete
    correction_full: cuda.Barriers
    pv_ready: cuda.Barriers  # O is rescaled, and P written but for its late strips
    p_full: cuda.Barriers | None  # those too
    pv_done: cuda.Barriers | None  # for a lone warpgroup, whose next S does not tell
    o_done: cuda.Barriers  # for each Q stage and warpgroup: the MMAs are complete, and 1 / row_sum is written
    corrections: T.Tensor  # shared: each row's factor for O, before each block but the first
    config: Sm100Config

    def turn(self, wg: T.Index, count: T.Index) -> tuple[T.Index, T.Index]:
        """The slot of a warpgroup's `count`-th block since the launch, and the parity of its phase."""
        return (wg, count & 1) if self.o.shape[0] > 1 else (count & 1, count >> 1 & 1)

    def p_terms(self, slot: T.Index, pipeline: AttentionPipeline) -> list[T.Tensor]:
        """P, and its residue if the PV MMA takes that too."""
        (_, rows, keys), terms = self.s.shape, 1 + pipeline.p_residue
        both = self.s[slot].reinterpret((rows, terms * keys), cuda.tmem_matrix(), pipeline.p_dtype)
        return [both[:, i * keys : (i + 1) * keys] for i in range(terms)]

    def done(self, q_stage: T.Index, wg: T.Index) -> cuda.Barrier:
        return self.o_done[q_stage * self.o.shape[0] + wg]

    def tell_mma_warp(self, barrier: cuda.Barrier) -> None:
        """A warpgroup arrives: each thread, or in a pair each warp."""
        (arrive_in_first if self.config.pair else cuda.Barrier.arrive)(barrier)


@tirx.kernel
def attention_sm100(
    q: T.Tensor, k: T.Tensor, v: T.Tensor, out: T.Tensor, lse: T.Tensor | None, starts_q: T.Tensor | None,
    kv_starts: T.Tensor | None, kv_ends: T.Tensor | None, query_start: T.Tensor | None, data: UserData,
    counter: T.Tensor, scale: T.f32, softcap: T.f32 | None, before: T.i32 | None, after: T.i32 | None,
    raster_group: T.i32, sinks: T.Tensor | None = None, block_lists: BlockLists | None = None,
    scales: Scales | None = None,
    *, config: Sm100Config, loader: type[DenseKV], dim_qk: int, dim_v: int, fold_scale: bool,
    score: ScoreFunction | None, mask: ScoreFunction | None,
) -> None:  # fmt: skip
    """Attention to keys that are not paged."""
    kv, window = loader(k, v, kv_starts, kv_ends), Window(before, after)
    tiling = config.tile_m, config.tile_n, WG_M
    arguments = q, starts_q, query_start, kv, window, *tiling, raster_group, counter, block_lists
    scheduler = (
        PairScheduler(*arguments).pair(config.pair == "heads") if config.pair else AttentionScheduler(*arguments)
    )
    kind = PairPipeline if config.pair else AttentionPipeline
    T.launch(scheduler.grid, 256 + config.tile_m, cluster=kind.ctas, overlap=True, barriers=False)
    stages = {"q_stages": config.q_stages, "kv_stages": config.kv_stages}
    pipeline = kind.allocate(scheduler, out, lse, dim_qk=dim_qk, dim_v=dim_v, **stages, kv_consumers=config.mma_warps)
    run_roles(pipeline, ScoreMod(scale, softcap, fold_scale, score, mask, data, sinks, scales), config)


@T.helper
def run_roles(pipeline: AttentionPipeline, score_mod: ScoreMod, config: Sm100Config) -> None:
    """Four warps that load, store and issue MMAs; a correction warpgroup; a softmax warpgroup for each 128 rows of a
    tile; and any more warps that load.
    """
    warpgroups, lone = config.tile_m // WG_M, config.tile_m == WG_M
    budgets = _REGISTERS_WITH_LOADS[warpgroups] if pipeline.load_warpgroup else _REGISTERS[config.polynomials > STRIP]
    few, for_correction, many, for_loads = budgets
    arrivals = 2 * WG_M // T.warp.threads if config.pair else WG_M  # of `tell_mma_warp`
    guards = (
        cuda.Barriers(_SLOTS, name="s_full"),
        cuda.Barriers(_SLOTS, WG_M, name="correction_full"),
        cuda.Barriers(_SLOTS, 2 * arrivals, name="pv_ready"),
        cuda.Barriers(_SLOTS, arrivals, name="p_full") if config.late_strips else None,
        cuda.Barriers(_SLOTS, name="pv_done") if lone else None,
        cuda.Barriers(config.q_stages * warpgroups, 1 + WG_M, name="o_done"),
        T.shared((_SLOTS, WG_M, 1), T.f32, name="corrections"),
    )
    cuda.publish_barriers()

    with cuda.tensor_memory(pair=bool(config.pair)) as tmem:
        s_tmem = tmem.tensor((_SLOTS, WG_M, config.tile_n), T.f32)
        o_tmem = tmem.tensor((warpgroups, WG_M, pipeline.dim_v), T.f32)
        tiles = Tiles(s_tmem, o_tmem, *guards, config)
        cuda.wait_for_previous_grid()
        cuda.start_next_grid()

        with T.role(range(4), registers=few):
            pipeline.load_and_store(spare=range(2 + config.mma_warps, 4), delay_v=lone)
            for i in range(config.mma_warps):
                with T.role(2 + i):
                    if not config.pair or T.cluster_rank() == 0:
                        served = range(i, warpgroups, config.mma_warps)
                        (MmaWarp.one_ahead if lone else MmaWarp.ping_pong)(MmaWarp(pipeline, tiles, served))
        with T.role(range(4, 8), registers=for_correction):
            correction_warpgroup(pipeline, tiles, STRIP if for_correction >= 48 else STRIP // 2)
        with T.role(range(8, 8 + 4 * warpgroups), registers=many) as softmax_warps:
            softmax_warpgroup(pipeline, tiles, score_mod, softmax_warps.warp_rank // 4)
        if pipeline.load_warpgroup:
            with T.role(range(8 + 4 * warpgroups, 12 + 4 * warpgroups), registers=for_loads) as load_warps:
                pipeline.load_warpgroup(load_warps, delay_v=lone)


class MmaWarp(NamedTuple):
    """Issues S = Q Kᵀ and O += P V, in an order that puts one S's softmax beside the other's MMAs."""

    pipeline: AttentionPipeline
    tiles: Tiles
    served: range  # the softmax warpgroups whose MMAs it issues

    @T.helper
    def ping_pong(self) -> None:
        """For two softmax warpgroups."""
        ring, count = self.pipeline.kv_pipeline, T.i32(0)
        for q_stage, tile in self._loaded_tiles():
            k_stage = ring.wait()
            for wg in self.served:
                self._qk(q_stage, wg, count, k_stage)
            for block in T.loop(tile.blocks, unroll=1):
                v_stage = ring.wait()
                for wg in self.served:
                    self._pv(wg, count, v_stage, accumulate=block > 0)
                    if block == tile.blocks - 1:
                        self._commit(self.tiles.done(q_stage, wg))
                    else:
                        if wg == self.served[0]:
                            k_stage = ring.wait()
                        self._qk(q_stage, wg, count + 1, k_stage)
                count += 1

    @T.helper
    def one_ahead(self) -> None:
        """For one. Each QK MMA comes before the last block's PV MMA, which with two Q stages may be another tile's."""
        ring, count = self.pipeline.kv_pipeline, T.i32(0)
        pending, accumulate, ends = T.bool(False), T.bool(False), T.i32(-1)  # the Q stage of the tile that it ends

        def finish_pending() -> None:
            if pending:
                self._pv(0, count - 1, ring.wait(), accumulate)
                if ends >= 0:
                    self._commit(self.tiles.done(T.assume(ends, at_least=0, at_most=self.tiles.config.q_stages - 1), 0))

        for q_stage, tile in self._loaded_tiles():
            for block in T.loop(tile.blocks, unroll=1):
                self._qk(q_stage, 0, count, ring.wait())
                finish_pending()
                pending, accumulate, ends = T.bool(True), block > 0, T.where(block == tile.blocks - 1, q_stage, -1)
                count += 1
            if self.tiles.config.q_stages == 1:
                finish_pending()
                pending = T.bool(False)
        if self.tiles.config.q_stages > 1:
            finish_pending()

    @T.helper
    def _loaded_tiles(self) -> Iterator[tuple[T.Index, Any]]:
        count = T.i32(0)
        for q_stage, tile in self.pipeline:
            if isinstance(self.pipeline, PairPipeline):
                self.pipeline.q_landed[q_stage].wait(count // self.tiles.config.q_stages & 1)
                count += 1
            yield q_stage, tile

    def _qk(self, q_stage: T.Index, wg: int, count: T.Index, k_stage: T.Index) -> None:
        pipeline, (slot, _) = self.pipeline, self.tiles.turn(wg, count)
        k = pipeline.kv_smem[T.assume(k_stage, at_least=0, at_most=pipeline.kv_pipeline.stages - 1)]
        self._gemm(self.tiles.s[slot], pipeline.q_smem[q_stage, wg], k.T, accumulate=False)
        self._commit(self.tiles.s_full[slot], *self._release(wg, k_stage))

    def _pv(self, wg: int, count: T.Index, v_stage: T.Index, accumulate: T.Value) -> None:
        tiles, (slot, parity) = self.tiles, self.tiles.turn(wg, count)
        (p, *residues), v = tiles.p_terms(slot, self.pipeline), self.pipeline.v(v_stage)
        early = p.shape[1] - tiles.config.late_strips * STRIP
        tiles.pv_ready[slot].wait(parity)
        self._gemm(tiles.o[wg], p[:, :early], v[:early], accumulate)
        if tiles.p_full is not None:
            tiles.p_full[slot].wait(parity)
            self._gemm(tiles.o[wg], p[:, early:], v[early:], accumulate=True)
        for residue in residues:
            self._gemm(tiles.o[wg], residue, v, accumulate=True)
        self._commit(*self._release(wg, v_stage), *([] if tiles.pv_done is None else [tiles.pv_done[slot]]))

    def _release(self, wg: int, stage: T.Index) -> list[cuda.Barrier]:
        """The barrier that frees a KV stage, if this warpgroup is this warp's last to use it."""
        return [self.pipeline.kv_pipeline.empty[stage]] if wg == self.served[-1] else []

    def _gemm(self, acc: T.Tensor, a: T.Tensor, b: T.Tensor, accumulate: T.Value | bool) -> None:
        T.gemm(acc, a, b, accumulate=accumulate, asynchronous=True, pair=bool(self.tiles.config.pair))

    @T.helper
    def _commit(self, *barriers: cuda.Barrier) -> None:
        if barriers and T.elect():
            for barrier in barriers:
                cuda.commit_gemm(barrier, multicast=0b11 if self.tiles.config.pair else None)


def _inverse_sums(pipeline: AttentionPipeline, q_stage: T.Index, wg: T.Index) -> T.Tensor:
    """Between the last QK MMA and the arrival of O, each row of a Q stage holds its own 1 / row_sum."""
    rows = pipeline.o_smem[q_stage, wg]
    return rows.reinterpret((WG_M, rows.shape[1] // 2), cuda.swizzled(), T.f32)[:, :1]


def _load_scores(s: T.Tensor, s_tmem: T.Tensor, with_max: bool) -> T.Tensor | None:
    """A strip at a time, since a wider load would tie more registers together. It may return each row's maximum."""
    maxima = [T.registers_like(s, shape=(WG_M, 1)) if with_max else None for _ in range(s.shape[1] // STRIP)]
    for i, row_max in enumerate(maxima):
        strips = (x.tile((WG_M, STRIP), (0, i)) for x in (s, s_tmem))
        T.copy(*strips, asynchronous=True, row_max=row_max)
    cuda.wait_tmem_loads()
    return functools.reduce(functools.partial(T.map, max_or_nan), maxima) if with_max else None


@T.helper
def softmax_warpgroup(pipeline: AttentionPipeline, tiles: Tiles, score_mod: ScoreMod, wg: T.Index) -> None:
    """Turns each S into P, and tells the correction warpgroup what to multiply O by."""
    scheduler, config, count = pipeline.scheduler, tiles.config, T.i32(0)
    s, strips = T.registers(tiles.s.shape[1:], T.f32, cuda.row_per_thread), config.tile_n // STRIP
    cramped = pipeline.load_warpgroup and config.tile_m > WG_M  # for registers
    # A mask only lowers scores, so the maximum that comes with the load bounds them.
    bounded = T.target().has("tcgen05.ld.red") and score_mod.fold_scale and score_mod.softcap is None
    early = strips - config.late_strips

    def make_p(slot: T.Index, parity: T.Index, which: range, ready: cuda.Barrier) -> None:
        terms = tiles.p_terms(slot, pipeline)
        for i in which:
            if i == which[0] or cramped:
                # It returns at once, but ends a basic block. In one block ptxas does all the exponentials first, which
                # delays the arrivals, and takes more registers than a load warpgroup leaves.
                tiles.s_full[slot].wait(parity)
            strip = s.tile((WG_M, STRIP), (0, i))
            # The first strip has no polynomials: while all of S is live, their constants would spill.
            softmax.update_strip(strip, (config.polynomials // 2 + i - 1) // (strips - 1) * 2 if i else 0)
            for p, term in zip(terms, rounded_terms(strip, pipeline.p_dtype, pipeline.p_residue), strict=True):
                T.copy(p.tile(strip.shape, (0, i)), term, asynchronous=True)
        cuda.wait_tmem_stores()
        tiles.tell_mma_warp(ready)

    for q_stage, tile in pipeline:
        softmax = RowSoftmax.rounded_to(pipeline.p_dtype, s, scheduler.softmax_scale(score_mod, tile))
        for block in T.loop(tile.blocks, unroll=1):
            found, (slot, parity) = scheduler.look_up(tile, block), tiles.turn(wg, count)
            tiles.s_full[slot].wait(parity)
            bound = _load_scores(s, tiles.s[slot], bounded)
            scheduler.mask_scores(s, score_mod, tile, wg, found)
            softmax.update_max(s, bound)
            if block > 0:
                T.copy(tiles.corrections[slot], softmax.correction)
            tiles.correction_full[slot].arrive()
            make_p(slot, parity, range(early), tiles.pv_ready[slot])
            if tiles.p_full is not None:
                make_p(slot, parity, range(early, strips), tiles.p_full[slot])
            count += 1
        inverse_sum, lse = scheduler.finish(softmax, score_mod, tile, wg)
        T.copy(_inverse_sums(pipeline, q_stage, wg), inverse_sum)
        tiles.done(q_stage, wg).arrive()
        pipeline.store_lse(tile, wg, lse)


@T.helper
def correction_warpgroup(pipeline: AttentionPipeline, tiles: Tiles, strip: int) -> None:
    """Rescales O when a `row_max` has risen, and at the end of a tile divides it by `row_sum`."""
    (warpgroups, _, dim_v), count, tile_count = tiles.o.shape, T.i32(0), T.i32(0)
    factor = T.registers((WG_M, 1), T.f32, cuda.row_per_thread)
    o = T.registers((WG_M, math.gcd(dim_v, strip)), T.f32, cuda.row_per_thread)
    for q_stage, tile in pipeline:
        for block in T.loop(tile.blocks, unroll=1):
            for wg in range(warpgroups):
                slot, parity = tiles.turn(wg, count)
                tiles.correction_full[slot].wait(parity)
                if block > 0:
                    T.copy(factor, tiles.corrections[slot])
                    if any_in_warp(T.map(lambda x: x != 1, factor)):
                        if tiles.pv_done is not None:
                            last_slot, last_parity = tiles.turn(wg, count - 1)
                            tiles.pv_done[last_slot].wait(last_parity)
                        for i in T.loop(dim_v // o.shape[1], unroll=1):
                            T.copy(o, tiles.o[wg].tile(o.shape, (0, i)))
                            T.map(operator.mul, o, factor, out=o, rule="f32x2")
                            T.copy(tiles.o[wg].tile(o.shape, (0, i)), o, asynchronous=True)
                        cuda.wait_tmem_stores()
                tiles.tell_mma_warp(tiles.pv_ready[slot])
            count += 1
        for wg in range(warpgroups):
            tiles.done(q_stage, wg).wait(tile_count // tiles.config.q_stages & 1)
            T.copy(factor, _inverse_sums(pipeline, q_stage, wg))
            for i in T.loop(dim_v // o.shape[1], unroll=1):
                T.copy(o, tiles.o[wg].tile(o.shape, (0, i)))
                pipeline.stage_o(q_stage, wg, o, factor, i)
            pipeline.commit_o(q_stage)
        tile_count += 1
