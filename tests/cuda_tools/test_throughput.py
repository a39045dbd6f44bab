"""The throughput model, on kernels whose cycles can be worked out on paper."""

import runpy
from pathlib import Path

import pytest

import kernellib
import tirx
from kernellib.__main__ import main as kernellib_main
from tirx import cuda
from tirx import lang as T
from tirx.tools.cli import main


@tirx.kernel
def exponentials(x: T.Tensor, steps: T.i32, *, stride: int, unroll: int) -> None:
    T.launch(grid=1, threads=128)
    words, total = T.shared(4096, T.f32), T.f32(0)
    T.fill(words, 1)
    T.sync()
    for step in T.loop(steps, unroll=unroll):
        for i in T.loop(4, unroll=1):
            total += T.exp2(words[T.lane_id() * stride + step % 32 + i * 64], fast=True)
        if step == steps - 7:
            x[T.thread_id()] = total


@pytest.mark.parametrize(("stride", "unroll", "ways"), [(1, 1, 1), (16, 4, 16)])
def test_a_step_is_an_iteration_of_the_python_loop(stride, unroll, ways):
    built = exponentials.compile(tirx.spec(128, "f32"), 5, stride=stride, unroll=unroll, target="sm_80")
    result = tirx.throughput(built)
    assert (result.cycles["MUFU"], result.cycles["shared"]) == (4 * 128 / 16, 4 * 4 * ways)
    assert result.bytes == 0  # the store is rare
    assert (result.bottleneck == "shared") == (ways == 16)
    (line,) = result.lines["MUFU"]
    assert "T.exp2" in line.text
    assert "for step" in result.roles[0].loop.text


@tirx.kernel
def turns(x: T.Tensor, out: T.Tensor, steps: T.i32) -> None:
    """Two warps take the stages of one loader in turn."""
    T.launch(grid=1, threads=96)
    stages, ring = T.shared((2, 32, 32), T.f32), cuda.Pipeline(2, consumers=32)
    cuda.publish_barriers()
    with T.role(0):
        if T.elect():
            for step in T.loop(2 * steps, unroll=2):
                stage = ring.acquire()
                ring.full[stage].arrive(expect=stages[0].nbytes)
                T.copy(stages[stage], x.tile((32, 32), (step, 0)), barrier=ring.full[stage], scope=T.thread)
    with T.role(range(1, 3)) as scope:
        total, own = T.f32(0), scope.warp_rank
        for step in T.loop(steps, unroll=1):
            ring.full[own].wait(step & 1)
            for row in T.unroll(32):
                total += stages[own, row, T.lane_id()]
            ring.empty[own].arrive()
        out[T.thread_id()] = total


def test_barriers_give_the_roles_their_pace():
    result = tirx.throughput(turns.compile(tirx.spec((640, 32), "f32"), tirx.spec(96, "f32"), 10, target="sm_90a"))
    assert [(role.warps, role.iterations) for role in result.roles] == [((0,), 1), ((1, 2), 0.5)]
    assert (result.bytes, result.cycles["shared"]) == (4096, 32)


@tirx.kernel
def side_by_side(out: T.Tensor, steps: T.i32) -> None:
    """Each of two warps waits for two others of its own."""
    T.launch(grid=1, threads=192)
    full = cuda.Barriers(2, 64)
    cuda.publish_barriers()
    with T.role(range(2)) as scope:
        for step in T.loop(steps, unroll=1):
            full[scope.warp_rank].wait(step & 1)
    with T.role(range(2, 6)) as scope:
        for step in T.loop(steps, unroll=1):
            out[step, T.thread_id()] = 1
            full[scope.warp_rank // 2].arrive()


def test_warps_of_one_role_wait_for_barriers_of_their_own():
    result = tirx.throughput(side_by_side.compile(tirx.spec((10, 192), "f32"), 10, target="sm_90a"))
    assert [role.iterations for role in result.roles] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "rate", "operand_rows"), [("sm_90a", 2048, 2 * (64 + 256)), ("sm_100a", 4096, 256)])
def test_a_large_gemm(target, rate, operand_rows):
    """A step is 128×256×64. A CTA loads its half of B; on Hopper each warpgroup reads all of it."""
    with tirx.compile_only(target) as launches:
        kernellib.gemm(tirx.spec((8192, 8192), "bf16"), tirx.spec((8192, 8192), "bf16").T)
    result = tirx.throughput(launches[0].built)
    assert (result.multiply_adds, result.bytes) == (128 * 256 * 64, (128 + 128) * 64 * 2)
    assert (result.bottleneck, result.bound, result.tensor_share) == ("tensor", 128 * 256 * 64 / rate, 1)
    assert result.cycles["shared"] == operand_rows * 64 * 2 / 128


@pytest.mark.slow
def test_a_loop_of_wgmma_that_ptxas_unrolled():
    gemm = runpy.run_path(str(Path(__file__).parents[2] / "examples/04_hopper_gemm.py"))["gemm"]
    a, out = tirx.spec((256, 512), "bf16"), tirx.spec((256, 256), "f32")
    assert tirx.throughput(gemm.compile(a, a.T, out, target="sm_90a")).multiply_adds == 128 * 256 * 64


def test_the_command_prints_the_bottleneck_and_its_lines(capsys):
    arguments = ["f32[128]", "5", "stride=16", "unroll=4", "--target", "sm_80", "--show", "throughput"]
    assert not main(["compile", f"{__file__}:exponentials", *arguments])
    assert "bottleneck: shared, 256 cycles a step\n      256  test_throughput.py:" in capsys.readouterr().out


def test_what_is_not_a_compiled_kernel_is_refused():
    with pytest.raises(tirx.TirxError, match="takes a compiled kernel"):
        tirx.throughput(exponentials)


@pytest.mark.slow
def test_the_table_of_bounds(capsys):
    assert kernellib_main(["bounds", "GEMM 8192³, bf16"]) == 0
    assert "| GEMM 8192³, bf16 | 100% of tensor | 512 | tensor 512, L2 318, shared 256 |" in capsys.readouterr().out
