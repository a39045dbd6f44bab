"""Every variant of the paged kernel, its mutants, and on a GPU the large cases and PyTorch's own accuracy."""

import ml_dtypes
import numpy as np
import pytest
import torch

import kernellib
import tirx
from tests.devices import Simulated, device  # noqa: F401
from tests.kernellib.paged_cases import RAGGED_BATCHES, attend, check, paged
from tirx.tools.mutate import mutate

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
VARIANTS = [
    {"dim": 64, "new": 8, "dtype": np.float16},
    {"dim": 64, "cache_type": E5M2},
    {"dim": 80, "cache_type": E4M3, "dtype": np.float16},
    {"dim": 96, "page_size": 64},
    {"dim": 128, "page_size": 100},
    {"dim": 128, "new": 9},
    {"dim": 128, "cache_type": E4M3, "new": 5},
    {"dim": 256, "page_size": 48, "dtype": np.float16},
    {"dim": 256, "cache_type": E4M3},
]


@pytest.mark.sweep
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_variants(device, variant):
    check(device, paged([1100, 7, 0, 260], **variant))


@pytest.mark.parametrize("dim", [16, 48, 96])
def test_an_fp8_cache_whose_strips_are_narrow(dim):
    with tirx.simulate("sm_90a"):
        check(Simulated("sm_90a"), paged([40, 7], dim=dim, cache_type=E4M3))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a"])
def test_no_spills(target, variant):
    specs = [tirx.spec(x.shape, x.dtype) for x in paged([1100, 7, 0, 260], **variant)]
    with tirx.compile_only(target) as launches:
        kernellib.paged_attention(*specs, return_lse=True)
    assert launches[0].built.resources.spill_bytes == 0


@pytest.mark.parametrize(("lengths", "options"), RAGGED_BATCHES, ids=str)
def test_ragged_batches_on_blackwell(lengths, options):
    with tirx.simulate("sm_100a", check="strict"):
        check(Simulated("sm_100a"), paged(lengths, **options))


def test_every_mutant_is_caught():
    harmless = {
        r"fence\.mbarrier_init": "there is no cluster, and the CTA's barrier follows",
        r"bar\.warp\.sync": "an ldmatrix or mma, for which the whole warp gathers, stands between the same accesses",
    }
    case = paged([5, 700, 30], dim=128, page_size=24)  # short blocks are followed by others in the same stage
    outcomes = mutate(lambda: attend(Simulated("sm_100a"), case), "sm_100a", harmless=harmless, processors=2)
    assert len(outcomes) > 15
    assert not [str(each) for each in outcomes if each.verdict in ("survived", "not reached")]


def on_gpu(batch, length, heads=32, kv_heads=8, dim=128, dtype=torch.bfloat16):
    generator = torch.Generator("cuda").manual_seed(0)
    options = {"generator": generator, "device": "cuda"}
    pages = batch * -(-length // 16)
    q = torch.randn(batch, 1, heads, dim, dtype=dtype, **options)
    k, v = (torch.randn(pages, 16, kv_heads, dim, dtype=dtype, **options) for _ in "kv")
    table = torch.randperm(pages, dtype=torch.int32, **options).view(batch, -1)
    return q, k, v, table, torch.full((batch,), length, dtype=torch.int32, device="cuda")


def by_pytorch(q, k, v, table, length, dtype):
    k, v = (cache[table].flatten(1, 2)[:, :length].transpose(1, 2).to(dtype) for cache in (k, v))
    rows = q.view(len(q), k.shape[1], -1, q.shape[3]).to(dtype)  # one token sees every key, so heads can be rows
    return torch.nn.functional.scaled_dot_product_attention(rows, k, v).reshape(q.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(1, 131072), (8, 4001), (3, 77, 8, 1, 64), (2, 3000, 16, 8, 256), (70_000, 1, 4, 1, 64)], ids=str
)
def test_the_error_is_at_most_twice_pytorchs(shape, dtype):
    arguments = on_gpu(*shape, dtype=dtype)
    ours = kernellib.paged_attention(*arguments)
    for part in torch.arange(len(ours), device="cuda").split(32768):  # PyTorch's own grid has a limit
        chosen = (arguments[0][part], *arguments[1:3], arguments[3][part], shape[1])
        exact = by_pytorch(*chosen, torch.float64)
        assert (ours[part] - exact).norm() <= 2 * (by_pytorch(*chosen, dtype) - exact).norm()


@pytest.mark.gpu
def test_a_graph_appends_and_attends_with_new_lengths():
    q, k, v, table, lengths = on_gpu(3, 6000)
    tokens = [torch.randn(3, 1, 8, 128, dtype=q.dtype, device="cuda") for _ in "kv"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lengths += 1
        kernellib.append_to_cache(*tokens, k, v, table, lengths)
        out = kernellib.paged_attention(q, k, v, table, lengths)
    kernellib.paged_attention(*on_gpu(64, 512, heads=64, kv_heads=64))  # a larger call must leave the graph's memory be
    for before in [5999, 0, 17], [3, 4000, 5000]:
        lengths.copy_(torch.tensor(before))
        graph.replay()
        for i, last in enumerate(before):
            assert torch.equal(v[table[i, last // 16], last % 16], tokens[1][i, 0])
            exact = by_pytorch(q[i, None], k, v, table[i, None], last + 1, torch.float64)
            assert (out[i] - exact).norm() <= 2**-8 * exact.norm()


@pytest.mark.gpu
def test_a_thousand_repeats_give_the_same_bits():
    *arguments, lengths = on_gpu(5, 8192)
    lengths.copy_(torch.tensor([8192, 1, 3000, 0, 777]))
    results = torch.stack([kernellib.paged_attention(*arguments, lengths) for _ in range(1000)])
    assert (results == results[0]).all()


@pytest.mark.gpu
def test_the_last_page_of_a_cache_of_over_two_billion_elements():
    caches = torch.empty(2, 2**17 + 1, 16, 8, 128, dtype=torch.float8_e4m3fn, device="cuda")
    table, lengths = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([[2**17]], [1]))
    token = torch.randint(-8, 9, (1, 1, 8, 128), device="cuda").bfloat16()
    kernellib.append_to_cache(token, token, *caches, table, lengths)
    assert torch.equal(kernellib.paged_attention(token, *caches, table, lengths), token)
