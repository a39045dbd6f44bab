"""Rings of stages that the whole CTA fills and reads, for the main loops of `mma.sync` and MFMA."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernellib.parts.gemm.tiling import Tile
from tirx import cuda
from tirx import lang as T

_PIECE_BYTES = 64  # that a thread copies between two steps of MMAs

Call = Callable[[], None]


class Feed(NamedTuple):
    """Rows of a global matrix, which go to shared memory a K-tile at a time."""

    stages: T.Tensor  # shared (stages, rows, depth)
    matrix: T.Tensor  # global (any rows, K)
    row: T.Index = 0  # the first
    indices: T.Tensor | None = None  # or each of them, in registers. One that is out of range reads zeros

    @classmethod
    def of_rows(cls, stages: T.Tensor, matrix: T.Tensor, tile: Tile, sources: T.Tensor | None) -> Feed:
        """A grouped tile's own rows, which with `sources` are gathered. The rest of a stage is zeros."""
        if sources is None:
            return cls(stages, matrix[: tile.row + tile.rows], tile.row)
        vector = math.gcd(stages.shape[2], matrix.vector_limit(1))
        dealt = T.registers(stages.shape[1:], stages.dtype, T.spread(vector=vector, dim=1))
        indices = T.registers_like(dealt, T.i32, shape=(stages.shape[1], 1), name="sources")
        T.copy(indices, sources[: tile.row + tile.rows, None].window(indices.shape, (tile.row, 0)), padding=-1)
        return cls(stages, matrix, indices=indices)

    def start(self, k: T.Index, stage: T.Index, **options: Any) -> None:
        target, depth = self.stages[stage], self.stages.shape[2]
        if self.indices is None:
            T.copy(target, self.matrix.window(target.shape, (self.row, k * depth)), **options)
        else:
            T.gather(target, self.matrix[:, k * depth : k * depth + depth], self.indices, **options)

    def pieces(self, k: T.Index, stage: T.Index) -> list[Call]:
        """`start` as several calls, each for whole rows of memory."""
        if self.indices is not None:
            return [functools.partial(self.start, k, stage, asynchronous=True)]
        target, dim = self.stages[stage], int(self.stages.unit_dim == 1)
        source = self.matrix.window(target.shape, (self.row, k * target.shape[1]))
        count = math.gcd(target.shape[dim] // 8, max(target.nbytes // (_PIECE_BYTES * T.cta.threads), 1))
        shape = [extent // count if each == dim else extent for each, extent in enumerate(target.shape)]
        pairs = ([x.tile(shape, (0, i) if dim else (i, 0)) for x in (target, source)] for i in range(count))
        return [functools.partial(T.copy, *pair, asynchronous=True) for pair in pairs]


class CopyRing:
    """Every thread copies its share of a tile's feeds. `for k, stage in ring` loops over the K-tiles."""

    def __init__(self, tile: Tile, feeds: Sequence[Feed]) -> None:
        self.tile, self.feeds, self.stages = tile, feeds, feeds[0].stages.shape[0]

    @T.helper
    def __iter__(self) -> Iterator[tuple[T.Value, T.Value]]:
        for k, now, free in self._turns():
            self._acquire(free)
            self._load(k + (self.stages - 1), free)
            yield k, now
            self._release(now)

    @T.helper
    def in_steps(self, steps: int) -> Iterator[tuple[T.Value, list[list[Call]]]]:
        """Loops over the full stages, each with the calls to make after each step's reads. They refill the ring."""
        for k, now, free in self._turns():
            pieces, copying = self._pieces(k + (self.stages - 1), free), self._copying_steps(steps)
            calls: list[list[Call]] = [[] for _ in range(steps)]
            calls[copying[0]].append(functools.partial(self._acquire, free))
            for number, piece in enumerate(pieces):
                calls[copying[number * len(copying) // len(pieces)]].append(piece)
            calls[-1].insert(0, functools.partial(self._release, now))
            yield now, calls
        self._drain()

    @T.helper
    def _turns(self) -> Iterator[tuple[T.Value, T.Value, T.Value]]:
        tile, last = self.tile, self.stages - 1
        for ahead in T.loop(last, unroll=1):
            self._load(tile.k_start + ahead, ahead)
        stage, free = T.i32(0), T.i32(last)
        for k in T.loop(tile.k_start, tile.k_stop, unroll=1):
            now = T.assume(stage, at_least=0, at_most=last)
            self._wait(now)
            yield k, now, T.assume(free, at_least=0, at_most=last)
            stage, free = (0 if stage == last else stage + 1), stage

    @T.helper
    def _load(self, k: T.Index, stage: T.Index) -> None:
        if k < self.tile.k_stop:
            for feed in self.feeds:
                feed.start(k, stage, asynchronous=True)
        T.commit_copies()

    def _pieces(self, k: T.Index, stage: T.Index) -> list[Call]:
        """Past the last K-tile they copy zeros, so no branch parts them from the MMAs."""
        feeds, tile = self.feeds, self.tile
        if isinstance(tile.k_start, T.Value) and tile.k_start.facts.high > 0:  # what follows is another split's
            feeds = [feed._replace(matrix=feed.matrix[:, : tile.k_stop * feed.stages.shape[2]]) for feed in feeds]
        *others, last = (piece for feed in feeds for piece in feed.pieces(k, stage))

        def commit() -> None:
            last()
            T.commit_copies()

        return [*others, commit]

    def _copying_steps(self, steps: int) -> range:
        return range(steps if self.stages > 2 else steps // 2)  # with two stages, the copies are due at the barrier

    def _wait(self, stage: T.Index) -> None:
        T.wait_copies(pending=self.stages - 2)
        T.sync()  # this K-tile has come, and the previous one's stage is free

    def _acquire(self, stage: T.Index) -> None:
        pass

    def _release(self, stage: T.Index) -> None:
        pass

    def _drain(self) -> None:
        T.wait_copies()


class TmaRing(CopyRing):
    """One thread loads by TMA. It serves one tile, and cannot gather.

    The warps wait for a stage's mbarriers and not for each other, so one's MMAs fill the other's stalls.
    """

    def __init__(self, tile: Tile, feeds: Sequence[Feed]) -> None:
        super().__init__(tile, feeds)
        self.full = cuda.Barriers(self.stages, 1, name="full")
        self.empty = cuda.Barriers(self.stages, T.cta.threads // T.warp.threads, name="empty")
        self._parity, self._previous_parity = T.Cell(0, "parity"), T.Cell(1, "previous_parity")
        cuda.publish_barriers()

    @T.helper
    def _turns(self) -> Iterator[tuple[T.Value, T.Value, T.Value]]:
        for k, now, free in super()._turns():
            yield k, now, free
            self._previous_parity.value = self._parity.value
            self._parity.value ^= T.i32(now == self.stages - 1)

    @T.helper
    def _load(self, k: T.Index, stage: T.Index) -> None:
        if k < self.tile.k_stop and T.elect(T.cta):
            self.full[stage].arrive(expect=sum(feed.stages[stage].nbytes for feed in self.feeds))
            for feed in self.feeds:
                feed.start(k, stage, barrier=self.full[stage], scope=T.thread)

    def _pieces(self, k: T.Index, stage: T.Index) -> list[Call]:
        return [functools.partial(self._load, k, stage)]

    def _copying_steps(self, steps: int) -> range:
        return range(1, 2)  # by then the slowest warp has left the previous stage

    def _wait(self, stage: T.Index) -> None:
        self.full[stage].wait(self._parity.value)

    @T.helper
    def _acquire(self, stage: T.Index) -> None:
        if T.warp_id() == 0:
            self.empty[stage].wait(self._previous_parity.value)

    @T.helper
    def _release(self, stage: T.Index) -> None:
        cuda.fence_proxy()  # or TMA could overtake this stage's `ldmatrix`
        T.sync(T.warp)
        if T.lane_id() == 0:
            self.empty[stage].arrive()

    def _drain(self) -> None:
        pass


def in_whole_vectors(x: T.Tensor) -> T.Tensor:
    """`x`, with the promise that its contiguous extent is a multiple of 16 bytes. A mask is then one predicate."""
    vector = 16 // x.dtype.nbytes
    shape = [T.assume(extent, multiple_of=vector if dim == x.unit_dim else 1) for dim, extent in enumerate(x.shape)]
    return x.strided(shape, x.strides)
