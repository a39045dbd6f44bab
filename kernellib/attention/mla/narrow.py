"""MLA decoding of few heads from an FP8 cache, by `mma.sync`.

The other kernels pad the heads to 64 rows, and widen each block through shared memory. Here a tile has 16 rows, and the
codes are widened in registers. One warp could hold neither Q nor O, so each of four takes a quarter of the features of
K and of V. They add up their parts of S through shared memory, and all run the same softmax.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tirx
from kernellib.attention.mla.heuristics import GROUP, NARROW_M, NarrowConfig
from kernellib.attention.mla.jobs import Job, MlaJobs, Problem
from kernellib.attention.mla.results import Results
from kernellib.parts.attention.kv_loaders import KVRange
from kernellib.parts.attention.masks import mask_from
from kernellib.parts.attention.warp_attention import Fp8WarpAttention
from kernellib.parts.softmax import OnlineSoftmax
from tirx import cuda
from tirx import lang as T
from tirx.layout import Iter, TileLayout

_TILE_N, _WARPS = 32, 4
_PADDING = 16  # bytes after each key in shared memory, which spare `ldmatrix` any bank conflict
_VECTOR_BYTES = 16
_WORDS = 4  # of S, that a lane exchanges at a time


@tirx.kernel
def mla_narrow(
    problem: Problem, results: Results, scale: T.f32, cache_scale: T.f32, tiles: T.i32, splits: T.i32,
    *, config: NarrowConfig, dim: int, value_dim: int,
) -> None:  # fmt: skip
    """Every warp loads, multiplies and stores. An SM's other CTAs run while this one waits."""
    T.launch((tiles, splits), 32 * _WARPS, overlap=True, barriers=False)
    jobs = MlaJobs(problem, results, scale, cache_scale, NARROW_M, _TILE_N, value_dim)
    ring, warp = CodeRing(jobs, config.stages, dim), T.warp_id()
    parts = T.shared((2, _WARPS, NARROW_M * _TILE_N // (32 * _WORDS), 32, _WORDS), T.f32)
    features, columns = dim // _WARPS, value_dim // _WARPS
    cuda.wait_for_previous_grid()
    cuda.start_next_grid()

    for job, keys in jobs.schedule(config.gap):
        q = ring.start(keys).tile((NARROW_M, features), (0, warp))
        mma = Fp8WarpAttention(q, block=(_TILE_N, columns))
        softmax = OnlineSoftmax(mma.s, jobs.softmax_scale())
        for block, codes, sync in ring.blocks(keys):
            mma.multiply_keys(codes.tile((_TILE_N, features), (0, warp)))
            _add_across_warps(mma.s, parts[block & 1], sync)
            valid = job.length - block * _TILE_N
            if valid < _TILE_N + problem.q.shape[1] - 1:
                mask_from(mma.s, lambda row, valid=valid: jobs.keys_seen(row, valid))  # type: ignore[misc]
            softmax.update(mma.s)
            softmax.rescale(mma.o)
            mma.multiply_values(codes.tile((_TILE_N, columns), (0, warp)))
        _store(jobs, job, mma.output(), jobs.finish(softmax, job, 0, stores=warp == 0))


class CodeRing:
    """Stages of FP8 blocks, which the whole CTA fills by `cp.async`. Four lanes share a row, and look up its page."""

    def __init__(self, jobs: MlaJobs, stages: int, dim: int) -> None:
        self._jobs, pitch = jobs, dim + _PADDING
        layout = TileLayout((Iter(stages * _TILE_N, pitch), Iter(dim, 1)))
        self._stages = T.shared((stages, _TILE_N, dim), jobs.problem.cache.dtype, layout, name="ring")
        quad, self._lane = divmod(T.thread_id(), 4)
        self._row = quad // 8 * 8 + quad % 2 * 4 + quad % 8 // 2  # rows four apart lie in other banks
        self._next_page = T.Cell(0, "next_page")

    def start(self, keys: KVRange) -> T.Tensor:
        """Fills the stages, and returns the tile of Q. That is in the last one, until the first block's `sync`."""
        depth, _, dim = self._stages.shape
        q, pitch = self._jobs.problem.q, dim + _PADDING // 2
        tile = self._stages[depth - 1].reinterpret(
            (NARROW_M, dim), TileLayout((Iter(NARROW_M, pitch), Iter(dim, 1))), q.dtype
        )
        pages = [self._page(keys, keys.start + i) for i in range(depth)]
        self._next_page.value = pages[-1]
        T.sync()
        groups = self._jobs.groups_of(q, keys.sequence, 0, dim)
        for i, group in enumerate(groups):
            T.copy(tile.tile(group.shape, (i, 0)), group, asynchronous=True)
        for i in range(depth - 1):
            self._load(i, keys.start + i, pages[i])
        T.wait_copies(depth - 2)
        T.sync()
        return tile

    @T.helper
    def blocks(self, keys: KVRange) -> Iterator[tuple[T.Index, T.Tensor, Callable[[], None]]]:
        """Each block's number, its codes, and a barrier of the CTA that the caller passes once."""
        last = len(self._stages) - 1
        stage, free = T.i32(0), T.i32(last)
        for block in T.loop(keys.start, keys.stop, unroll=1):

            def sync(block: T.Index = block, free: T.Index = free) -> None:
                T.wait_copies(last - 2)
                T.sync()  # the next block has come, and the previous one's stage is free
                page, self._next_page.value = self._next_page.value, self._page(keys, block + last + 1)
                self._load(T.assume(free, at_least=0, at_most=last), block + last, page)

            yield block, self._stages[T.assume(stage, at_least=0, at_most=last)], sync
            stage, free = (0 if stage == last else stage + 1), stage
        T.wait_copies()

    def _page(self, keys: KVRange, block: T.Index) -> T.Index:
        return self._jobs.pages.page_of_row(keys, block, self._row)

    def _load(self, stage: T.Index, block: T.Index, page: T.Index) -> None:
        """A page that the cache does not have gives zeros, and so do the rows past the job's end."""
        cache, shape = self._jobs.problem.cache, (self._stages.shape[2] // (4 * _VECTOR_BYTES), 4, _VECTOR_BYTES)
        vectors = cache.strided((*cache.shape[:2], *shape), (*cache.strides[:2], 4 * _VECTOR_BYTES, _VECTOR_BYTES, 1))
        row = self._jobs.pages.locate(block, self._row)[1]
        for target, source in zip(self._stages[stage, self._row].reshape(*shape), vectors[page, row], strict=True):
            T.copy(target[self._lane], source[self._lane], asynchronous=True, scope=T.thread)
        T.commit_copies()


def _add_across_warps(s: T.Tensor, parts: T.Tensor, sync: Callable[[], None]) -> None:
    """By pairs and then pairs of pairs, so that every warp gets the same bits."""
    own, warp = s.local.reshape(parts.shape[1], _WORDS), T.warp_id()
    T.copy(parts[warp, :, T.lane_id()], own, scope=T.thread)
    sync()
    others = [T.registers(own.shape, T.f32) for _ in range(1, _WARPS)]
    for distance, other in enumerate(others, 1):
        T.copy(other, parts[warp ^ distance, :, T.lane_id()], scope=T.thread)
    T.map(lambda a, b, c, d: (a + b) + (c + d), own, *others, out=own)


@T.helper
def _store(jobs: MlaJobs, job: Job, o: T.Tensor, factor: T.Tensor) -> None:
    """This warp's columns: as a partial result, or times `factor` as the output."""
    out, _, partials, _ = jobs.results

    def store(array: T.Tensor, index: T.Index, values: T.Tensor) -> None:
        for i, group in enumerate(jobs.groups_of(array, index, 0, jobs.value_dim)):
            shape = GROUP, o.shape[1]
            T.copy(group.tile(shape, (0, T.warp_id())), values.tile(shape, (i, 0)))

    if partials is not None and job.slot >= 0:
        store(partials, job.slot, o)
    else:
        store(out, job.sequence, (o * factor).to(out.dtype))
