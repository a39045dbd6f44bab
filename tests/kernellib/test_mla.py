"""`mla_attention`. These simulated cases share two kernels; `conformance/test_mla_variants.py` has the others."""

import numpy as np
import pytest

import kernellib
import tirx
from tests.devices import Gpu
from tests.kernellib.attention_reference import BF16
from tests.kernellib.mla_cases import E4M3, attend, check, latent, random_case
from tirx import TirxError, spec


def test_split_and_whole_sequences_with_speculative_tokens(hopper):
    """The first token of the second sequence sees no key. The large scale makes `row_max` rise."""
    check(hopper, latent([450, 1, 0, 33], new=2, dtype=np.float16), scale=0.3)


def test_tables_and_lengths_are_not_trusted(hopper):
    case = latent([64, 64, 40], page_size=16, dtype=np.float16)
    case.lengths[:2] = 2**31 - 1, -(2**31)
    case.table[0, 1], case.table[2, 0] = -1, len(case.cache)
    check(hopper, case)


def _arguments(**changes):
    given = {"q": spec((2, 1, 16, 576), "bf16"), "cache": spec((8, 64, 576), "bf16"), "scale": 0.1}
    return given | {"page_table": spec((2, 4), "i32"), "lengths": spec(2, "i32")} | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": spec((2, 16, 576), "bf16")}, "`q` must have 4 dimensions"),
        ({"q": spec((2, 1, 16, 288), "bf16")}, "multiple of 64 up to 576, not 288"),
        ({"q": spec((2, 1, 16, 576), "bf16", (9232, 9232, 577, 1))}, "`q` must be contiguous"),
        ({"cache": spec((8, 64, 576), "f16")}, "`cache` must be bf16"),
        ({"cache": spec((8, 64, 512), "bf16")}, "`cache` must have the shape"),
        ({"cache": spec((8, 0, 576), "bf16")}, "page_size ≥ 1"),
        ({"page_table": spec((3, 4), "i32")}, "a row for each of 2 sequences"),
        ({"page_table": spec((2, 1 << 26), "i32")}, "too many"),
        ({"lengths": spec(2, "i64")}, "`lengths` must be i32"),
        ({"value_dim": 576}, "`value_dim` must be"),
        ({"scale": 0}, "`scale` must be a positive number"),
        ({"scale": None}, "`scale` must be a positive number"),
        ({"cache_scale": 2.0}, "for an FP8 cache"),
        ({"batch_invariant": "yes"}, "`batch_invariant` must be"),
        ({"out": spec((2, 1, 16, 576), "bf16")}, "`out` must have the shape"),
    ],
)
def test_refuses(changes, message):
    with tirx.compile_only("sm_90a") as launches, pytest.raises(TirxError, match=message):
        kernellib.mla_attention(**_arguments(**changes))
    assert not launches


@pytest.mark.parametrize("target", ["sm_80", "sm_120a", "gfx942"])
def test_names_the_gpu_that_it_cannot_serve(target):
    with tirx.compile_only(target), pytest.raises(TirxError, match=f"mla_attention has no kernel for {target}"):
        kernellib.mla_attention(**_arguments())


def test_few_heads_of_an_fp8_cache(device):
    """The long sequence is split, and goes round the ring. The large scale makes `row_max` rise."""
    case = latent([1, 700, 0, 33], new=2, heads=5, page_size=3, cache_type=E4M3)
    case.table[1, 7] = -1
    check(device, case, scale=0.3)


def test_no_queries_launch_nothing():
    with tirx.compile_only("sm_90a") as launches:
        out = kernellib.mla_attention(**_arguments(q=spec((2, 0, 16, 576), "bf16")))
    assert out.shape == (2, 0, 16, 512) and not launches


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "new"), [(5, 2), (16, 1), (16, 4), (20, 3), (64, 2), (128, 1), (128, 2)])
@pytest.mark.parametrize(("page_size", "cache_type"), [(64, BF16), (16, BF16), (1, BF16), (64, E4M3), (1, E4M3)])
def test_long_contexts_on_the_gpu(heads, new, page_size, cache_type):
    case = random_case(heads + new, 20_000, heads, new=new, page_size=page_size, cache_type=cache_type)
    check(Gpu(), case)
    check(Gpu(), case, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("cache_type", [BF16, E4M3])
def test_more_sequences_than_sms_on_the_gpu(heads, cache_type):
    case = latent(np.random.default_rng(0).integers(0, 600, 300), heads=heads, cache_type=cache_type)
    out, _ = check(Gpu(), case)
    assert out.tobytes() == attend(Gpu(), case)[0].tobytes()
