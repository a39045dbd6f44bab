"""The GEMM for GPUs that have only `mma.sync`. Any GPU can run it, so the GPU tests pick it by hand."""

import numpy as np
import pytest

import kernellib
import tirx
from kernellib.matmul import api, sm80_heuristics
from tests.devices import Gpu
from tests.kernellib.problems import Problem, prepare
from tirx.backend import find_target
from tirx.tools.mutate import mutate

CASES = [
    ("sm_80", Problem((136, 200, 200), out="bf16", fused=True)),
    ("sm_86", Problem((33, 144, 72), "f16", orders="FC", batch=(2,), gated=True, out="f16")),
    ("sm_120a", Problem((3, 77, 840), fused=True)),
    ("sm_80", Problem((250, 512, 328), orders="CC", out="bf16", fused=True)),
    ("sm_121a", Problem((136, 136, 448), "nvfp4")),
    ("sm_120a", Problem((9, 256, 416), "mxfp8", gated=True, tiled=True, out="bf16")),
    ("sm_89", Problem((130, 136, 272), "fp8_1x128")),
    ("sm_89", Problem((9, 144, 1040), "fp8_row", gated=True, out="bf16")),
]


@pytest.mark.parametrize(("target", "problem"), CASES)
@pytest.mark.slow
def test_simulated(target, problem):
    call, expected = prepare(problem)
    with tirx.simulate(target, check="strict", processors=4 if problem.extents[0] == 250 else 6) as run:
        result = call()
    expected.check(result)
    assert "mma.sync" in run.launches[-1].built.ptx
    assert run.launches[-1].built.resources.spill_bytes == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("problem", [Problem((40, 128, 840)), Problem((9, 64, 1408), "mxfp8", tiled=True)])
def test_every_mutant_of_the_tma_ring_is_caught(problem):
    harmless = {
        r"fence.mbarrier_init": "without a cluster, the CTA's barrier publishes them",
        r"remove bar.warp.sync": "the lanes have not parted since their `ldmatrix`",
    }
    if problem.format == "mxfp8":
        harmless[r"fence.proxy.async"] = "in the PTX the MMAs have used the loads by then, though ptxas may move them"
    outcomes = mutate(prepare(problem)[0], "sm_120a", seeds=(0, 1), harmless=harmless, processors=1)
    assert sum("self.empty" in str(outcome) for outcome in outcomes) >= 2
    assert not [str(outcome) for outcome in outcomes if outcome.verdict not in ("caught", "harmless")]


def test_fp8_needs_a_gpu_that_has_it():
    a, scale = tirx.spec((64, 64), "f8e4m3"), tirx.spec(1, "f32")
    with tirx.compile_only("sm_86"), pytest.raises(tirx.TirxError, match="no kernel for sm_86"):
        kernellib.scaled_gemm(a, a.T, scale, scale)


LARGE = [
    Problem((1500, 1304, 1000), out="bf16", fused=True),
    Problem((1504, 1312, 520), "f16", orders="FC", gated=True),
    Problem((16, 1024, 4096)),
    Problem((60, 1024, 4096), out="bf16"),
    Problem((1100, 1536, 528), "fp8_1x128", gated=True),
    Problem((4096, 4096, 1096), out="bf16"),
    Problem((2100, 4000, 1000), orders="CC", out="bf16", fused=True),
    Problem((1100, 1536, 1120), "mxfp4", gated=True),
]


@pytest.mark.gpu
@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize("problem", [problem for _, problem in CASES] + LARGE)
def test_on_the_gpu(problem, tma, monkeypatch):
    monkeypatch.setattr(api, "architecture", lambda target: "sm80")
    monkeypatch.setattr(sm80_heuristics, "sm80_takes_tma", lambda *_: tma)
    gpu = Gpu()
    if tma and not find_target(gpu.target).has("tma"):
        pytest.skip("needs TMA")
    if problem.format in ("mxfp8", "mxfp4", "nvfp4") and not find_target(gpu.target).has("mma.block_scale"):
        pytest.skip("needs block-scaled mma.sync")
    call, expected = prepare(problem, gpu.put)
    result = gpu.get(call())
    expected.check(result, gpu=True)
    assert all(np.array_equal(gpu.get(call()), result) for _ in range(20))
