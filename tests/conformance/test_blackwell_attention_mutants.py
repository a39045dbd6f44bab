"""Each wait, fence, barrier, count and parity of Blackwell's attention pipelines is broken in turn."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import kernellib
from kernellib.attention import sm100_heuristics
from kernellib.attention.sm100_heuristics import Sm100Config
from tests.kernellib.attention_reference import inputs
from tests.kernellib.mla_cases import latent
from tirx.tools.mutate import mutate


def prefill(config, queries, heads):
    """Each CTA takes three tiles. Narrow blocks keep the code short."""
    q, k, v = inputs(1, queries, 190, heads, kv_heads=1)
    k[:, :60] *= 8  # row maxima rise in later blocks

    def call():
        with mock.patch.object(sm100_heuristics, "sm100_config", lambda *_: config):
            return kernellib.flash_attention(q, k, v, return_lse=True)

    return call


def mla():
    case = latent([260, 40, 3], heads=128, dim=448)
    case.cache[case.table[0, 2:4]] *= 6
    return lambda: kernellib.mla_attention(*case, scale=0.3, value_dim=256, return_lse=True)


def narrow_mla():
    case = latent([400, 40, 3], dim=512, cache_type=ml_dtypes.float8_e4m3fn)
    return lambda: kernellib.mla_attention(*case, scale=0.3, value_dim=128, return_lse=True)


def delta():
    q, k, v = (x.astype(np.float16) for x in inputs(1, 400, 400))
    gate = np.full((1, 400, 1), -0.01, np.float32)
    return lambda: kernellib.gated_delta_rule(q, k, v, gate, gate + 0.5, normalize_qk=True)


# What makes the call, and the SMs that it has.
PIPELINES = {
    "pair": (lambda: prefill(Sm100Config(256, 64, 3, late_strips=1, pair="heads"), 130, 6), 2),
    "lone": (lambda: prefill(Sm100Config(128, 64, 3), 40, 3), 1),
    "two MMA warps": (lambda: prefill(Sm100Config(256, 64, 3, late_strips=1, mma_warps=2), 130, 3), 1),
    "mla": (mla, 2),
    "narrow mla": (narrow_mla, 1),
    "delta": (delta, 1),
}
HARMLESS = {
    r"publish_barriers": "the barrier that publishes tensor memory follows",
    r"fence.* in `with cuda.tensor_memory": "allocating and freeing need no fence of their own",
    r"after_thread_sync in `T.(gemm|copy)": "each rule fences, and an earlier one has since the last wait",
    r"(wait::ld|before_thread_sync).* in `(T.copy\(o,|cuda.wait_tmem_loads)": "a later wait precedes the arrival",
    r"remove bar.warp.sync": "the election that follows brings the warp together too",
}
_LAST = "nothing waits for the stage or the O of a CTA's last PV MMA but through `o_done`"
_BEFORE_GEMM = "in the solve, a GEMM's own barrier follows"
_PING_PONG = {
    r"fence.proxy.async": "the first warpgroup's O is stored with the second's, whose fence covers both",
    r"remove mbarrier.try_wait.* in `tiles.s_full": "all but a block's first only end a basic block",
}
PARTICULAR = {
    "two MMA warps": _PING_PONG,
    "pair": {
        **_PING_PONG,
        r"remove mbarrier.try_wait.* in `self._tickets.acquire": "long tiles keep the first CTA from getting ahead",
    },
    "lone": {
        r"remove mbarrier.try_wait.* in `tiles.s_full": "all but a block's first only end a basic block",
        r"remove tcgen05.commit": _LAST,
    },
    "mla": {r"remove mbarrier.try_wait.* in `.*drain": "those commits complete before the last PV MMA's"},
    "delta": {
        r"remove tcgen05.(fence|wait)": "each rule fences and waits, and so does the next one before any barrier",
        r"remove (bar|fence).* in `(T.gemm\((inverse|spare|product)|T.copy\((blocks|lower|staged\[)|delta_s)": (
            "the compiler's barriers lie next to those of a synchronous GEMM, or to one that the data needs"
        ),
        r"remove bar.sync in `T.sync\(\)`": _BEFORE_GEMM,
    },
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "pair")) for name in PIPELINES]
)
def test_every_mutant_is_caught_or_harmless(name):
    make, processors = PIPELINES[name]
    outcomes = mutate(
        make(), "sm_100a", seeds=(0, 1), harmless=HARMLESS | PARTICULAR.get(name, {}), processors=processors
    )
    assert sum(outcome.verdict == "caught" for outcome in outcomes) > len(outcomes) / 2
    assert not [str(outcome) for outcome in outcomes if outcome.verdict not in ("caught", "harmless")]
    reasons = [outcome.reason for outcome in outcomes]
    assert reasons.count(_LAST) <= 2 and reasons.count(_BEFORE_GEMM) <= 1
