"""`wmma`: a warp loads, multiplies and stores whole matrices.

The ISA leaves the fragments unspecified. Kernels rely on them all the same, so they are those of `mma.sync`, tile
after tile, as GPUs since Ampere have them for m16n16.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tirx.sim.checker.access import READ, WRITE
from tirx.sim.checker.footprint import Footprint
from tirx.sim.decoding.decode import Op, Run, instruction
from tirx.sim.hardware.memory import Memory, locate
from tirx.sim.hardware.registers import TYPES, Vector
from tirx.sim.hardware.warp import Warp
from tirx.sim.isa import pending_loads
from tirx.sim.lanes import Lanes
from tirx.sim.tensorcore import elements
from tirx.sim.tensorcore.issue import by_whole_warp, sized, take_shape, uniform

_BITS = {
    "b1": 1,
    "s4": 4,
    "u4": 4,
    "s8": 8,
    "u8": 8,
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "f32": 32,
    "s32": 32,
    "f64": 64,
}
_COMMON = {"f16": ("f16", "f32"), "bf16": ("f32",), "s8": ("s32",), "u8": ("s32",)}
# By shape, the types of A and B, each with its accumulators.
_FORMS: dict[tuple[int, ...], dict[str, tuple[str, ...]]] = {
    **dict.fromkeys([(16, 16, 16), (8, 32, 16), (32, 8, 16)], _COMMON),
    (16, 16, 8): {"tf32": ("f32",)},
    (8, 8, 4): {"f64": ("f64",)},
    (8, 8, 32): {"s4": ("s32",), "u4": ("s32",)},
    (8, 8, 128): {"b1": ("s32",)},
}


class _Fragment(NamedTuple):
    """A matrix in a warp's registers: A as (M, K), B as (N, K), or C. Narrower elements count as bytes."""

    element: str
    shape: tuple[int, int]
    rows: np.ndarray  # of each (register, lane, item of the register)
    columns: np.ndarray

    @property
    def storage(self) -> np.dtype:
        return TYPES[f"b{max(_BITS[self.element], 8)}"]

    def registers(self, op: Op, position: int, *, written: bool = False) -> Vector:
        vector = (op.dests if written else op.sources)(position, "b64" if self.element == "f64" else "b32")
        return sized(op, vector, len(self.rows))

    def gathered(self, registers: np.ndarray) -> np.ndarray:
        matrix = np.empty(self.shape, self.storage)
        matrix[self.rows, self.columns] = registers.view(self.storage).reshape(self.rows.shape)
        return matrix

    def spread(self, matrix: np.ndarray) -> np.ndarray:
        items = np.ascontiguousarray(matrix.view(self.storage)[self.rows, self.columns])
        return items.view(f"u{items[0, 0].nbytes}")[..., 0]

    def values(self, registers: np.ndarray) -> np.ndarray:
        raw = self.gathered(registers)
        if self.element in ("f32", "s32", "f64"):
            return raw.view(TYPES[self.element])
        return elements.decode(raw, self.element)


