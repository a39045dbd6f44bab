"""Copies to and from tensor memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tirx import lang as T
from tirx.backend_cuda.block_scales import BLOCK_ROWS, BLOCK_SCALES, shared_scales, tmem_scales
from tirx.backend_cuda.descriptors import SharedOperand
from tirx.backend_cuda.inline import Registers
from tirx.backend_cuda.isa import tcgen05
from tirx.backend_cuda.layouts import CHUNK_BYTES, tmem_pair_operand
from tirx.backend_cuda.rules.requirements import described, require_feature, require_layout
from tirx.backend_cuda.tensor_memory import COLUMN_BYTES, LANES, tmem_address
from tirx.backend_cuda.tmem_images import fragment_tiling, is_matrix, rows_in_threads
from tirx.dispatch import TileCall, rule
from tirx.dispatch.copy_rules import require_owners
from tirx.dispatch.requirements import require_adjacent, require_spaces, require_whole
from tirx.lang.scalars.values import Value
from tirx.lang.tensors.tiles import dense_layout
from tirx.layout import Iter, TileLayout

_MOST_REGISTERS = 64


def _as_registers(memory: T.Tensor) -> TileLayout:
    """The register layout of the 32x32b shape: a thread for each lane of tensor memory, a register for each column."""
    shard = []
    for extent, stride, axis in memory.layout.shard:
        if axis == "tcol":
            shard.append(Iter(extent, stride, "reg"))
            continue
        lanes = min(extent, max(32 // stride, 1))
        shard += [Iter(extent // lanes, max(stride * lanes // 32, 1), "warp"), Iter(lanes, stride, "lane")]
    return TileLayout(tuple(shard))


def _transfer_shape(call: TileCall, tile: T.Tensor, memory: T.Tensor) -> tuple[str, int, int]:
    """The instruction's shape, the registers of one repeat, and how many registers lie in one run of columns."""
    layout, bits, fragment = dense_layout(tile), tile.dtype.bits, T.Fragment(tile)
    if layout.equivalent(_as_registers(memory)):
        return "32x32b", 1, fragment.count * bits // 32
    if tile.ndim == 2 and is_matrix(memory):
        rows, words = tile.shape[0], tile.shape[1] * bits // 32
        if rows % LANES == 0 and layout.equivalent(rows_in_threads(tile.shape)) and tile.shape[1] * bits % 32 == 0:
            return "32x32b", 1, words
        # These give 16 lanes as an MMA's fragments: 256 bits of each as its accumulator, and 128 as its operand.
        tiling = fragment_tiling(rows, fragment.warps // 4)
        if tiling is not None and tile.shape[1] * bits % 256 == 0:
            if bits == 32 and layout.equivalent(tiling.layout("c", tile.shape)):
                return "16x256b", 4, words // 2
            if layout.equivalent(tiling.layout("a", tile.shape, bits)):
                return "16x128b", 2, words // 2
    call.decline(f"`{tile.name}` needs the layout cuda.row_per_thread, or that which T.registers_like gives")


@T.helper
def _instructions(
    call: TileCall, tile: T.Tensor, memory: T.Tensor, access: str
) -> Iterator[tuple[Registers, Value, str, int]]:
    """Loops over the registers, address, shape and repeat count of each instruction."""
    fragment, per_word = T.Fragment(tile), COLUMN_BYTES // tile.dtype.nbytes
    require_owners(call, fragment)
    aligned = fragment.warps in (4, 8) and tile.first_warp % 4 == 0
    call.require(aligned, "it needs one or two warpgroups: a warp reaches its own 32 lanes only")
    call.require(
        per_word and fragment.count % per_word == 0 and memory.alignment >= COLUMN_BYTES, "it moves whole columns"
    )
    call.require(memory.has_layout, f"`{memory.name}` must start at a whole block of its layout")
    require_adjacent(call, tile, fragment.count)
    require_whole(call, memory)
    shape, per_repeat, together = _transfer_shape(call, tile, memory)
    count = math.gcd(together, _MOST_REGISTERS)
    tcgen05.fence_after_sync()
    for i in T.unroll(0, fragment.count, count * per_word):
        address = tmem_address(memory, *fragment.place(i, lane=0))
        yield Registers(tile, count, access, i), address, shape, count // per_repeat


def _require_row_max(call: TileCall, tile: T.Tensor, row_max: T.Tensor) -> None:
    require_feature(call, "tcgen05.ld.red")
    by_rows = tile.ndim == 2 and tile.shape[0] == LANES and dense_layout(tile).equivalent(rows_in_threads(tile.shape))
    call.require(
        by_rows and tile.dtype is T.f32 and tile.shape[1] % 2 == 0,
        f"`row_max` is of {LANES} rows of f32 in the layout cuda.row_per_thread, with an even number of columns",
    )
    held = isinstance(row_max, T.Tensor) and (row_max.space, row_max.shape) == ("register", (LANES, 1))
    call.require(
        held and row_max.dtype is T.f32 and T.Fragment(row_max).matches(T.Fragment(tile)),
        f"`row_max` must be f32 registers of the shape ({LANES}, 1), in the threads of the rows",
    )


@rule("copy", priority=20)
def tmem_load(
    call: TileCall, dst: T.Tensor, src: T.Tensor, *, asynchronous: bool = False, row_max: T.Tensor | None = None
) -> None:
    """If `asynchronous`, the columns are busy until `cuda.wait_tmem_loads()`. `row_max` keeps a row's NaN."""
    require_spaces(call, "register", "tmem")
    if row_max is not None:
        _require_row_max(call, dst, row_max)
        T.fill(row_max, -math.inf)
    for registers, address, shape, repeats in _instructions(call, dst, src, "write"):
        if row_max is None:
            tcgen05.load(registers, address, shape, repeats)
        else:
            row_max.local[0] = tcgen05.load_with_max(registers, address, repeats, row_max.local[0])
    if not asynchronous:
        tcgen05.wait_tmem_loads()


@rule("copy", priority=20)
def tmem_store(call: TileCall, dst: T.Tensor, src: T.Tensor, *, asynchronous: bool = False) -> None:
    """If `asynchronous`, it is complete after `cuda.wait_tmem_stores()`."""
    require_spaces(call, "tmem", "register")
    for registers, address, shape, repeats in _instructions(call, src, dst, "read"):
        tcgen05.store(address, registers, shape, repeats)
    if not asynchronous:
        tcgen05.wait_tmem_stores()


@rule("copy", priority=20)
def tmem_scale_copy(call: TileCall, dst: T.Tensor, src: T.Tensor, *, asynchronous: bool) -> None:
    """One thread issues it, in order with its MMAs. `src` is busy until its `cuda.commit_gemm` arrives.

    In a pair, the even CTA issues it for both, and each copies from its own shared memory.
    """
    require_spaces(call, "tmem", "shared")
    blocks = dst.ndim == 2 and dst.shape[0] % BLOCK_ROWS == 0 and dst.shape[1] % BLOCK_SCALES == 0
    call.require(blocks and dst.dtype.bits == 8, f"it copies scales, in blocks of {BLOCK_ROWS} by {BLOCK_SCALES} bytes")
    require_whole(call, dst, src)
    require_layout(call, dst, tmem_scales, "cuda.tmem_scales")
    require_layout(call, src.tile((BLOCK_ROWS, BLOCK_SCALES), (0, 0)), shared_scales, "cuda.shared_scales")
    source = SharedOperand(src, k_major=True, swizzle=0, leading_bytes=0, stride_bytes=8 * CHUNK_BYTES)
    if T.elect(call.scope):
        tcgen05.fence_after_sync()
        for scale in T.unroll(0, dst.shape[1], BLOCK_SCALES):
            for row in T.unroll(0, dst.shape[0], BLOCK_ROWS):
                descriptor = source.descriptor(row, scale, version=1)
                tcgen05.copy(tmem_address(dst, (row, scale)), descriptor, "32x128b.warpx4")


@rule("copy", priority=20)
def tmem_operand_copy(call: TileCall, dst: T.Tensor, src: T.Tensor, *, asynchronous: bool) -> None:
    """Brings a pair's A of 64 rows from shared memory. It is issued and waited for as `tmem_scale_copy` is."""
    require_spaces(call, "tmem", "shared")
    require_layout(call, dst, tmem_pair_operand, "cuda.tmem_pair_operand")
    require_whole(call, dst)
    call.require(dst.alignment >= CHUNK_BYTES, f"`{dst.name}` must start at a multiple of four columns")
    source = described(call, src, dst.shape[0])
    call.require(source.k_major, f"`{src.name}` must be contiguous along K")
    if T.elect(call.scope):
        tcgen05.fence_after_sync()
        for k in T.unroll(0, dst.shape[1], CHUNK_BYTES // dst.dtype.nbytes):
            tcgen05.copy(tmem_address(dst, (0, k)), source.descriptor(0, k, version=1), "64x128b.warpx2::02_13")
