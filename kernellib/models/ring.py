"""The ring through which all weights and keys stream, and the GEMMs of a few tokens that empty it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernellib.models.schedule import Deal, chosen
from tirx import cuda
from tirx import lang as T
from tirx.layout import TileLayout

WARPS = 8  # that compute
TILE_N = 16  # a job's rows of a matrix: the M of one MMA
STRIP = 64  # a warp's columns of a stage
TILE_K = WARPS * STRIP
STAGE_ELEMENTS = TILE_N * TILE_K
PARTIAL_PITCH = TILE_N + 4  # spreads an accumulator's stores over all banks


def compute_warp() -> T.Index:
    return T.assume(T.warp_id(), at_most=WARPS - 1)


class Ring:
    """Stages of 16 KB. One thread fills them in the order of their use, and every compute warp reads each."""

    def __init__(self, stages: int, in_flight: int, dtype: T.DType) -> None:
        self.stages = T.shared((stages, WARPS, TILE_N, STRIP), dtype, cuda.swizzled(), name="stages")
        self.pipeline = cuda.Pipeline(stages, consumers=WARPS, name="ring")
        self._may_start = T.Cell(min(in_flight, stages), "may_start")

    @T.helper
    def acquire(self) -> tuple[T.Index, cuda.Barrier]:
        """An empty stage, and the barrier that expects its bytes."""
        # More loads in flight than the memory needs would only queue ahead of those that a phase is waiting for.
        if self._may_start.value > 0:
            self._may_start.value -= 1
        else:
            self.pipeline.wait()
        stage = self.pipeline.acquire()
        self.pipeline.full[stage].arrive(expect=self.stages[stage].nbytes)
        return stage, self.pipeline.full[stage]

    @T.helper
    def release(self, stage: T.Index) -> None:
        cuda.fence_proxy()  # or the arrival overtakes `ldmatrix`es that are queued behind loads of the inputs
        T.sync(T.warp)
        if T.elect():
            self.pipeline.empty[stage].arrive()


class Matrix(NamedTuple):
    """The shape of a weight. A tile of a gated one has 8 rows from each half."""

    rows: T.Index
    columns: int
    gated: bool = False

    @property
    def tiles(self) -> T.Index:
        return T.ceildiv(self.rows, TILE_N)

    @T.helper
    def load(self, ring: Ring, deal: Deal, weights: Sequence[T.Tensor], index: T.Index) -> None:
        """One thread loads this CTA's tiles of `weights[index]`, with one TMA instruction for each stage."""
        halves = 2 if self.gated else 1
        rows, box = self.rows // halves, (WARPS, halves, TILE_N // halves, STRIP)
        stages = ring.stages.reinterpret((ring.stages.shape[0], *box), cuda.swizzled())
        for tile in deal.jobs(self.tiles):
            for step in T.loop(T.ceildiv(self.columns, TILE_K), unroll=1):
                stage, full = ring.acquire()
                for weight in chosen(index, weights):
                    pitch = weight.strides[0]
                    shape, strides = (self.columns // STRIP, halves, rows, STRIP), (STRIP, rows * pitch, pitch, 1)
                    source = weight.strided(shape, strides).tile(box, (step, 0, tile, 0))
                    T.copy(stages[stage], source, barrier=full, evict="first", scope=T.thread)


def operand_column(column: T.Index) -> T.Index:
    """Where a GEMM's input keeps a feature: in the order of the MMA's registers, so that a lane loads 16 bytes."""
    return column // 32 * 32 + column % 8 // 2 * 8 + column % 32 // 8 * 2 + column % 2


class Gemms:
    """What a CTA's GEMMs share. Of each tile's result, a compute thread gets the element (`token`, `row`).

    Args:
        ring: Where the weights come from.
        partials: Shared f32 (2, warps, tokens, 20): each warp's part of two tiles.
        batch: How many tokens there are. Threads past them repeat the last, and are not `live`.
        held_steps: The most stages whose inputs a warp keeps in registers.
    """

    def __init__(self, ring: Ring, partials: T.Tensor, batch: T.Index, held_steps: int) -> None:
        self.ring, self.partials, self.held_steps = ring, partials, held_steps
        token, self.row = divmod(T.thread_id(), TILE_N)
        self.token, self.live = T.minimum(token, batch - 1), token < batch
        self._turn = T.Cell(0, "turn")

    def total(self, acc: T.Tensor) -> T.Value:
        """Adds up the warps' accumulators. The two buffers take turns, so one barrier is enough."""
        partials = self.partials[T.assume(self._turn.value, at_least=0, at_most=1)]
        self._turn.value ^= 1
        T.copy(partials[compute_warp(), :, :TILE_N].T, acc)
        T.sync()
        parts = [partials[warp, self.token, self.row] for warp in range(WARPS)]
        return sum(parts[1:], parts[0])


class Gemm:
    """`x` times tiles of a weight. The warps split K, and the weights are the MMA's A, so 8 tokens fill its N.

    If `x` fits in the warps' registers it is loaded once, here. Otherwise each tile loads it, a part at a time.
    """

    def __init__(self, gemms: Gemms, x: T.Tensor) -> None:
        self._gemms, self._x, self._tokens = gemms, x, gemms.partials.shape[2]
        self._steps = T.ceildiv(x.shape[1], TILE_K)
        self._held = T.ceildiv(self._steps, T.ceildiv(self._steps, gemms.held_steps))
        self._whole = self._load(0) if self._held == self._steps else None

    @T.helper
    def next_tile(self) -> T.Value:
        """This thread's element of the next tile in the ring."""
        acc = T.fill(T.registers((TILE_N, self._tokens), T.f32, cuda.warp_accumulator), 0)
        if self._whole is not None:
            for operand in self._whole:
                self._multiply(acc, operand)
        else:
            for first in T.loop(0, self._steps, self._held, unroll=1):
                for step, operand in enumerate(self._load(first)):
                    if step < (self._steps % self._held or self._held) or first + step < self._steps:
                        self._multiply(acc, operand)
        return self._gemms.total(acc)

    def _load(self, first: T.Index) -> list[T.Tensor]:
        shape, tokens = (self._tokens, STRIP), f"({self._tokens // 8}, 8)"
        as_stored = TileLayout.parse(f"({tokens}, (2, 4, 8)) : ((16@reg, 4@lane), (8@reg, 1@lane, 1@reg))")
        in_order = TileLayout.parse(f"({tokens}, (2, 4, 4, 2)) : ((16@reg, 4@lane), (8@reg, 2@reg, 1@lane, 1@reg))")
        # A shuffle keeps the addresses in this phase. Hoisted out of the loop over layers, they spill.
        warp, operands = T.assume(T.shuffle(compute_warp(), 0), at_least=0, at_most=WARPS - 1, uniform=True), []
        for step in range(self._held):
            strip = T.registers(shape, self._x.dtype, as_stored, name="x")
            T.copy(strip, self._x.tile(shape, (0, (first + step) * WARPS + warp)))
            operands.append(strip.reinterpret(shape, in_order).T)
        return operands

    def _multiply(self, acc: T.Tensor, operand: T.Tensor) -> None:
        ring = self._gemms.ring
        stage = ring.pipeline.wait()
        weights = T.registers((TILE_N, STRIP), operand.dtype, cuda.warp_operand)
        T.copy(weights, ring.stages[stage, compute_warp()])
        ring.release(stage)
        T.gemm(acc, weights, operand)