@cache
def _fragment(role: str, shape: tuple[int, ...], element: str) -> _Fragment:
    (m, n, k), bits = shape, _BITS[element]
    per_register = max(32 // max(bits, 8), 1)
    if role in "cd":
        extents, height, run = (m, n), m, 2
    else:
        extents = (m if role == "a" else n, k * min(bits, 8) // 8)
        height, run = min(m, 16) if role == "a" else 8, per_register
    # A lane holds `run` neighbours of each block of 8 rows. Blocks go down a tile of `height` rows, then across it.
    count = extents[0] * extents[1] // 32
    register, lane, item = np.ogrid[
        : 8 if element == "f16" and role in "ab" else count // per_register, :32, :per_register
    ]
    block, neighbour = np.divmod((register * per_register + item) % count, run)  # f16 operands repeat, to fill eight
    tile, block = np.divmod(block, height // 8 * extents[1] // (4 * run))
    across, down = np.divmod(block, height // 8)
    rows, columns = np.broadcast_arrays(tile * height + down * 8 + lane // 4, (across * 4 + lane % 4) * run + neighbour)
    return _Fragment(element, extents, rows, columns)


def _take_shape(op: Op) -> tuple[int, ...]:
    shape = take_shape(op)
    if shape not in _FORMS:
        raise op.error("wmma has no shape m{}n{}k{}".format(*shape))
    return shape


_Find = Callable[[Warp, bool], tuple[Memory, Footprint, np.ndarray]]


def _in_memory(op: Op, role: str, position: int) -> tuple[_Fragment, _Find]:
    """The fragment, and what finds its matrix: the memory, the bytes touched and a view of them."""
    op.expect(2, 3)
    op.reorderable = True
    shape, layout, space, site = _take_shape(op), op.need("row", "col"), op.space(), op.site
    element = op.need(*(_FORMS[shape] if role in "ab" else sorted({c for cs in _FORMS[shape].values() for c in cs})))
    fragment, bits, transposed = _fragment(role, shape, element), _BITS[element], (layout == "col") != (role == "b")
    if space not in ("generic", "global", "shared") or (bits < 8 and transposed):
        raise op.error("the ISA does not have this space or layout for the matrix")
    size, (lines, length) = fragment.storage.itemsize, fragment.shape[:: -1 if transposed else 1]
    address, stride = op.address(position), op.source(2, "u32") if len(op.operands) == 3 else None
    width = length * size
    uses_ldmatrix = space == "shared" and bits == 16 and role in "ab"

    def find(warp: Warp, write: bool) -> tuple[Memory, Footprint, np.ndarray]:
        memory, offset = locate(warp, site, space, uniform(warp, site, address))
        step, rest = divmod(uniform(warp, site, stride) * bits, 8) if stride else (width, 0)
        if memory.space not in ("global", "shared"):
            raise warp.fault(site, "bounds", f"a matrix must be in global or shared memory, not {memory.space}")
        if rest or (step < width and (write or warp.machine.strict)):  # A load with a stride of 0 broadcasts a bias.
            raise warp.fault(site, "instruction", f"the stride must be whole bytes, and at least a row's {width}")
        footprint = Footprint(offset + step * np.arange(lines), width)
        alignment = min(16, width) if uses_ldmatrix or warp.machine.strict else size
        memory.require(warp, site, footprint.starts, width, write, alignment)
        matrix = np.ndarray((lines, length), fragment.storage, memory.data, offset, (step, size))
        return memory, footprint, matrix.T if transposed else matrix

    return fragment, find


@instruction("wmma.load")
def load(op: Op) -> Run:
    fragment, find = _in_memory(op, op.need("a", "b", "c"), 1)
    dests = fragment.registers(op, 0, written=True)

    def run(warp: Warp, lanes: Lanes) -> None:
        memory, footprint, matrix = find(warp, False)
        read = warp.touch(op.site, lanes, memory, footprint, READ)
        if memory.space == "shared":
            pending_loads.follow(warp, op, read)
        warp.timeline.synchronise(lanes)
        dests.write(warp, lanes, fragment.spread(matrix))

    return by_whole_warp(op, run)


@instruction("wmma.store.d")
def store(op: Op) -> Run:
    fragment, find = _in_memory(op, "d", 0)
    sources = fragment.registers(op, 1)

    def run(warp: Warp, lanes: Lanes) -> None:
        (memory, footprint, matrix), new = find(warp, True), fragment.gathered(sources.read(warp))

        def changes() -> Footprint:
            offsets = np.argwhere(matrix != new) @ matrix.strides
            return Footprint(footprint.starts[0] + offsets, matrix.itemsize)

        warp.touch(op.site, lanes, memory, footprint, WRITE, changes=changes)
        warp.timeline.synchronise(lanes)
        matrix[...] = new

    return by_whole_warp(op, run)


@instruction("wmma.mma")
def mma(op: Op) -> Run:
    op.expect(4)
    op.reorderable = True
    shape, layouts = _take_shape(op), (op.need("row", "col"), op.need("row", "col"))
    types = [op.take(each) for each in list(op.modifiers) if each in _BITS]
    d_type, element, b_type, c_type = (types[0], "f16", "f16", types[1]) if len(types) == 2 else (*types, *[""] * 4)[:4]
    legal = len(types) <= 4 and element == b_type and {d_type, c_type} <= set(_FORMS[shape].get(element, ()))
    if not legal or (_BITS[element] < 8 and layouts != ("row", "col")):
        raise op.error("wmma has no such types or layouts for this shape")
    differs = element == "b1" and op.need("xor", "and") == "xor"
    saturate = d_type == "s32" and op.flag("satfinite")
    op.take(*{"b1": ["popc"], "f64": ["rn"]}.get(element, ()))
    d, *fragments = map(_fragment, "dabc", [shape] * 4, (d_type, element, element, c_type))
    dests = d.registers(op, 0, written=True)
    sources = [(fragment, fragment.registers(op, position)) for position, fragment in enumerate(fragments, 1)]

    def run(warp: Warp, lanes: Lanes) -> None:
        a, b, c = (fragment.values(vector.read(warp)) for fragment, vector in sources)
        warp.machine.multiply_adds += a.size * len(b)
        product = a @ (1 - b).T + (1 - a) @ b.T if differs else elements.matmul(a, b.T)
        total = product + c if d_type == "f64" else elements.accumulate(product, c, d_type, saturate)
        dests.write(warp, lanes, d.spread(total))

    return by_whole_warp(op, run)
