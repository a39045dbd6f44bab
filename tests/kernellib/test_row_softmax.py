"""What Blackwell's softmax is made of, and the configurations that it is given."""

import itertools

import numpy as np
import pytest

import tirx
from kernellib.attention.heuristics import AttentionShape
from kernellib.attention.sm100_heuristics import sm100_config
from kernellib.parts.attention.row_softmax import exp2_polynomial
from tirx import cuda
from tirx import lang as T
from tirx.backend_cuda.targets import find_target


@tirx.kernel
def polynomial(x: T.Tensor, out: T.Tensor, scale: T.f32, offset: T.f32) -> None:
    T.launch(grid=x.shape[0] // 1024, threads=128)
    tile = T.registers(1024, T.f32, T.spread())
    T.copy(tile, x.tile(tile.shape, (T.cta_id(),)))
    T.copy(out.tile(tile.shape, (T.cta_id(),)), T.map(exp2_polynomial, tile, scale, offset, rule="f32x2"))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.125, -37.3)])
def test_the_polynomial_is_close_and_keeps_masks(scale, offset):
    x = np.concatenate([np.linspace(-1, 1, 2048), np.linspace(-125, 126, 2048)]).astype(np.float32)
    x[:5] = np.nan, -np.inf, -3e30, -128, -127.001
    x = (x - offset) / scale
    out = np.empty_like(x)
    with tirx.simulate("sm_100a"):
        polynomial(x, out, scale, offset)
    assert (out[:5] == 0).all()
    assert np.abs(out[5:] / np.exp2(x[5:].astype(np.float64) * scale + offset) - 1).max() < 8.5e-5


@tirx.kernel
def load_with_max(x: T.Tensor, out: T.Tensor, maxima: T.Tensor, least: T.Tensor) -> None:
    T.launch(grid=1, threads=128)
    with cuda.tensor_memory() as tmem:
        held, tile = tmem.tensor((128, 96), T.f32), T.registers((128, 96), T.f32, cuda.row_per_thread)
        T.copy(held, x.tile(held.shape, (0, 0)))
        row_max = T.registers_like(tile, shape=(128, 1))
        T.copy(tile, held, row_max=row_max)
        T.copy(out.tile(tile.shape, (0, 0)), tile)
        T.copy(maxima.tile(row_max.shape, (0, 0)), row_max)
        least[T.thread_id()] = cuda.ptx(
            "tcgen05.ld.red.sync.aligned.32x32b.x4.min.s32 $words, $result, [$address];", returns=T.i32,
            words=cuda.Registers(T.registers(4, T.i32), 4, "write"), address=held.base["address"] + (T.warp_id() << 21),
        )  # fmt: skip
        cuda.wait_tmem_loads()


def test_a_load_from_tensor_memory_gives_each_rows_maximum():
    x = np.random.default_rng(0).standard_normal((128, 96), np.float32)
    x[1, 40], x[2], x[3] = np.nan, np.nan, -np.inf
    out, maxima, least = np.empty_like(x), np.empty((128, 1), np.float32), np.empty(128, np.int32)
    with tirx.simulate("sm_103a", check="strict"):
        load_with_max(x, out, maxima, least)
    np.testing.assert_array_equal(out, x)
    np.testing.assert_array_equal(maxima[:, 0], x.max(1))
    np.testing.assert_array_equal(least, x.view(np.int32)[:, :4].min(1))
    with tirx.simulate("sm_100a"), pytest.raises(tirx.TirxError, match=r"sm_100a has no tcgen05\.ld\.red"):
        load_with_max(x, out, maxima, least)


def test_every_config_fits_in_shared_and_tensor_memory():
    target, dims = find_target("sm_100a"), range(16, 257, 16)
    for dim_qk, dim_v, queries, fp8, ratio in itertools.product(dims, dims, (9, 8192), (False, True), (1, 2)):
        shape = AttentionShape(8, queries, 8192, dim_qk, dim_v, False, fp8)
        config, (width, v_width) = sm100_config(shape, ratio, False, target), shape.padded()[3:5]
        q_row = 2 * max(v_width, width // 2) if fp8 else 2 * width
        block = config.tile_n * width * (2 - fp8) // (2 if config.pair else 1)
        assert config.q_stages * config.tile_m * q_row + config.kv_stages * block + 2048 <= target.shared_bytes
        assert 2 * config.tile_n + config.tile_m // 128 * v_width <= 512
