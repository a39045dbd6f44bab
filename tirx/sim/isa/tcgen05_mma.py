"""`tcgen05.mma` and `tcgen05.cp`: one thread has the tensor cores of a CTA, or of a pair, write tensor memory.

Each is checked when issued. Its data moves later, in the order in which the warp issued it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tirx.sim.checker.reports import Site
from tirx.sim.decoding.decode import Op, Run, instruction
from tirx.sim.decoding.syntax import Group
from tirx.sim.hardware.machine import Cta
from tirx.sim.hardware.warp import Warp
from tirx.sim.lanes import LANE_IDS, Lanes
from tirx.sim.tensorcore import elements, sparsity
from tirx.sim.tensorcore.instruction_descriptor import KINDS, MmaShape, parse_mma_shape
from tirx.sim.tensorcore.issue import by_one_thread, cta_group, group_of, sized
from tirx.sim.tensorcore.matrix_descriptor import IllegalOperand, MatrixDescriptor
from tirx.sim.tensorcore.shared_operand import SharedMatrix, SharedOperand, shared_matrix
from tirx.sim.tensorcore.tensor_memory import TensorMemory
from tirx.sim.tensorcore.tmem_layouts import ALL_LANES, COPIES, LANES, QUARTER, DataPath, data_path, split_address
from tirx.sim.tensorcore.tmem_order import Role, TmemAccess, TmemWork

_A_COLUMNS = 8  # 32 bytes of K
# Scales in each row of one instruction, by kind and by the modifier that chooses.
_SCALES_PER_ROW = {
    "mxf8f6f4": {"": 1, "block32": 1, "scale_vec::1X": 1},
    "mxf4": {"": 2, "block32": 2, "scale_vec::2X": 2},
    "mxf4nvf4": {"block32": 2, "scale_vec::2X": 2, "block16": 4, "scale_vec::4X": 4},
}


class _Issue:
    """One operation, as the checker hears of it. In a pair, each access is made at the same place in both CTAs."""

    def __init__(self, warp: Warp, site: Site, lanes: Lanes, ctas: int) -> None:
        self.warp, self.site, self.lanes = warp, site, lanes
        self.group = group_of(warp, site, ctas)
        if warp.machine.strict and warp.cta is not self.group[0]:
            warp.report(site, "instruction", "at the strict level, only the even CTA of a pair may issue this")
        self.work = warp.state(TmemWork)
        self.queue = self.work.by_lane[lanes.first]
        self.completion = self.queue.issue()

    def read_shared(self, operand: SharedOperand) -> None:
        for cta in self.group:
            operand.claim(self.warp, self.site, self.lanes, cta.shared, self.completion)

    def use_tmem(self, role: Role, lanes: int, column: int, count: int, reads: bool, shape: object = None) -> None:
        for cta in self.group:
            tmem = cta.state(TensorMemory)
            cells = tmem.cells(self.warp, self.site, lanes, column, count)
            tmem.record(TmemAccess(role, cells, self.warp, self.lanes, self.site, self.queue, shape), reads)

    def column_of(self, name: str, address: int, lane: int = 0) -> int:
        given, column = split_address(address)
        if given != lane:
            raise self.warp.fault(self.site, "tmem", f"{name} starts at lane {given} of tensor memory, not at {lane}")
        return column


class _Mma(NamedTuple):
    """The operands of an issued MMA. An integer is a column of tensor memory."""

    issue: _Issue
    shape: MmaShape
    path: DataPath
    d: int
    a: SharedMatrix | int
    b: SharedMatrix
    scales: list[int]
    scales_per_row: int
    kept: float | None  # the factor on D's old contents, if they count
    disabled: np.ndarray | None  # (CTA, lane)
    metadata: int | None  # of a sparse A

    def complete(self) -> None:
        group, path, shape = self.issue.group, self.path, self.shape
        whole_b = np.concatenate([self.b.values(cta.shared) for cta in group])
        for index, cta in enumerate(group):
            words = cta.state(TensorMemory).words
            a, b = self._a(cta, words), whole_b.reshape(1 + path.folded, -1, whole_b.shape[1])
            if self.metadata is not None:
                bits = elements.BITS[shape.a.element]
                codes = sparsity.tmem_codes(words, self.metadata, bits)
                a = sparsity.expand(self.issue.warp, self.issue.site, a[0], codes, bits, ordered=False)[None]
            if self.scales:
                rows = shape.m // len(group)
                a = a * self._scales(words, self.scales[0], shape.a.scale_byte, 1, rows, a.shape[2])
                b = b * self._scales(words, self.scales[1], shape.b.scale_byte, *b.shape)
            product = elements.matmul(-a if shape.negate else a, b.transpose(0, 2, 1))
            cta.machine.multiply_adds += product.size * a.shape[2]
            self._accumulate(path.view(words, self.d, b.shape[1]), product, index)

    def _a(self, cta: Cta, words: np.ndarray) -> np.ndarray:
        """A as (block, row, K)."""
        if not isinstance(self.a, int):
            values = self.a.values(cta.shared)
            return values.reshape(-1, self.path.height, values.shape[1])
        raw: np.ndarray = self.path.view(words, self.a, _A_COLUMNS).copy().view(np.uint8)
        element = self.shape.a.element
        if element == "e2m1":
            raw = elements.unpack(raw, 4) if self.b.dense else raw >> 2  # alone, it is in the middle of its byte
        return elements.decode(raw, element)

    def _scales(self, words: np.ndarray, column: int, byte: int, blocks: int, rows: int, mma_k: int) -> np.ndarray:
        """The factor on each element of a (blocks, rows, mma_k) operand. Each quarter of a block has its own copy."""
        columns = -(-rows // QUARTER)
        raw = words[:, column : column + columns].copy().view(np.uint8).reshape(blocks, -1, QUARTER, columns, 4)
        copies = raw.swapaxes(2, 3).reshape(blocks, 4 // blocks, -1, 4)[:, :, :rows, byte : byte + self.scales_per_row]
        if (copies != copies[:, :1]).any():
            message = f"the scales at column {column} of tensor memory must be repeated in each quarter of the lanes"
            raise self.issue.warp.fault(self.issue.site, "tmem", message)
        return elements.decode(copies[:, 0].copy(), str(self.shape.scale)).repeat(mma_k // self.scales_per_row, axis=2)

    def _accumulate(self, tile: np.ndarray, product: np.ndarray, index: int) -> None:
        accumulator = self.shape.accumulator
        d = tile.view(elements.ACCUMULATORS[accumulator])
        if accumulator == "f32" and self.kept == 1 and self.disabled is None:  # The usual case takes one pass.
            d += product
            return
        if accumulator == "f16":
            d = d[..., ::2]  # one to a word
        previous = None if self.kept is None else d if self.kept == 1 else d * np.float32(self.kept)
        total = elements.accumulate(product, previous, accumulator, self.shape.saturate)
        if self.disabled is None:
            d[...] = total
        else:
            np.copyto(d, total, where=~self.path.view(self.disabled[index], 0, 1))


def _is_group(op: Op, position: int, bracket: str) -> bool:
    operand = op.operand(position)
    return isinstance(operand, Group) and operand.bracket == bracket


def _take_scales_per_row(op: Op, kind: str) -> int:
    if kind not in _SCALES_PER_ROW:
        return 0
    op.need("block_scale")
    choices = _SCALES_PER_ROW[kind]
    return choices[op.take(*choices) if "" in choices else op.need(*choices)]


@instruction("tcgen05.mma")
def mma(op: Op) -> Run:
    for form in "ws", "ashift":
        if op.flag(form):
            raise op.error(f"the simulator does not have the .{form} form")
    ctas, kind = cta_group(op), op.need(*(f"kind::{kind}" for kind in KINDS)).removeprefix("kind::")
    op.take_prefixed("collector::a::")  # permission to reuse A, which changes no result
    scales_per_row, dense = _take_scales_per_row(op, kind), kind.startswith("mxf4")
    sparse = op.flag("sp")
    if sparse and scales_per_row:
        raise op.error("the simulator does not have the .sp form with block scales")
    metadata, k_bytes, position = (op.address(3), 64, 5) if sparse else (None, 32, 4)
    d, b, descriptor = op.address(0), op.source(2, "b64"), op.source(position - 1, "b32")
    a_in_tmem = _is_group(op, 1, "[")
    a = op.address(1) if a_in_tmem else op.source(1, "b64")
    scales = [op.address(4), op.address(5)] if scales_per_row else []
    masks = sized(op, op.sources(position, "b32"), 4 * ctas) if _is_group(op, position, "{") else None
    position += len(scales) + (masks is not None)
    op.expect(*range(position + 1, position + 2 + (kind in ("f16", "tf32"))))
    adds, inverted = op.predicate(position)
    halvings = op.immediate(position + 1) if len(op.operands) > position + 1 else 0
    if not 0 <= halvings <= 15:
        raise op.error("scale-input-d must be from 0 to 15")

    def run(warp: Warp, lanes: Lanes) -> None:
        issue, thread = _Issue(warp, op.site, lanes, ctas), lanes.first
        shape = parse_mma_shape(descriptor.scalar(warp, thread), kind, ctas, scales_per_row, sparse)
        rows, d_address = shape.m // ctas, d.scalar(warp, thread)
        path = data_path(rows, ctas, 16 if shape.m == 64 and split_address(d_address)[0] == 16 else 0)
        columns = shape.n // (1 + path.folded)

        right = shared_matrix(
            b.scalar(warp, thread), shape.n // ctas, shape.b.element, shape.b.mn_major, True, dense, 0, 1, k_bytes
        )
        issue.read_shared(right)
        left: SharedMatrix | int
        if not a_in_tmem:
            left = shared_matrix(a.scalar(warp, thread), rows, shape.a.element, shape.a.mn_major, True, dense)
            issue.read_shared(left)
        elif shape.a.mn_major:
            raise IllegalOperand("A in tensor memory must be K-major")
        else:
            left = issue.column_of("A", a.scalar(warp, thread), path.first)
            issue.use_tmem("operand", path.lanes, left, _A_COLUMNS, reads=True)
        scale_columns = [issue.column_of("a matrix of scales", each.scalar(warp, thread)) for each in scales]
        for column, extent in zip(scale_columns, (rows, columns), strict=False):
            issue.use_tmem("operand", ALL_LANES, column, -(-extent // QUARTER), reads=True)
        codes = None
        if metadata:
            codes = issue.column_of("the sparsity metadata", metadata.scalar(warp, thread)) + shape.selector
            count = sparsity.tmem_columns(elements.BITS[shape.a.element])
            issue.use_tmem("operand", ALL_LANES, codes, count, reads=True)

        kept = 0.5**halvings if adds.scalar(warp, thread) != inverted else None
        column = issue.column_of("D", d_address, path.first)
        issue.use_tmem("accumulator", path.lanes, column, columns, kept is not None, (d_address, shape.m, shape.n))
        disabled = None
        if masks is not None and (mask := masks.read(warp)[:, thread, None]).any():
            disabled = (mask >> LANE_IDS & 1).astype(bool).reshape(ctas, LANES)
        pending = _Mma(issue, shape, path, column, left, right, scale_columns, scales_per_row, kept, disabled, codes)
        warp.machine.later(pending.complete, issue.work)

    return by_one_thread(op, run)


@lru_cache(maxsize=1024)
def _copy_source(descriptor: int, rows: int, chunks: int, padded_bits: int) -> SharedOperand:
    return SharedOperand(MatrixDescriptor.parse(descriptor, blackwell=True).k_major(rows, chunks), padded_bits)


@instruction("tcgen05.cp")
def copy(op: Op) -> Run:
    op.expect(2)
    ctas, form = cta_group(op), (op.need(*dict.fromkeys(shape for shape, _ in COPIES)), op.take_prefixed("warpx"))
    if form not in COPIES:
        raise op.error("64x128b goes with .warpx2, 32x128b with .warpx4, and the other shapes with neither")
    chunks, rows = COPIES[form]
    padded_bits = int(op.need("b6x16_p32", "b4x16_p64")[1]) if op.flag("b8x16") else 0
    address, descriptor, height, columns = op.address(0), op.source(1, "b64"), int(rows.max()) + 1, 4 * chunks

    def run(warp: Warp, lanes: Lanes) -> None:
        issue = _Issue(warp, op.site, lanes, ctas)
        source = _copy_source(descriptor.scalar(warp, lanes.first), height, chunks, padded_bits)
        column = issue.column_of("the copy", address.scalar(warp, lanes.first))
        issue.read_shared(source)
        issue.use_tmem("cp", ALL_LANES, column, columns, reads=False)

        def complete() -> None:
            for cta in issue.group:
                raw = source.bytes(cta.shared) << (2 if padded_bits == 4 else 0)
                cta.state(TensorMemory).words[:, column : column + columns] = raw.view(np.uint32)[rows]

        warp.machine.later(complete, issue.work)

    return by_one_thread(op, run)
