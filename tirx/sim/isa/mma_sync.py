"""`mma.sync`: a warp multiplies matrices that it holds in registers."""

from __future__ import annotations

import numpy as np

from tirx.sim.decoding.decode import Op, Run, instruction
from tirx.sim.hardware.warp import Warp
from tirx.sim.lanes import Lanes
from tirx.sim.tensorcore.elements import BITS, accumulate, decode, matmul, unpack
from tirx.sim.tensorcore.fragments import accumulator_count, accumulator_of, accumulator_registers, operand_of, words_of
from tirx.sim.tensorcore.issue import by_whole_warp, require_target, sized, take_shape, take_types

# By the kind and the scales' type: K, and how many scales a row may have, of which the first is the default.
_SCALED_KINDS = {
    ("kind::mxf8f6f4", "ue8m0"): (32, (1,)),
    ("kind::mxf4", "ue8m0"): (64, (2,)),
    ("kind::mxf4nvf4", "ue8m0"): (64, (2, 4)),
    ("kind::mxf4nvf4", "ue4m3"): (64, (4,)),
}


@instruction("mma.sync")
def mma(op: Op) -> Run:
    scaled = op.flag("block_scale")
    op.expect(8 if scaled else 4)
    op.reorderable = True
    m, n, k = take_shape(op)
    if scaled:
        return _scaled_mma(op, m, n, k)
    if "f64" in op.modifiers:
        return _double_mma(op, m, n, k)
    d_type, a_type, b_type = take_types(op)
    op.need(d_type)
    saturate = op.flag("satfinite")
    blocks, rest = divmod(k * BITS[a_type], 128)  # of 16 bytes along K
    shapes = [(16, 8, 1), (16, 8, 2), *[(8, 8, 1)] * (d_type == "s32")]
    if rest or (m, n, blocks) not in shapes or (op.take("row"), op.take("col")) != ("row", "col"):
        raise op.error("the simulator has the .row.col shapes m16n8 with 16 or 32 bytes of K, and the integer m8n8k16")
    count = accumulator_count(m, n, d_type)
    d, c = sized(op, op.dests(0, "b32"), count), sized(op, op.sources(3, "b32"), count)
    a, b = sized(op, op.sources(1, "b32"), m // 8 * blocks), sized(op, op.sources(2, "b32"), blocks)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.machine.multiply_adds += m * n * k
        product = matmul(operand_of(a.read(warp), m, a_type), operand_of(b.read(warp), n, b_type).T)
        total = accumulate(product, accumulator_of(c.read(warp), m, d_type), d_type, saturate)
        d.write(warp, lanes, accumulator_registers(total))

    return by_whole_warp(op, run)


def _scaled_mma(op: Op, m: int, n: int, k: int) -> Run:
    """With `.block_scale`. Two lanes of each quad give the scales of A's rows i and i + 8, and one those of B's."""
    require_target(op, "sm_12")
    kind, vector = op.need(*{kind for kind, _ in _SCALED_KINDS}), op.take(*(f"scale_vec::{n}X" for n in (1, 2, 4)))
    for modifier in "row", "col", "f32", "f32":
        op.need(modifier)
    types, scale_type = (op.need(*BITS), op.need(*BITS)), op.need("ue8m0", "ue4m3")
    depth, counts = _SCALED_KINDS.get((kind, scale_type), (0, (0,)))
    count = int(vector[-2]) if vector else counts[0]
    if (m, n, k) != (16, 8, depth) or count not in counts or (k == 64 and set(types) != {"e2m1"}):
        raise op.error(f".{kind} does not have this shape, these types and this count of scales")
    if k == 32 and not set(types) <= {"e4m3", "e5m2"}:
        raise op.error(f"the simulator takes only .e4m3 and .e5m2 with .{kind}")
    d, c = sized(op, op.dests(0, "b32"), 4), sized(op, op.sources(3, "b32"), 4)
    matrices = sized(op, op.sources(1, "b32"), 4), sized(op, op.sources(2, "b32"), 2)
    scales = [(op.source(i, "b32"), sized(op, op.sources(i + 1, "u16"), 2)) for i in (4, 6)]

    def scaled(warp: Warp, i: int, rows: int) -> np.ndarray:
        (words, selector), lanes = scales[i], rows // 8
        selected = selector.read(warp)
        byte, thread = map(int, selected[:, 0])
        if (selected != selected[:, :1]).any() or byte not in range(0, 4, count) or thread >= 4 // lanes:
            raise warp.fault(op.site, "instruction", f"{{{byte}, {thread}}} selects no scales, or not in every lane")
        chosen = words.read(warp).reshape(8, 4)[:, thread * lanes : (thread + 1) * lanes].T.copy()
        factors = decode(chosen.reshape(rows, 1).view(np.uint8)[:, byte : byte + count].copy(), scale_type)
        codes = words_of(matrices[i].read(warp), rows).view(np.uint8)
        values = decode(unpack(codes, 4) if k == 64 else codes, types[i])
        return values.astype(np.float64) * factors.repeat(k // count, 1)  # alone, a scale may take them past f32

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.machine.multiply_adds += m * n * k
        product = scaled(warp, 0, m) @ scaled(warp, 1, n).T
        total = accumulate(product, accumulator_of(c.read(warp), m, "f32"), "f32", False)
        d.write(warp, lanes, accumulator_registers(total))

    return by_whole_warp(op, run)


def _double_mma(op: Op, m: int, n: int, k: int) -> Run:
    """The same fragments, with one f64 in place of each word."""
    op.take("rn")
    for modifier in "row", "col", "f64", "f64", "f64", "f64":
        op.need(modifier)
    if (m, n, k) not in [(8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16)]:
        raise op.error(f"m{m}n{n}k{k} is no shape of an f64 MMA")
    d, c = sized(op, op.dests(0, "f64"), m // 4), sized(op, op.sources(3, "f64"), m // 4)
    a, b = sized(op, op.sources(1, "f64"), m * k // 32), sized(op, op.sources(2, "f64"), k // 4)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.machine.multiply_adds += m * n * k
        total = words_of(a.read(warp), m) @ words_of(b.read(warp), n).T + words_of(c.read(warp), m, 2)
        d.write(warp, lanes, np.moveaxis(total.reshape(-1, 32, 2), 2, 1).reshape(-1, 32))

    return by_whole_warp(op, run)
