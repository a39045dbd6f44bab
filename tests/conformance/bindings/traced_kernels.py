"""The IR of every kernel of kernellib, from calls that trace and do not compile."""

import functools
import importlib
import pkgutil

import kernellib
import tirx
from kernellib import distributed
from kernellib.attention.mla.gather import gather_latents
from kernellib.models import decode_step
from tests.kernellib import collective_cases, decoder_cases
from tirx import spec
from tirx.dispatch import registry
from tirx.lang.frontend.trace import trace
from tirx.runtime.launching import modes
from tirx.runtime.symbols import Tape


def bf16(*shape, strides=None):
    return spec(shape, "bf16", strides)


def gemm():
    kernellib.gemm(bf16(256, 512), bf16(256, 512).T, bias=bf16(256), activation="gelu")


def attention():
    kernellib.flash_attention(*[bf16(1, 256, 2, 64)] * 3, causal=True, return_lse=True)
    kernellib.make_block_mask(lambda batch, head, query, key: key <= query, 1, 1, 256, 256, like=bf16(1))


def mla():
    pages = spec((2, 4), "i32"), spec(2, "i32")
    kernellib.mla_attention(bf16(2, 1, 8, 128), bf16(8, 16, 128), *pages, scale=0.1, value_dim=128)
    kernellib.mla_attention(bf16(2, 1, 8, 128), spec((8, 16, 128), "f8e4m3"), *pages, scale=0.1, value_dim=128)
    gather_latents(bf16(4, 128), bf16(8, 16, 128), pages[0], spec(4, "i32"), spec(3, "i32"), pages[1], None, dim=128)


def mla_pairs():
    pages = spec((2, 4), "i32"), spec(2, "i32")
    kernellib.mla_attention(bf16(2, 1, 128, 448), bf16(8, 64, 448), *pages, scale=0.1, value_dim=256)


def delta():
    x, gate = bf16(1, 70, 1, 32), bf16(1, 70, 1)
    for method in ("chunked", "recurrent"):
        kernellib.gated_delta_rule(x, x, x, gate, gate, state=spec((1, 1, 32, 32), "f32"), method=method)
    kernellib.causal_conv1d(bf16(1, 1, 64), bf16(64, 4), state=bf16(1, 64, 3))


def layers():
    x, weight, angles = bf16(64, 1024), bf16(1024), spec((8, 32), "f32")
    kernellib.rms_norm(x, weight)
    kernellib.layer_norm(x, weight, weight)
    kernellib.softmax(x)
    kernellib.silu_mul(x)
    kernellib.sample(x, top_k=50, top_p=0.9, min_p=0.1, seed=1)
    kernellib.rope(bf16(1, 8, 2, 64), angles, angles)


def hopper_only():
    kernellib.gemm(bf16(16, 14336), bf16(512, 14336).T)  # split-K
    kernellib.gemm(bf16(256, 65), bf16(256, 65).T)  # rows that are packed first
    kernellib.flash_attention(*[bf16(1, 64, 1, 64, strides=(0, 65, 0, 1))] * 3)
    new, cache, pages = bf16(2, 1, 2, 64), bf16(8, 16, 2, 64), (spec((2, 4), "i32"), spec(2, "i32"))
    kernellib.append_to_cache(new, new, cache, cache, *pages)
    kernellib.paged_attention(new, cache, cache, *pages)
    kernellib.paged_attention(bf16(9, 2, 64), cache, cache, *pages, starts_q=spec(3, "i32"))
    for format in ("fp8_tensor", "fp8_row"):
        kernellib.quantize(bf16(64, 1024), format)
    for tokens in (2, 4096):
        choices = kernellib.route(bf16(tokens, 8), 2)
        kernellib.fused_moe(bf16(tokens, 4096), bf16(8, 8192, 4096), bf16(8, 4096, 4096), *choices)
    angles, weights = bf16(1, 32), {"q_weight": bf16(64), "k_weight": bf16(64)}
    kernellib.rope_to_cache(new, new, new, angles, angles, cache, cache, spec((2, 1), "i64"), **weights)
    kernellib.merge_attention([new, new], [spec((2, 2, 1), "f32")] * 2)


def checkpoints():
    """By themselves, since `read_weight` reads what they write."""
    from kernellib.checkpoints import kernels

    columns, groups = spec(256, "i32"), spec(2, "i32")
    kernels.unpack(spec((16, 256), "u8"), spec((16, 32), "i32"), read=kernels.Fields(4, dim=1))
    kernels.sort_columns(columns, groups, columns, columns)
    kernels.count_others(groups, spec(32, "u8"), 8)


def packed():
    weight = kernellib.pack_weight(spec((4096, 512), "u8"), bf16(4096, 4), format="int4", order=spec(512, "i32"))
    for rows in (16, 4096):
        kernellib.gemm(bf16(rows, 512), weight)


def generation():
    """By themselves, since only a patched model's `generate` calls them."""
    from kernellib.sampling import sequences

    rows, scores = spec(2, "i64"), spec((2, 256), "f32")
    state = sequences.Sequences(*[rows] * 5, spec((2, 256), "u8"), spec((64, 2, 2), "i64"))
    sequences.penalize_logits(bf16(2, 256), state, spec(1, "f32"), rows, scores)
    sequences.append_tokens(spec(2, "i32"), state, rows)


def collectives():
    group, x = collective_cases.specs_group(ranks=2), bf16(8, 512)
    distributed.all_reduce(x, group, residual=bf16(8, 512), norm_weight=bf16(512))
    got = distributed.dispatch_tokens(x, *kernellib.route(bf16(8, 4), 2), group, experts=4)
    distributed.combine_tokens(got.x, got, group)
    distributed.all_reduce(bf16(0, 512), group)


def block_scaled():
    values, scales = kernellib.quantize(bf16(256, 512), "mxfp8")
    kernellib.scaled_gemm(values, values.T, scales, scales.T)


def few_and_many_rows():
    for rows in (8, 4096):
        kernellib.gemm(bf16(rows, 512), bf16(4096, 512).T)


def decoder():
    decode_step(**decoder_cases.specs(decoder_cases.Case(layers=2, bias=True, head_norms=True)))


CALLS = {
    "sm_80": (checkpoints, generation, packed, gemm, attention),
    "sm_90a": (gemm, attention, mla, delta, layers, packed, hopper_only, decoder, collectives),
    "sm_100a": (gemm, attention, mla, mla_pairs, packed, block_scaled, few_and_many_rows),
    "gfx942": (gemm, attention),
    "gfx950": (gemm, layers, generation),
}


class _Tracer:
    """Takes kernel calls in place of the runtime, and keeps the first of each kernel."""

    def __init__(self):
        self.kernels, self.tape = {}, Tape()

    def scratch(self, count):
        return spec(count, "i32")

    def launch(self, kernel, call):
        target, types = modes.active.get().target, [form.type for form in call.forms]
        if (kernel, target) not in self.kernels:
            traced = trace(kernel._traceable, types, call.constants, target, registry.dispatch)
            self.kernels[kernel, target] = traced.kernel


@functools.cache
def traced():
    """From `(tirx.Kernel, target)` to its IR as a user's pass gets it."""
    tracer = _Tracer()
    for target, calls in CALLS.items():
        with tirx.compile_only(target), modes.traced_by(tracer):
            for call in calls:
                call()
    return tracer.kernels


def defined():
    names = [module.name for module in pkgutil.walk_packages(kernellib.__path__, "kernellib.")]
    names = [name for name in names if name.split(".")[1] not in ("__main__", "bench", "selftest", "vllm")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, tirx.Kernel)}
