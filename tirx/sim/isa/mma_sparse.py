"""`mma.sp`: a warp multiplies matrices in registers, and half of A is zeros that are not stored."""

from __future__ import annotations

from tirx.sim.decoding.decode import Op, Run, instruction
from tirx.sim.hardware.warp import Warp
from tirx.sim.lanes import Lanes
from tirx.sim.tensorcore.elements import BITS, accumulate, matmul
from tirx.sim.tensorcore.fragments import accumulator_count, accumulator_of, accumulator_registers, operand_of
from tirx.sim.tensorcore.issue import by_whole_warp, sized, take_shape, take_types
from tirx.sim.tensorcore.sparsity import RegisterMetadata


@instruction("mma.sp", "mma.sp::ordered_metadata")
def sparse_mma(op: Op) -> Run:
    op.reorderable = True
    m, n, k = take_shape(op)
    d_type, a_type, b_type = take_types(op)
    op.need(d_type)
    op.expect(6)
    saturate, bits = d_type == "s32" and op.flag("satfinite"), BITS[a_type]
    blocks, rest = divmod(k * bits, 256)  # of 16 stored bytes along K
    if rest or (m, n) != (16, 8) or blocks not in (1, 2) or (op.take("row"), op.take("col")) != ("row", "col"):
        raise op.error("a sparse MMA is .row.col and m16n8, with 32 or 64 bytes of K")
    count = accumulator_count(m, n, d_type)
    d, c = sized(op, op.dests(0, "b32"), count), sized(op, op.sources(3, "b32"), count)
    a, b = (sized(op, op.sources(position, "b32"), 2 * blocks) for position in (1, 2))
    metadata = RegisterMetadata(op, 4, bits, 16 * blocks, ordered=op.name != "mma.sp")

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.machine.multiply_adds += m * n * k
        dense = metadata.expand(warp, operand_of(a.read(warp), m, a_type))
        product = matmul(dense, operand_of(b.read(warp), n, b_type).T)
        total = accumulate(product, accumulator_of(c.read(warp), m, d_type), d_type, saturate)
        d.write(warp, lanes, accumulator_registers(total))

    return by_whole_warp(op, run)
