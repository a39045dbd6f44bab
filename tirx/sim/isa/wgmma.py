"""`wgmma`: Hopper's asynchronous MMA. Each warp of a warpgroup computes 16 of its 64 rows.

Results reach the registers at once, because compilers `mov` them while they are in flight. The registers are then
held, and the shared operands busy, until `wgmma.wait_group`.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tirx.sim.checker import reports
from tirx.sim.checker.clocks import EXECUTED, Clock, Completion
from tirx.sim.checker.reports import Site
from tirx.sim.decoding.decode import Op, Run, instruction
from tirx.sim.decoding.syntax import Group
from tirx.sim.hardware.warp import Blocking, Hold, Signal, Wait, Warp
from tirx.sim.lanes import Lanes
from tirx.sim.tensorcore.elements import BITS, accumulate, matmul
from tirx.sim.tensorcore.fragments import accumulator_count, accumulator_of, accumulator_registers, operand_of
from tirx.sim.tensorcore.issue import by_whole_warp, require_target, sized, take_shape, take_types, uniform
from tirx.sim.tensorcore.matrix_descriptor import IllegalOperand
from tirx.sim.tensorcore.shared_operand import shared_matrix
from tirx.sim.tensorcore.sparsity import RegisterMetadata

_WARPS, _ROWS = 4, 16
_ADVICE = "wgmma.commit_group, and a wgmma.wait_group that covers it"


@dataclass(slots=True)
class _Joint:
    """An MMA, a commit or a wait, which each warp of the warpgroup issues in its own time."""

    site: Site
    descriptors: tuple[int, ...]
    number: int
    absent: int = _WARPS
    b: np.ndarray | None = None  # read by the first warp to come
    issued: Clock = field(default_factory=dict)


class _Warpgroup:
    """Kept on its first warp. As a key in clocks, its time is the number of the last `_Joint` known to be complete."""

    def __init__(self, first: Warp) -> None:
        self.open: dict[int, _Joint] = {}
        self.committed = Signal()


class _Member:
    """One warp's view of its warpgroup's work."""

    def __init__(self, warp: Warp) -> None:
        self.warp = warp
        self.warpgroup = warp.cta.warps[warp.index - warp.index % _WARPS].state(_Warpgroup)
        self.count = 0
        self.uncommitted: list[Hold] = []
        self.groups: deque[tuple[_Joint, list[Hold]]] = deque()
        self.fenced = False  # since the start, or the last wait_group
        self.results: deque[np.ndarray] = deque(maxlen=8)

    def join(self, site: Site, *descriptors: int) -> _Joint:
        self.count += 1
        joint = self.warpgroup.open.setdefault(self.count, _Joint(site, descriptors, self.count))
        if joint.site is not site or joint.descriptors != descriptors:
            other = reports.quote(self.warp.machine.symbols, joint.site)
            message = "the warps of a warpgroup must issue the same instructions with the same descriptors"
            raise self.warp.fault(site, "instruction", f"{message}\n  by another warp: {other}")
        joint.absent -= 1
        if not joint.absent:
            del self.warpgroup.open[self.count]
        return joint

    def require_fence(self, site: Site, continued: np.ndarray | None) -> None:
        """Only an MMA that adds to an untouched result, with A in shared memory, needs no fence after a wait.

        The rule goes by waits because compilers move the arithmetic that fills a register past the fence itself.
        """
        if self.fenced or (continued is not None and any(np.array_equal(continued, each) for each in self.results)):
            return
        message = "an MMA uses registers that ordinary instructions have used\n  likely missing: wgmma.fence before it"
        self.warp.report(site, "fence", message)


def _step(op: Op, run: Run) -> Run:
    require_target(op, "sm_90a")
    return by_whole_warp(op, run)


def _options(op: Op, first: int, element: str, a_in_registers: bool) -> tuple[bool, bool, bool]:
    """Whether the product is negated, and whether A and B are MN-major."""
    signs = 0 if element in ("s8", "u8") else 2
    transposes = (2 - a_in_registers) * (BITS[element] == 16)
    op.expect(first + signs + transposes)
    values = [op.immediate(position) for position in range(first, len(op.operands))]
    if not set(values[:signs]) <= {-1, 1} or not set(values[signs:]) <= {0, 1}:
        raise op.error("a scale must be 1 or -1, and a transpose 0 or 1")
    a_major, b_major = [0, 0, *values[signs:]][-2:]
    return values[:signs].count(-1) == 1, bool(a_major), bool(b_major)


@instruction("wgmma.mma_async")
def mma_async(op: Op) -> Run:
    op.uses_held_registers = True
    m, n, k = take_shape(op)
    d_type, a_type, b_type = take_types(op)
    saturate, sparse, bits = op.flag("satfinite"), op.flag("sp"), BITS[a_type]
    k_bytes, n_step = 64 if sparse else 32, 16 if d_type == "s32" and n > 32 else 8
    if m != 64 or bits < 8 or k * bits != 8 * k_bytes or not 0 < n <= 256 or n % n_step:
        raise op.error(f"m{m}n{n}k{k} is no shape of wgmma for .{a_type}")
    d = sized(op, op.dests(0, "b32"), accumulator_count(_ROWS, n, d_type))
    op.reads += d.slots
    a = sized(op, op.sources(1, "b32"), 4) if isinstance(op.operand(1), Group) else None
    descriptors = [op.source(position, "b64") for position in ((2,) if a else (1, 2))]
    metadata = RegisterMetadata(op, 3, bits, 32, ordered=False) if sparse else None
    adds, inverted = op.predicate(3 + 2 * sparse)
    negate, a_mn_major, b_mn_major = _options(op, 4 + 2 * sparse, a_type, a is not None)
    site, held = op.site, d.slots + (a.slots if a else [])

    def run(warp: Warp, lanes: Lanes) -> None:
        member, shared = warp.state(_Member), warp.cta.shared
        joint = member.join(site, *[uniform(warp, site, descriptor) for descriptor in descriptors])
        completion = Completion(_ADVICE, member.warpgroup, joint.number)
        before = d.read(warp) if adds.scalar(warp, 0) != inverted else None
        if warp.machine.check:
            member.require_fence(site, None if a else before)

        try:
            right = shared_matrix(joint.descriptors[-1], n, b_type, b_mn_major, False, False, 0, 1, k_bytes)
        except IllegalOperand as error:
            raise warp.fault(site, "instruction", str(error)) from None
        right.claim(warp, site, lanes, shared, completion)
        if joint.b is None:
            values = right.values(shared).T.astype(np.float64)  # once, for all four warps
            joint.b = -values if negate else values
        if a:
            stored = operand_of(a.read(warp), _ROWS, a_type)
        else:
            left = shared_matrix(joint.descriptors[0], m, a_type, a_mn_major, False, False, warp.index % _WARPS, _WARPS)
            left.claim(warp, site, lanes, shared, completion)
            stored = left.values(shared)
        product = matmul(metadata.expand(warp, stored) if metadata else stored, joint.b)
        warp.machine.multiply_adds += _ROWS * n * k

        previous = None if before is None else accumulator_of(before, _ROWS, d_type)
        result = accumulator_registers(accumulate(product, previous, d_type, saturate))
        d.write(warp, lanes, result)
        member.results.append(result)
        member.uncommitted.append(hold := Hold(site, _ADVICE))
        warp.hold(held, hold)

    return _step(op, run)


@instruction("wgmma.fence")
def fence(op: Op) -> Run:
    op.expect(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.state(_Member).fenced = True

    return _step(op, run)


@instruction("wgmma.commit_group")
def commit_group(op: Op) -> Run:
    op.expect(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        member = warp.state(_Member)
        joint = member.join(op.site)
        joint.issued.update(warp.timeline.stamp(lanes, EXECUTED))
        member.groups.append((joint, member.uncommitted))
        member.uncommitted = []
        if not joint.absent:
            member.warpgroup.committed.fire()

    return _step(op, run)


@instruction("wgmma.wait_group")
def wait_group(op: Op) -> Run:
    op.expect(1)
    pending = max(op.immediate(0), 0)

    def run(warp: Warp, lanes: Lanes) -> Blocking:
        member = warp.state(_Member)
        member.join(op.site)
        while len(member.groups) > pending:
            # A group is the whole warpgroup's, so one warp's wait frees the operands of all four.
            joint, holds = member.groups.popleft()
            while joint.absent:
                yield Wait(member.warpgroup.committed, lambda: "for the rest of its warpgroup to commit their MMAs")
            warp.timeline.acquire(lanes, {member.warpgroup: joint.number, **joint.issued})
            warp.unhold(*holds)
            member.fenced = False

    return _step(op, run)
