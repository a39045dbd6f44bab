"""What MLA's kernels for Hopper and Blackwell share: the load warps, the softmax and the stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kernellib.attention.mla.heuristics import GROUP, P_STAGES, TILE_M, MlaConfig
from kernellib.attention.mla.jobs import Job, MlaJobs, Problem
from kernellib.attention.mla.loaders import LatentLoader, Ring
from kernellib.attention.mla.results import Results
from kernellib.parts.attention.masks import mask_from
from kernellib.parts.attention.paged_rows import RowTable
from kernellib.parts.softmax import OnlineSoftmax
from tirx import cuda
from tirx import lang as T
from tirx.layout import Iter, TileLayout

WARP_M = 16  # a warp's rows of a tile
_JOB_STAGES = 2
_STORE_N = 32  # columns that a quad stores together, as 16 bytes each
_WIDE_ROWS = TileLayout((Iter(2, 8, "reg"), Iter(8, 4, "lane"), Iter(4, 1, "lane"), Iter(8, 1, "reg")))


class MlaPipeline(MlaJobs):
    """The load warps find the jobs, and announce them to the others.

    For each job the ring carries the tile of Q, and then the blocks. So the next Q is loaded ahead like any block,
    and costs no shared memory once it has moved to registers or TMEM.
    """

    def __init__(
        self, problem: Problem, results: Results, scale: T.Value, cache_scale: T.Value, config: MlaConfig,
        loader: Any, dim: int, value_dim: int, *, releases: int, job_warps: int,
    ) -> None:  # fmt: skip
        """`releases` arrivals from each CTA free a stage, and `job_warps` warps loop over the jobs."""
        super().__init__(problem, results, scale, cache_scale, TILE_M, config.tile_n, value_dim)
        self.config, self._releases = config, releases
        self.dtype, self.q_stages = problem.q.dtype, TILE_M // config.tile_n
        self._allocate(loader, self.pages, dim, releases)
        self._job_smem = T.shared((_JOB_STAGES, len(Job._fields)), T.i32, name="job_smem")
        self._jobs = cuda.Pipeline(_JOB_STAGES, consumers=job_warps, name="jobs")

    def _allocate(self, loader: type[LatentLoader], pages: RowTable, dim: int, releases: int) -> None:
        config = self.config
        self.ring = Ring.allocate(config, dim, self.dtype, loader.arrivals * config.cluster, releases * config.cluster)
        self.loader = loader(self.problem.cache, pages, self.ring, config)
        self.p_smem = T.shared((P_STAGES, TILE_M, config.tile_n), self.dtype, cuda.swizzled(), name="p_smem")

    # The load warps

    @T.helper
    def load_warps(self) -> None:
        for job, keys in self.schedule(self.config.gap):
            self._announce(job)
            self._load_q(keys.sequence)
            self.loader.load(keys)
        self._announce(Job(0, 0, 0, 0, 0))
        if self.config.cluster > 1:
            self.ring.pipeline.drain()

    @T.helper
    def _announce(self, job: Job) -> None:
        if T.thread_id() == 0:
            stage = self._jobs.acquire()
            for i, field in enumerate(job):
                self._job_smem[stage, i] = T.i32(field)
            self._jobs.full[stage].arrive()

    @T.helper
    def _load_q(self, sequence: T.Index) -> None:
        ring, groups = self.ring, self.config.tile_n // GROUP
        for part in T.loop(self.q_stages, unroll=1):
            stage = ring.pipeline.acquire()
            full, group = ring.pipeline.full[stage], T.thread_id() % groups
            if T.thread_id() == 0:
                full.arrive(expect=ring.blocks[stage].nbytes)
            elif self.loader.arrivals > 1:
                full.arrive()
            elif self.config.cluster > 1 and T.thread_id() == 1:
                # As a multicast does, this keeps the other CTA from freeing the stage before this one has taken it.
                full.in_cta(T.cluster_rank() ^ 1).arrive()
            if T.thread_id() < groups:
                token, head = self.token_and_head((part * groups + group) * GROUP)
                box = ring.box_of(self.problem.q, (sequence, token), head)
                T.copy(ring.boxes[stage, group], box, barrier=full, scope=T.thread)

    # Every other warp

    @T.helper
    def __iter__(self) -> Iterator[Job]:
        """This CTA's jobs. Whole warps loop together."""
        while True:
            stage = self._jobs.wait()
            # Taken from one lane, the fields are known to be uniform, and so are the loops that they bound.
            job = Job(*(T.shuffle(self._job_smem[stage, i], 0) for i in range(len(Job._fields))))
            if T.elect():
                self._jobs.empty[stage].arrive()
            if job.blocks == 0:
                break
            yield job

    def wait_block(self) -> T.Index:
        """The stage of the next block, once an MMA may read it."""
        stage = self.ring.pipeline.wait()
        if self.loader.needs_proxy_fence:
            cuda.fence_proxy()
        return stage

    @T.helper
    def release(self, stage: T.Index, count: int = 1) -> None:
        """A warpgroup arrives `count` times in each CTA of the cluster."""
        empty, cluster = self.ring.pipeline.empty[stage], self.config.cluster
        if T.warpgroup.rank < count * cluster:
            (empty.in_cta(T.warpgroup.rank % cluster) if cluster > 1 else empty).arrive()

    # The softmax warpgroup, whose tiles are laid out as `cuda.accumulator`

    @T.helper
    def q_rows(self) -> Iterator[T.Tensor]:
        """Yields this warp's rows of the job's Q, once, and then frees their stages."""
        stages = [self.ring.pipeline.wait() for _ in range(self.q_stages)]
        part, rows = divmod(T.warpgroup.warp_rank, self.config.tile_n // WARP_M)
        own = T.assume(T.where(part == 0, stages[0], stages[-1]), at_least=0, at_most=self.config.stages - 1)
        yield self.ring.blocks[own].tile((WARP_M, self.ring.blocks.shape[2]), (rows, 0))
        T.sync(T.warpgroup)
        for stage in stages:
            self.release(stage, self._releases)

    def softmax(self, s: T.Tensor) -> OnlineSoftmax:
        return OnlineSoftmax(s, self.softmax_scale())

    @T.helper
    def mask(self, s: T.Tensor, job: Job, block: T.Index, stage: T.Index) -> None:
        """After the QK MMA of the job's `block`-th block: hides the keys that a row does not see, in S and in V."""
        new, tile_n = self.problem.q.shape[1], self.config.tile_n
        valid = job.length - (job.start + block) * tile_n
        if valid < tile_n + new - 1:
            mask_from(s, lambda row: self.keys_seen(row, valid))
            if self.loader.loads_unused_rows and valid < tile_n:  # they may be NaN, which a P of 0 would not hide
                T.sync(T.warpgroup)
                row, vector = divmod(T.warpgroup.rank, T.warpgroup.threads // GROUP)
                if row >= valid % GROUP:
                    values = self.ring.blocks[
                        stage, T.assume(valid // GROUP * GROUP + row, at_least=0, at_most=tile_n - 1)
                    ]
                    for i in range(self.value_dim // 128):
                        T.fill(values.tile((8,), (16 * i + vector,)), 0, scope=T.thread)

    def stage_p(self, stage: T.Index, s: T.Tensor) -> None:
        T.copy(self.p_smem[stage], s.to(self.dtype))
        cuda.fence_proxy()

    # The warpgroups that hold O

    @T.helper
    def store(self, job: Job, o: T.Tensor, factor: T.Tensor, column: T.Index, first_row: T.Index | None = None) -> None:
        """Stores `o`, the columns from `column` on: as a partial result, or times `factor` as the output.

        This warp's rows of `o` are those of the tile from `first_row` on: by default, the same ones.
        """
        out, _, partials, _ = self.results
        own = o.reinterpret((WARP_M, o.shape[1]), cuda.warp_accumulator)
        first_row = T.warpgroup.warp_rank * WARP_M if first_row is None else first_row

        def targets(array: T.Tensor, index: T.Index) -> list[T.Tensor]:
            groups = self.groups_of(array, index, first_row, self.value_dim)
            return [group.window((GROUP, o.shape[1]), (0, column)) for group in groups]

        if partials is not None and job.slot >= 0:
            for i, target in enumerate(targets(partials, job.slot)):
                T.copy(target, own.tile(target.shape, (i, 0)))
        else:
            rows = targets(out, job.sequence)
            for j in range(o.shape[1] // _STORE_N):
                rounded = T.map(lambda x, f: (x * f).to(out.dtype), o.tile((TILE_M, _STORE_N), (0, j)), factor)
                wide = T.registers((WARP_M, _STORE_N), out.dtype, _WIDE_ROWS)
                T.copy(wide, rounded.reinterpret(wide.shape, cuda.warp_accumulator))
                for i, target in enumerate(rows):
                    T.copy(target.tile((GROUP, _STORE_N), (0, j)), wide.tile((GROUP, _STORE_N), (i, 0)))
