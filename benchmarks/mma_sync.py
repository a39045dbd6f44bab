"""Times the `mma.sync` GEMM and attention on any NVIDIA GPU, with the configuration that each target gets.

    python benchmarks/mma_sync.py [--sweep] [gemm] [attention] [limits]

The kernels are compiled with Ampere's instructions alone, but for TMA. `chosen` lists the targets whose heuristic picks
a row, and `fits` those whose shared memory holds as many of its CTAs on an SM as ran here: only for those does the time
count. `limits` times the MMAs with nothing else, and with their `ldmatrix`. Operands of ones draw less power.

The first figure is sustained, in turns with the peer. The one at rest follows a pause, before power slows the clock.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tirx
from kernellib import timing
from kernellib.attention import heuristics as attention_heuristics
from kernellib.attention.heuristics import AttentionShape, WarpAttentionConfig
from kernellib.attention.sm80 import attention_sm80
from kernellib.matmul.heuristics import GemmProblem
from kernellib.matmul.sm80 import sm80_gemm
from kernellib.matmul.sm80_heuristics import sm80_config, sm80_takes_tma
from kernellib.parts import DenseKV, GemmConfig
from tirx import cuda
from tirx import lang as T
from tirx.backend import backend_of, find_target
from tirx.runtime import gpus

TARGETS = [find_target(name) for name in ("sm_80", "sm_86", "sm_120a")]  # sm_89 chooses as sm_86 does
GEMMS = [(4096, 4096, 4096), (8192, 8192, 8192), (4224, 6144, 4096), (2048, 6144, 1024)]
ATTENTIONS = [(4, 4096, 16, dim, causal) for dim in (128, 64) for causal in (False, True)]
PAUSE_SECONDS = 0.2
GEMM_SWEEP = [
    (GemmConfig(*tiles), warps, tma)
    for tma in (False, True)
    for tiles, warps in [
        ((128, 256, 64, 3), (2, 4)), ((128, 256, 32, 4), (2, 4)),
        ((128, 256, 64, 2), (2, 4)), ((256, 128, 64, 3), (4, 2)), ((192, 256, 32, 3), (2, 4)),
        ((128, 128, 64, 2), (2, 2)), ((128, 128, 32, 3), (2, 2)), ((128, 128, 32, 5), (2, 2)),
        ((128, 128, 64, 3), (2, 2)),
    ]
]  # fmt: skip
ATTENTION_SWEEP = {
    128: [(128, 64, 4), (128, 32, 4), (64, 64, 4)],
    64: [(128, 96, 4), (128, 64, 4)],
}


class Candidate(NamedTuple):
    label: str
    chosen: list[str]
    threads: int
    call: Callable[..., Any]  # of a kernel or its `compile`, the inputs and the output


class Contest(NamedTuple):
    title: str
    flops: float
    kernel: tirx.Kernel
    make_inputs: Callable[[], tuple[torch.Tensor, ...]]
    peer_name: str
    peer: Callable[..., torch.Tensor]
    candidates: list[Candidate]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ones(*shape: int) -> torch.Tensor:
    return randn(*shape).fill_(1)


@tirx.kernel
def only_mmas(x: T.Tensor, out: T.Tensor, steps: T.i32, *, rows: int, ldmatrix: bool) -> None:
    """Eight warps on each SM multiply the same 32 columns again and again."""
    T.launch(grid=T.processors(), threads=256)
    a, b = (T.shared((extent, 32), x.dtype, T.operand()) for extent in (rows, 256))
    T.copy(a, x.tile(a.shape, (0, 0)))
    T.copy(b, x.tile(b.shape, (1, 0)))
    acc, operands = T.fill(T.accumulator((rows, 256), warps=(2, 4)), 0), [a, b.T]
    if not ldmatrix:
        operands = [T.registers(s.shape, s.dtype, cuda.warp_grid(2, 4, name)) for s, name in ((a, "a"), (b.T, "b"))]
        T.copy(operands[0], a)
        T.copy(operands[1], b.T)
    for _ in T.loop(steps, unroll=1):
        T.gemm(acc, *operands, rule="mma_sync_shared" if ldmatrix else "mma_sync")
    T.copy(out.tile(acc.shape, (T.cta_id(), 0)), acc)


def limits(steps: int = 1024) -> None:
    sms = gpus.current().processors
    out = randn(sms * 192, 256).float()
    for make in randn, ones:
        print(f"\nthe MMAs alone, of {make.__name__}")
        for rows, ldmatrix in (128, False), (128, True), (192, True):
            call = functools.partial(only_mmas, out=out, steps=steps, rows=rows, ldmatrix=ldmatrix)
            (seconds,) = timing.compare({"": call}, lambda make=make: (make(512, 32),), rounds=3).values()
            label = f"{rows // 2}×64 for each warp" + ", with ldmatrix" * ldmatrix
            print(f"  {label:38} {2 * sms * rows * 256 * 32 * steps / seconds / 1e12:4.0f} TFLOP/s", flush=True)


def with_choosers(choose: Callable[[Any], Any], sweep: list[Any]) -> Iterator[tuple[Any, list[str]]]:
    chosen = {target.name: choose(target) for target in TARGETS}
    for each in dict.fromkeys([*chosen.values(), *sweep]):
        yield each, [name for name, choice in chosen.items() if choice == each]


def gemm_contest(m: int, n: int, k: int, sweep: bool, make: Callable[..., torch.Tensor] | None = None) -> Contest:
    def call(config: GemmConfig, warps: tuple[int, int], tma: bool, kernel: Any, *tensors: Any) -> Any:
        return kernel(
            *tensors, *[None] * 8, config=config, warps=warps, activation=None, tma=tma, whole_vectors=not tma
        )

    problem = GemmProblem(1, m, n, k, sms=gpus.current().processors)

    def choose(target: tirx.ir.Target) -> tuple[Any, ...]:
        config, warps = sm80_config(problem, target.shared_bytes)
        return config, warps, sm80_takes_tma(target, config, problem.dtype)

    candidates = [
        Candidate(
            f"{each.tile_m}×{each.tile_n}×{each.tile_k}, {each.stages} stages, {warps[0]}×{warps[1]} warps"
            + ", TMA" * tma,
            chosen, 32 * warps[0] * warps[1], functools.partial(call, each, warps, tma),
        )
        for (each, warps, tma), chosen in with_choosers(choose, GEMM_SWEEP * sweep)
        if not tma or gpus.current().target.has("tma")
    ]  # fmt: skip
    title, flops, make = f"GEMM {m}×{n}×{k}" + ", of ones" * (make is ones), 2 * m * n * k, make or randn
    return Contest(title, flops, sm80_gemm, lambda: (make(m, k), make(n, k).T), "cuBLAS", torch.matmul, candidates)


def attention_contest(batch: int, length: int, heads: int, dim: int, causal: bool, sweep: bool) -> Contest:
    shape = AttentionShape(batch * heads, length, length, dim, dim, causal)
    scalars = dim**-0.5, None, None, 0 if causal else None, attention_heuristics.raster_group(shape, batch * heads, 1)
    constants = {"loader": DenseKV, "dim_qk": dim, "dim_v": dim, "fold_scale": True, "score": None, "mask": None}

    def call(config: WarpAttentionConfig, kernel: Any, *tensors: Any) -> Any:
        return kernel(*tensors, *[None] * 6, *scalars, config=config, **constants)

    def peer(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in qkv)
            return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    def make_inputs() -> tuple[torch.Tensor, ...]:
        return tuple(randn(batch, length, heads, dim) for _ in "qkv")

    others = [WarpAttentionConfig(*each) for each in ATTENTION_SWEEP[dim] * sweep]
    candidates = [
        Candidate(
            f"{each.tile_m}×{each.tile_n}, {each.warps} warps", chosen, 32 * each.warps, functools.partial(call, each)
        )
        for each, chosen in with_choosers(functools.partial(attention_heuristics.sm80_config, shape), others)
    ]
    title = f"attention {batch} × {length}, {heads} heads, dim {dim}" + ", causal" * causal
    flops = 4 * batch * heads * length**2 * dim / (1 + causal)
    return Contest(title, flops, attention_sm80, make_inputs, "FlashAttention-2", peer, candidates)


def run(contest: Contest, own: tirx.ir.Target) -> None:
    inputs = contest.make_inputs()
    expected = contest.peer(*inputs)
    out = expected.new_empty(expected.shape)
    calls, notes = {contest.peer_name: contest.peer}, {}
    print(f"\n{contest.title}")
    for each in contest.candidates:
        try:
            used = each.call(contest.kernel.compile, *inputs, out).resources
            each.call(contest.kernel, *inputs, out.fill_(float("nan")))
        except tirx.TirxError as error:
            print(f"  {each.label}: FAILED: {error}")
            continue
        if not (error := float((out.float() - expected.float()).norm() / expected.float().norm())) < 2**-7:
            print(f"  {each.label}: WRONG, by a relative error of {error:.3g}")
            continue
        here, *there = (
            backend_of(target).occupancy(target, each.threads, used.registers, used.shared_bytes, 0)
            for target in (own, *TARGETS)
        )
        fits = " ".join(target.name for target, ctas in zip(TARGETS, there, strict=True) if ctas >= here)
        notes[each.label] = f"{here} CTAs; {used}; fits: {fits or '-'}; chosen: {' '.join(each.chosen) or '-'}"
        calls[each.label] = lambda *inputs, each=each: each.call(contest.kernel, *inputs, out)
    seconds = timing.compare(calls, contest.make_inputs, rounds=5)
    for label, taken in seconds.items():
        ratio = seconds[contest.peer_name] / taken
        time.sleep(PAUSE_SECONDS)
        rested = timing.compare({label: calls[label]}, contest.make_inputs, rounds=3)[label]
        rates = (
            f"{contest.flops / taken / 1e12:4.0f} TFLOP/s  {ratio:.2f}  {contest.flops / rested / 1e12:4.0f} at rest"
        )
        print(f"  {label:38} {rates}  {notes.get(label, '')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="gemm, attention or limits; by default the first two")
    parser.add_argument("--sweep", action="store_true", help="try other configurations too")
    options = parser.parse_args()
    families = options.families or ["gemm", "attention"]
    if unknown := set(families) - {"gemm", "attention", "limits"}:
        parser.error(f"unknown family {unknown.pop()!r}")
    gpu = gpus.current()
    own, portable = gpu.target, TARGETS[0].features | {"tma", "mbarrier", "elect"}
    gpu.target = dataclasses.replace(own, features=own.features & portable)
    print(gpu.name)
    contests = [gemm_contest(*shape, options.sweep) for shape in GEMMS if "gemm" in families]
    contests += [gemm_contest(*GEMMS[0], options.sweep, ones)] * ("limits" in families)
    contests += [attention_contest(*shape, options.sweep) for shape in ATTENTIONS if "attention" in families]
    with ThreadPoolExecutor(16) as pool:  # NVRTC runs without the GIL. `run` reports whatever fails here
        for contest in contests:
            if contest.kernel is attention_sm80 or contest is contests[0]:  # all the GEMMs share their kernels
                inputs = contest.make_inputs()
                for each in contest.candidates:
                    pool.submit(each.call, contest.kernel.compile, *inputs, inputs[0])
    for contest in contests:
        run(contest, own)
    if "limits" in families:
        limits()


if __name__ == "__main__":
    main()
