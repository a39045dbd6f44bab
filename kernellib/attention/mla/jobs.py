"""What all of MLA's kernels share: a CTA's jobs, its tile's rows, and where their results go."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kernellib.attention.mla.heuristics import GROUP
from kernellib.attention.mla.results import Results, slot_of
from kernellib.parts.attention.cache_scale import CacheScale
from kernellib.parts.attention.kv_loaders import KVRange
from kernellib.parts.attention.masks import Window
from kernellib.parts.attention.paged_rows import RowTable
from kernellib.parts.attention.split_kv import SplitKVScheduler
from kernellib.parts.softmax import LOG2_E, OnlineSoftmax
from tirx import lang as T


class Problem(NamedTuple):
    q: T.Tensor  # (batch, new, heads, dim)
    cache: T.Tensor  # (pages, page_size, dim)
    table: T.Tensor
    lengths: T.Tensor
    scales: T.Tensor | None  # (1,): the factor of an FP8 cache's scale that is on the device


class Job(NamedTuple):
    """This CTA's blocks of one sequence. There is at least one, and all of it may be masked."""

    sequence: T.Index
    length: T.Index
    start: T.Index
    blocks: T.Index
    slot: T.Index  # of the partial result, or −1 if the job has the whole sequence


class MlaJobs:
    """The grid is (tiles, splits). A tile's rows are the new tokens times the heads, padded to whole groups of 8."""

    def __init__(
        self, problem: Problem, results: Results, scale: T.Value, cache_scale: T.Value, tile_m: int, tile_n: int,
        value_dim: int,
    ) -> None:  # fmt: skip
        self.problem, self.results, self.tile_m, self.value_dim = problem, results, tile_m, value_dim
        self._scale, self._cache_scale = scale, CacheScale(cache_scale, problem.scales)
        page_size = T.assume(problem.cache.shape[1], at_least=1)
        self.pages = RowTable(problem.table, problem.lengths, page_size, tile_n=tile_n)

    def token_and_head(self, row: T.Index) -> tuple[T.Index, T.Index]:
        padded = T.assume(T.ceildiv(self.problem.q.shape[2], GROUP), at_least=1) * GROUP
        return divmod(T.assume(T.cta_id(0) * self.tile_m + row, at_least=0), padded)

    @T.helper
    def schedule(self, gap: int) -> Iterator[tuple[Job, KVRange]]:
        """For whole warps, the first among them: this CTA's jobs. It lists the sequences that need a merge."""
        split, splits, merges = T.cta_id(1), T.cta_count(1), self.results.merges
        batch, new = self.problem.q.shape[:2]
        scheduler = SplitKVScheduler(self.pages, Window(None, 0), new, splits, splits, gap, whole=merges is None)
        by_sequence = batch <= splits
        lists_merges = (T.cta_id(0) == 0) & (T.thread_id() == 0)
        if merges is not None and lists_merges & ~by_sequence:
            merges[split, 2] = 0
        for keys, first, last in scheduler.ranges(split):
            if merges is not None and lists_merges & (split == first):
                for i, field in enumerate((keys.sequence, first, last - first + 1)):
                    merges[T.where(by_sequence, keys.sequence, split), i] = field
            blocks, slot = T.maximum(keys.stop - keys.start, 1), T.where(first == last, -1, slot_of(split, first))
            yield Job(keys.sequence, keys.length, keys.start, blocks, slot), keys._replace(stop=keys.start + blocks)

    def softmax_scale(self) -> T.Value:
        return self._scale * LOG2_E * self._cache_scale.of(0)

    def keys_seen(self, row: T.Index, valid: T.Index) -> T.Index:
        """By a row of the tile, of a block from whose start the sequence has `valid` keys."""
        return T.minimum(valid - self.problem.q.shape[1] + 1 + self.token_and_head(row)[0], valid)

    def finish(self, softmax: OnlineSoftmax, job: Job, first_row: T.Index, stores: T.Value | bool = True) -> T.Tensor:
        """`store_stats` for a warp that holds 16 rows from `first_row` on, as an MMA's accumulator does."""
        row_sum = softmax.row_sum()
        softmax.reduce_row_sum()
        rows = [first_row + i * GROUP + T.lane_id() // 4 for i in range(2)]
        return self.store_stats(softmax, row_sum, job, rows, (T.lane_id() % 4 == 0) & stores)

    @T.helper
    def store_stats(
        self, softmax: OnlineSoftmax, row_sum: T.Tensor, job: Job, rows: list[T.Value], stores: T.Value
    ) -> T.Tensor:
        """Stores what the softmax knows of each row, and returns the rows' factor for the output.

        This thread holds `rows` of the tile, and is the one that `stores` them or not.
        """
        _, lse, partials, _ = self.results
        inverse, row_lse = softmax.finish()
        factor, stats = inverse * self._cache_scale.of(0), (softmax.row_max * softmax.scale, row_sum)
        for i, row in enumerate(rows):
            token, head = self.token_and_head(row)
            if (token < self.problem.q.shape[1]) & (head < self.problem.q.shape[2]) & stores:
                if partials is not None and job.slot >= 0:
                    for column, stat in enumerate(stats, self.value_dim):
                        partials[job.slot, token, head, column] = stat.local[i]
                elif lse is not None:
                    lse[job.sequence, head, token] = row_lse.local[i]
        return factor

    def groups_of(self, array: T.Tensor, index: T.Index, first_row: T.Index, width: int) -> list[T.Tensor]:
        """The tile's two groups from `first_row` on, in `array[index]`: Q, the output or a partial result."""
        rows = array[index].strided((*array.shape[1:3], width), array.strides[1:])
        places = [self.token_and_head(first_row + row) for row in (0, GROUP)]
        return [rows[token].window((GROUP, width), (head, 0)) for token, head in places]
