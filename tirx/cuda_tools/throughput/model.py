"""From the main loops of a CTA's warps to the cycles that a step asks of each unit."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tirx import ir
from tirx.backend import backend_of, emit
from tirx.backend_cuda.disassemble import disassemble
from tirx.cuda_tools.throughput import sass
from tirx.cuda_tools.throughput.costs import Costs
from tirx.cuda_tools.throughput.loops import LoopFinder, MainLoop
from tirx.cuda_tools.throughput.rates import PARTITIONS, rates_of
from tirx.cuda_tools.throughput.sites import FILE, Sites, asm_operands
from tirx.errors import Location, TirxError
from tirx.runtime.compiling import cache
from tirx.runtime.compiling.build import Built
from tirx.runtime.launching.plan import ctas_per_sm

UNITS = ("tensor", "issue", "FMA", "ALU", "MUFU", "shared", "TMEM", "L2", "latency")
_PARTITIONED = ("issue", "FMA", "ALU", "MUFU", "TMEM")
_WAIT = r"mbarrier\.(?:try|test)_wait\S* \S+, \[(%\d+)\]"
_ARRIVE = r"(?:mbarrier\.arrive\S* (?:\S+, )?|tcgen05\.commit\S* )\[(%\d+)\]"
_SHOWN_LINES = 6

_Barrier = tuple[str, int]  # an array of mbarriers, and an address
_UNKNOWN, _NAMED = ("?", 0), ("bar", 0)


@dataclass(frozen=True)
class Role:
    """The warps that share a main loop.

    Attributes:
        warps: their numbers in the CTA.
        loop: the loop's Python line, or None if it is the whole kernel.
        iterations: how many a step takes. 0 means that no barrier ties it to the others, so it is not counted.
        instructions: those that a warp issues in one iteration.
        cycles: by unit, what its warps ask in one iteration.
    """

    warps: tuple[int, ...]
    loop: Location | None
    iterations: float
    instructions: float
    cycles: Mapping[str, float]


@dataclass(frozen=True)
class Throughput:
    """What one step of one CTA asks of its SM. A step is an iteration of the loop with the most MMAs, or else bytes.

    Attributes:
        title: the kernel, its target and the card whose rates were used.
        roles: each main loop.
        cycles: by unit, for the whole step.
        lines: by unit, the cycles that each Python line asks.
        multiply_adds: those of the tensor cores.
        bytes: read and written in global memory.
        dram_cycles: how long those take if none is found in L2.
    """

    title: str
    roles: tuple[Role, ...]
    cycles: Mapping[str, float]
    lines: Mapping[str, Mapping[Location | None, float]]
    multiply_adds: float
    bytes: float
    dram_cycles: float

    @property
    def bottleneck(self) -> str:
        """The busiest unit."""
        return max(UNITS, key=lambda unit: round(self.cycles[unit], 3))

    @property
    def bound(self) -> float:
        """The fewest cycles that a step can take."""
        return self.cycles[self.bottleneck]

    @property
    def tensor_share(self) -> float:
        """The most of the time that the tensor cores can be busy."""
        return self.cycles["tensor"] / self.bound

    @property
    def memory_share(self) -> float:
        """The most of DRAM's bandwidth that the kernel can use."""
        return min(self.dram_cycles / self.bound, 1.0)

    def __str__(self) -> str:
        units = [unit for unit in UNITS if self.cycles[unit] or any(role.cycles[unit] for role in self.roles)]
        rows = [["warps", "main loop", "instructions", "a step", *units]]
        for role in self.roles:
            head = [_spans(role.warps), _place(role.loop, "whole kernel"), f"{role.instructions:,.0f}"]
            rows.append([*head, f"x{role.iterations:.3g}", *(f"{role.cycles[unit]:,.0f}" for unit in units)])
        rows.append(["a step", "", "", "", *(f"{self.cycles[unit]:,.0f}" for unit in units)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join((cell.ljust if at < 2 else cell.rjust)(widths[at]) for at, cell in enumerate(row)) for row in rows
        ]
        busiest = sorted(self.lines[self.bottleneck].items(), key=lambda pair: -pair[1])[:_SHOWN_LINES]
        verdict = [f"bottleneck: {self.bottleneck}, {self.bound:,.0f} cycles a step"]
        verdict += [f"  {cycles:7,.0f}  {_place(line, 'no line')}" for line, cycles in busiest]
        if self.multiply_adds:
            verdict.append(
                f"at most {self.tensor_share:.0%} of the tensor peak: {self.multiply_adds:,.0f} multiply-adds"
            )
        if self.bytes:
            verdict.append(
                f"at most {self.memory_share:.0%} of the memory peak: {self.bytes:,.0f} bytes, "
                f"{self.dram_cycles:,.0f} cycles if all come from DRAM"
            )
        if self.dram_cycles > self.bound:
            verdict.append(
                f"DRAM is the bottleneck instead if over {self.bound / self.dram_cycles:.0%} of them miss L2"
            )
        return "\n".join([f"{self.title}: modelled cycles, not measured", "", *table, "", *verdict, ""])


def throughput(built: Built) -> Throughput:
    """Bounds the speed of a kernel's main loops. It needs `nvdisasm` (the `sass` extra), and no GPU.

    Args:
        built: a kernel for an NVIDIA target, from `Kernel.compile` or a launch of `tirx.compile_only`.
    """
    if not isinstance(built, Built):
        raise TirxError(f"throughput takes a compiled kernel, such as a launch's `built`, not {type(built).__name__}")
    if backend_of(built.target).name != "cuda":
        raise TirxError(f"the throughput model has rates only for NVIDIA's targets, and none for {built.target}")
    return from_sass(built.ir, annotated_sass(built), max(ctas_per_sm(built), 1))


def annotated_sass(built: Built) -> str:
    source = emit(Sites(built.ir).numbered)
    return disassemble(cache.compiled(source.located, source.entry, built.target).binary, *sass.OPTIONS)


def from_sass(kernel: ir.Kernel, text: str, resident: int) -> Throughput:
    """`text` is from `annotated_sass`, and `resident` is the CTAs that an SM holds."""
    rates, code = rates_of(backend_of(kernel.target).targets[kernel.target]), sass.parse(text, FILE)
    costs = Costs(Sites(kernel), rates)
    by_line: dict[Location | None, list[_Warp]] = defaultdict(list)
    for number in costs.sites.warps:
        warp = _Warp(costs, number, LoopFinder(costs, number).main_loop(code))
        by_line[warp.line].append(warp)
    teams = list(by_line.values())
    iterations = _iterations(teams, costs.sites)
    roles = tuple(
        Role(
            tuple(warp.number for warp in team),
            line,
            count,
            max(warp.total["issue"] for warp in team) * PARTITIONS,
            _cycles([(warp, 1) for warp in team], resident),
        )
        for (line, team), count in zip(by_line.items(), iterations, strict=True)
    )
    step = [(warp, count) for team, count in zip(teams, iterations, strict=True) for warp in team if count]
    cycles = _cycles(step, resident)
    products, nbytes = (sum(warp.total[key] * count for warp, count in step) for key in ("multiply_adds", "bytes"))
    title = f"{kernel.name} for {kernel.target} ({rates.card}), {resident} CTA{'s' * (resident > 1)} on an SM"
    lines = {unit: _lines(step, unit, cycles[unit]) for unit in UNITS}
    return Throughput(title, roles, cycles, lines, products, nbytes, nbytes / rates.dram_bytes)


class _Warp:
    """One iteration of a warp's main loop."""

    def __init__(self, costs: Costs, number: int, loop: MainLoop) -> None:
        self.number, self.loop, sites = number, loop, costs.sites
        self.line = loop.site.location if loop.site else None
        self.by_line: dict[str, dict[Location | None, float]] = defaultdict(lambda: defaultdict(float))
        self.waits: dict[_Barrier, float] = defaultdict(float)
        self.arrivals: dict[_Barrier, float] = defaultdict(float)
        for instruction, times in loop.path:
            site, lanes = sites[instruction.line], sites.lanes(instruction.line, number)
            cost = costs(instruction, number) | {"issue": 1 / PARTITIONS, "latency": max(instruction.stall, 1)}
            for unit, amount in cost.items():
                self.by_line[unit][site.location] += amount * times
            if not (lanes and times):
                continue
            if instruction.name == "BAR":
                self.waits[_NAMED] += times
            elif instruction.opcode.startswith("SYNCS.PHASECHK"):
                barrier = _UNKNOWN
                for address in asm_operands(site, _WAIT):  # none if ptxas gave it the wrong line
                    barrier = sites.barrier(address)[0], sites.evaluate(address, number).values[lanes[0]]
                self.waits[barrier] += times
            elif instruction.opcode.startswith(("SYNCS.ARRIVE", "UTCBAR", "ARRIVES")):
                for address in asm_operands(site, _ARRIVE):
                    name, *places = sites.barrier(address)
                    local, ranks = (sites.evaluate(place, number).values for place in places)
                    for lane in (lane for lane in lanes if ranks[lane] == 0):  # a peer arrives as this CTA does
                        self.arrivals[name, local[lane]] += times * (1 if places[0] is address else 2)
        self.total: dict[str, float] = defaultdict(float)
        self.total.update((unit, sum(lines.values())) for unit, lines in self.by_line.items())


def _phases(team: list[_Warp], barrier: str, sites: Sites) -> float:
    """How many phases of an array of mbarriers one iteration ends. Warpgroups that take turns each end their own."""
    places = {place for warp in team for place in warp.arrivals if place[0] == barrier}
    arrivals = [round(sum(warp.arrivals.get(place, 0) for warp in team)) for place in places]
    return sum(max(each // sites.arrivals.get(barrier, 1), 1) for each in arrivals)


def _arrivals(team: list[_Warp], barrier: str) -> float:
    return sum(count for warp in team for (name, _), count in warp.arrivals.items() if name == barrier)


def _waits(team: list[_Warp]) -> dict[str, float]:
    """The phases that one iteration waits for, by array of mbarriers. Warps at the same address wait for the same."""
    waits: dict[str, float] = defaultdict(float)
    for place in dict.fromkeys(place for warp in team for place in warp.waits):
        waits[place[0]] += max(warp.waits.get(place, 0) for warp in team)
    return waits


def _ratio(one: list[_Warp], other: list[_Warp], sites: Sites) -> float:
    """The iterations of `other` for each of `one`, or 0. The smaller team is trusted to wait for every phase."""
    found = []
    for waiting, arriving in ((one, other), (other, one)):
        for barrier, waits in _waits(waiting).items():
            if phases := _phases(arriving, barrier, sites):
                trust = any(_UNKNOWN in warp.waits for warp in waiting), len(waiting)
                found.append((trust, waits / phases if waiting is one else phases / waits))
    if found:
        return statistics.median_low(ratio for trust, ratio in found if trust == min(found)[0])
    mine, theirs = (max(warp.waits.get(_NAMED, 0) for warp in team) for team in (one, other))
    return mine / theirs if theirs else 0


def _iterations(teams: list[list[_Warp]], sites: Sites) -> list[float]:
    """Those of each team in a step."""
    work = [[sum(warp.total[key] for warp in team) for key in ("tensor", "bytes", "issue")] for team in teams]
    linked = [work.index(max(work))]
    counts = [float(at in linked) for at in range(len(teams))]
    for known in linked:
        for at, team in enumerate(teams):
            if not counts[at] and team[0].loop.site and (ratio := _ratio(teams[known], team, sites)):
                counts[at] = counts[known] * ratio
                linked.append(at)
    # Where several teams each free some of a ring's stages, its producer keeps up with them all.
    for at in linked[1:]:
        for barrier, waits in _waits(teams[at]).items():
            shares = [count * _arrivals(team, barrier) for team, count in zip(teams, counts, strict=True)]
            if len(teams[at]) == 1 and _UNKNOWN not in teams[at][0].waits and sum(map(bool, shares)) > 1:
                counts[at] = max(counts[at], sum(shares) / sites.arrivals.get(barrier, 1) / waits)
    return counts


def _cycles(step: Iterable[tuple[_Warp, float]], resident: int) -> dict[str, float]:
    step, cycles = list(step), {}
    for unit in UNITS:
        asked = [(warp.number % PARTITIONS, warp.total[unit] * count) for warp, count in step]
        if unit == "latency":  # the other CTAs run in a warp's stalls
            roles: dict[Location | None, list[float]] = defaultdict(list)
            for warp, count in step:
                roles[warp.line].append(warp.total[unit] * count)
            cycles[unit] = max(map(statistics.mean, roles.values())) / resident  # a role's warps may take turns
        elif unit in _PARTITIONED and resident == 1:
            cycles[unit] = PARTITIONS * max(sum(x for at, x in asked if at == each) for each in range(PARTITIONS))
        else:
            cycles[unit] = sum(amount for _, amount in asked)
    return cycles


def _lines(step: list[tuple[_Warp, float]], unit: str, cycles: float) -> dict[Location | None, float]:
    if unit == "latency":
        step = [max(step, key=lambda pair: pair[0].total[unit] * pair[1])]
    shares: dict[Location | None, float] = defaultdict(float)
    for warp, count in step:
        for line, amount in warp.by_line[unit].items():
            shares[line] += amount * count
    return {line: cycles * share / sum(shares.values()) for line, share in shares.items() if share}


def _place(location: Location | None, otherwise: str) -> str:
    return f"{Path(location.file).name}:{location.line}" if location else otherwise


def _spans(numbers: tuple[int, ...]) -> str:
    firsts = [each for each in numbers if each - 1 not in numbers]
    lasts = [each for each in numbers if each + 1 not in numbers]
    return ",".join(f"{a}-{b}" if b > a else f"{a}" for a, b in zip(firsts, lasts, strict=True))
