"""`mla_attention` with each loader, on both architectures."""

import numpy as np
import pytest

import kernellib
import tirx
from tests.devices import device  # noqa: F401
from tests.kernellib.mla_cases import E4M3, SCALE, assert_right, attend, check, latent, random_case
from tirx import spec


def test_two_tiles_share_each_block(device):
    check(device, latent([70, 0, 500, 3], heads=128), scale=0.3)


def test_odd_pages_and_heads(device):
    """There are more sequences than splits, and `q` and `out` have their heads outermost."""
    case = latent([5, 330, 2, 0, 64, 31], new=3, heads=13, dim=320, page_size=3, dtype=np.float16)
    q = np.ascontiguousarray(case.q.transpose(2, 0, 1, 3)).transpose(1, 2, 0, 3)
    out = device.put(np.full((13, 6, 3, 256), np.nan, np.float16).transpose(1, 2, 0, 3))
    assert kernellib.mla_attention(*map(device.put, (q, *case[1:])), scale=0.3, value_dim=256, out=out) is out
    assert_right(case, device.get(out), None, scale=0.3, value_dim=256)


@pytest.mark.parametrize("heads", [16, 40])
def test_fp8_cache_with_its_scale_on_the_device(device, heads):
    case = random_case(1, 500, heads, dim=192, page_size=16, cache_type=E4M3)
    results = attend(device, case, value_dim=128, cache_scale=device.put(np.float32([0.75])))
    assert_right(case, *results, value_dim=128, cache_scale=0.75)


@pytest.mark.parametrize("cache_type", [None, E4M3])
def test_batch_invariant_bits_ignore_the_batch_and_the_other_new_tokens(device, cache_type):
    options = {"scale": 0.5, "value_dim": 128, "batch_invariant": True}
    case = latent([40, 290, 7], new=3, dim=128, page_size=8, cache_type=cache_type)
    out, lse = check(device, case, **options)
    first_token = case._replace(q=case.q[1:2, :1].copy(), table=case.table[1:2].copy(), lengths=np.int32([288]))
    alone, alone_lse = attend(device, first_token, **options)
    assert alone.tobytes() == out[1, 0].tobytes() and alone_lse.tobytes() == lse[1, :, 0].tobytes()


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(("heads", "cache_type"), [(128, "bf16"), (16, "f8e4m3")])
def test_no_spills_and_no_serialised_mma(target, heads, cache_type):
    arguments = spec((4, 1, heads, 576), "bf16"), spec((9, 64, 576), cache_type), spec((4, 9), "i32"), spec(4, "i32")
    with tirx.compile_only(target) as launches:
        kernellib.mla_attention(*arguments, scale=SCALE, return_lse=True)
    resources = launches[0].built.resources
    assert not resources.spill_bytes and not resources.warnings
