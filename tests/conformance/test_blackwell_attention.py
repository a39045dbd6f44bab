"""Blackwell's own forms of attention: pairs, a lone warpgroup, and the bounds that the throughput model gives them."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import kernellib
import tirx
from kernellib.attention import sm100_heuristics
from kernellib.attention.sm100_heuristics import Sm100Config
from tests.devices import Gpu, Simulated
from tests.kernellib import mla_cases
from tests.kernellib.attention_reference import assert_matches, inputs, reference
from tests.kernellib.test_attention import attend, check, integers
from tirx import spec
from tirx.backend_cuda.targets import find_target
from tirx.cuda_tools.throughput import throughput

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2, 3))]


@contextlib.contextmanager
def blackwell(target, seed, config=None, processors=4):
    choose = sm100_heuristics.sm100_config if config is None else lambda *_: config
    with (
        tirx.simulate(target, check="strict", seed=seed, processors=processors),
        mock.patch.object(sm100_heuristics, "sm100_config", choose),
    ):
        yield Simulated(target)


def seen_in_table(sequence, head, query, key, table):
    return table[sequence, query, key] != 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("target", "tile_m"), [("sm_100a", 256), pytest.param("sm_103a", 128, marks=pytest.mark.exhaustive)]
)
def test_a_pair_divides_the_rows_of_packed_sequences(target, tile_m, seed):
    """In some tiles the second CTA has no rows. The mask's table ends where the longest sequence does."""
    starts, table = integers(0, 530, 530, 531, 830), np.random.default_rng(seed).integers(0, 4, (4, 530, 530), np.uint8)
    q, k, v = inputs(1, 830, 830, seed=seed)
    options = {"starts_q": starts, "starts_k": starts, "mask": seen_in_table, "data": table, "causal": True}
    with blackwell(target, seed, Sm100Config(tile_m, 128, 4, 2, 40, tile_m // 256, "rows")) as device:
        out, lse = attend(device, q[0] * 4, k[0], v[0], kernellib.flash_attention_varlen, **options)
    for i in 0, 2, 3:

        def change(scores, batch, head, query, key, i=i):
            return np.where(table[i, query, key], scores, -np.inf)

        rows = slice(*starts[i : i + 2])
        expected = reference(q[:, rows] * 4, k[:, rows], v[:, rows], causal=True, change=change)
        assert_matches(out[None, rows], lse[None, :, rows], *expected)


def check_rising_maxima(device, batch, queries, keys, heads, kv_heads, dim, dim_v, seed=0, **options):
    q, k, v = inputs(batch, queries, keys, heads, kv_heads, dim, seed=seed, dim_v=dim_v)
    k[:, : keys // 3] *= 8
    check(device, q, k, v, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("target", "shape", "options"),
    [
        ("sm_100a", (1, 140, 400, 6, 3, 256, 256), {"causal": True, "sinks": np.float32([0, 9, -3, 1, 20, 2])}),
        ("sm_103a", (2, 100, 300, 3, 1, 64, 64), {"window": (150, 3)}),
        ("sm_100a", (1, 300, 520, 3, 1, 64, 64), {"causal": True}),
        pytest.param("sm_103a", (1, 300, 400, 4, 2, 184, 120), {"softcap": 9.0}, marks=pytest.mark.exhaustive),
        pytest.param("sm_100a", (1, 260, 400, 3, 3, 128, 128), {"causal": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_maxima_that_rise_in_later_blocks(target, shape, options, seed):
    with blackwell(target, seed, processors=2) as device:
        check_rising_maxima(device, *shape, seed, **options)


@pytest.mark.parametrize(
    ("target", "value"),
    [("sm_100a", np.nan), ("sm_103a", np.nan), pytest.param("sm_100a", np.inf, marks=pytest.mark.exhaustive)],
)
def test_a_nan_score_spoils_its_row_whichever_unit_takes_its_exponential(target, value):
    q, k, v = inputs(32, 100, 256)
    k[np.arange(32), np.arange(32) * 7, 0] = value
    with blackwell(target, 0) as device:
        out, _ = attend(device, abs(q) + q.dtype.type(1), k, v, window=(300, 300))
    assert np.isnan(out.astype(np.float32)).all()


@pytest.mark.exhaustive
def test_a_pair_in_fp8_gives_the_bits_of_one_cta():
    q, k, v = inputs(1, 200, 400, heads=2, kv_heads=1, dim=256, dim_v=128, dtype=ml_dtypes.float8_e4m3fn)
    results = []
    for config in None, Sm100Config(128, 128, 4, 1, 44):
        with blackwell("sm_100a", 0, config) as device:
            results.append([x.tobytes() for x in attend(device, q, k, v, causal=True)])
    assert results[0] == results[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_mla_pairs_with_padded_heads_and_boxes_that_the_length_cuts(seed):
    case = mla_cases.latent([257, 1, 130, 384, 0, 177], 3, 37, 448, page_size=48, dtype=np.float16, seed=seed)
    case.table[3, 2] = -1
    with blackwell("sm_103a", seed) as device:
        mla_cases.check(device, case, scale=0.3, value_dim=256)


@pytest.mark.parametrize("seed", SEEDS)
def test_mla_of_few_heads_from_an_fp8_cache(seed):
    case = mla_cases.latent([257, 1, 530, 0], 1, 13, page_size=48, cache_type=ml_dtypes.float8_e4m3fn, seed=seed)
    with blackwell("sm_100a", seed, processors=2) as device:
        mla_cases.check(device, case, scale=0.3)


def prefill(dim=128, kv_heads=8, dtype="bf16", **options):
    kv = spec((4, 8192, kv_heads, dim), dtype)
    kernellib.flash_attention(spec((4, 8192, 32, dim), dtype), kv, kv, **options)


def paged(dim=128, page_size=16, dtype="bf16", tokens=(2000,), **options):
    cache, table = spec((9999, page_size, 8, dim), dtype), (spec((64, 512), "i32"), spec(64, "i32"))
    starts = spec(65, "i32") if len(tokens) == 1 else None
    kernellib.paged_attention(spec((*tokens, 32, dim), "bf16"), cache, cache, *table, starts_q=starts, **options)


def mla(heads=128, dtype="bf16"):
    table = spec((64, 512), "i32"), spec(64, "i32")
    kernellib.mla_attention(spec((64, 1, heads, 576), "bf16"), spec((9999, 64, 576), dtype), *table, scale=0.1)


def built(target, call, **options):
    with tirx.compile_only(target) as launches:
        call(**options)
    return launches[0].built


BOUNDS = {
    "prefill": ("sm_100a", prefill, {"causal": True}, "tensor_share", 0.75),
    "fp8": ("sm_100a", prefill, {"dtype": "f8e4m3"}, "tensor_share", 0.75),
    "dim 64": ("sm_100a", prefill, {"dim": 64, "causal": True}, "tensor_share", 0.75),
    "fp8 on sm_103a": ("sm_103a", prefill, {"dtype": "f8e4m3"}, "tensor_share", 0.75),
    "ragged": ("sm_100a", paged, {"page_size": 64}, "tensor_share", 0.75),
    "mla": ("sm_100a", mla, {}, "tensor_share", 0.75),
    "mla of fp8": ("sm_100a", mla, {"heads": 16, "dtype": "f8e4m3"}, "memory_share", 0.9),
    "decode": ("sm_100a", paged, {"dtype": "f8e4m3", "tokens": (64, 1)}, "memory_share", 0.9),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", BOUNDS)
def test_modelled_bounds(name):
    target, call, options, share, least = BOUNDS[name]
    kernel = built(target, call, **options)
    assert not kernel.resources.spill_bytes and not kernel.resources.warnings
    assert getattr(throughput(kernel), share) >= least


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize(("page_size", "dtype"), [(16, "bf16"), (1, "bf16"), (16, "f8e4m3")])
def test_ragged_variants_do_not_spill(target, dim, page_size, dtype):
    kernel = built(target, paged, dim=dim, page_size=page_size, dtype=dtype, window=300, return_lse=True)
    assert not kernel.resources.spill_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(2, 2100, 2300, 8, 2, 128, 128), (1, 4096, 4500, 3, 3, 192, 128), (2, 1000, 3000, 4, 2, 256, 256)],
    ids=str,
)
def test_pairs_on_a_gpu(shape):
    device = Gpu()
    if not find_target(device.target).has("tcgen05"):
        pytest.skip("needs tcgen05")
    check_rising_maxima(device, *shape, causal=True)
