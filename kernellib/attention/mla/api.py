"""The entry point of MLA decoding."""

from __future__ import annotations

import math
import numbers
from typing import Any

import tirx
from kernellib.attention.cache_checks import check_cache_scale
from kernellib.attention.mla import heuristics
from kernellib.attention.mla.heuristics import GROUP, NARROW_M, STRIP, TILE_M
from kernellib.attention.mla.jobs import Problem
from kernellib.attention.mla.loaders import BoxLoader, RowLoader, WideningLoader
from kernellib.attention.mla.narrow import mla_narrow
from kernellib.attention.mla.pair_pipeline import PairLoader
from kernellib.attention.mla.results import MERGE_FIELDS, STATS_COLUMNS, Results, merge_mla
from kernellib.attention.mla.sm90 import mla_sm90
from kernellib.attention.mla.sm100 import mla_sm100
from kernellib.attention.mla.sm100_pair import mla_sm100_pair
from kernellib.host import architectures, checks
from kernellib.parts.attention.attention_scheduler import MAX_LENGTH
from kernellib.parts.attention.cache_scale import CacheScale
from tirx import TirxError, arrays
from tirx import lang as T
from tirx.arrays import Array

_CALL = "mla_attention"
_VALUE_DIMS, _MAX_DIM = (128, 256, 384, 512), 576
_MAX_KEYS = 1 << 34  # of a batch, so that its blocks can be counted in 32 bits


@tirx.replayed
def mla_attention(
    q: Any, cache: Any, page_table: Any, lengths: Any, *, scale: float, value_dim: int = 512, return_lse: bool = False,
    cache_scale: Any = 1.0, batch_invariant: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Causal attention from the last tokens of each sequence to a paged latent cache that holds them already.

    Args:
        q: f16 or bf16 (batch, new, heads, dim). `dim` is a multiple of 64 up to 576.
        cache: (pages, page_size, dim), of the type of `q` or FP8. Each row is a key of every head.
        page_table: int32 (batch, n) on the device: each sequence's pages, in order.
        lengths: int32 (batch,) on the device, counting the new tokens.
        scale: what the scores are multiplied by. It is positive, and follows from the model rather than from `dim`.
        value_dim: a key's first `value_dim` features are its value: 128, 256, 384 or 512.
        return_lse: also return the log-sum-exp of the scores, f32 (batch, heads, new).
        cache_scale: an FP8 `cache` stands for its values times this: a number, or one f32 on the device.
        batch_invariant: splits no sequence, so that a token's bits depend only on its own query and keys.
        out: where to write the result.

    Returns:
        (batch, new, heads, value_dim), of the type of `q`; with `return_lse`, `(out, lse)`.
    """
    queries = checks.array(_CALL, "q", q, dtypes=checks.HALF, ranks=(4,))
    architecture = architectures.require(_CALL, arrays.target_of(queries), "sm90", "sm100")
    batch, new, heads, dim = queries.shape
    latent, table, counts = _check_cache(queries, cache, page_table, lengths)
    if not isinstance(value_dim, numbers.Integral) or value_dim not in _VALUE_DIMS or value_dim > dim:
        raise TirxError(
            f"{_CALL}: `value_dim` must be {checks.either(_VALUE_DIMS)}, and at most {dim}, not {value_dim!r}"
        )
    if not isinstance(scale, numbers.Real) or not 1e-30 < float(scale) < math.inf:
        raise TirxError(f"{_CALL}: `scale` must be a positive number, not {scale!r}")
    one_head = arrays.view(latent, (*latent.shape[:2], 1, dim), (*latent.strides[:2], 0, latent.strides[2]))
    factor = check_cache_scale(_CALL, "cache_scale", cache_scale, one_head)
    checks.one_of(_CALL, "batch_invariant", batch_invariant, (False, True))
    result = checks.output(_CALL, out, (batch, new, heads, int(value_dim)), queries.dtype, like=q)
    if out is not None:
        checks.separate(_CALL, arrays.describe(out), q=queries, cache=latent)
    lse = arrays.empty((batch, heads, new), T.f32, like=q) if return_lse else None
    if queries.size:
        _launch(architecture, queries, latent, table, counts, result, lse, float(scale), factor, batch_invariant)
    return (result, lse) if return_lse else result


def _check_cache(q: Array, cache: Any, page_table: Any, lengths: Any) -> tuple[Array, Array, Array]:
    batch, dim = q.shape[0], q.shape[3]
    cache = checks.array(_CALL, "cache", cache, dtypes=(q.dtype, *checks.fp8_types(q)), ranks=(3,))
    table = checks.array(_CALL, "page_table", page_table, dtypes=(T.i32,), ranks=(2,))
    counts = checks.array(_CALL, "lengths", lengths, dtypes=(T.i32,), shape=(batch,))
    if dim % STRIP or dim > _MAX_DIM:
        raise TirxError(f"{_CALL}: the last dimension of `q` must be a multiple of {STRIP} up to {_MAX_DIM}, not {dim}")
    if cache.shape[2] != dim or not cache.shape[1]:
        raise TirxError(f"{_CALL}: `cache` must have the shape (pages, page_size ≥ 1, {dim}), not {cache.shape}")
    if table.shape[0] != batch:
        raise TirxError(f"{_CALL}: `page_table` must have a row for each of {batch} sequences, not {table.shape[0]}")
    room = table.shape[1] * cache.shape[1]
    if room > MAX_LENGTH or batch * (room + 512) > _MAX_KEYS:
        raise TirxError(f"{_CALL}: `page_table` has room for {batch:,} sequences of {room:,} tokens, which is too many")
    for name, x in ("q", q), ("cache", cache):
        if x.size and not checks.tma_can_read(x):
            raise TirxError(
                f"{_CALL}: `{name}` must be contiguous in its last dimension, with its address and other strides "
                f"multiples of 16 bytes, but has the strides {x.strides}"
            )
    return cache, table, counts


def _launch(
    architecture: str, q: Array, cache: Array, table: Array, lengths: Array, out: Any, lse: Any, scale: float,
    cache_scale: CacheScale, whole: bool,
) -> None:  # fmt: skip
    (batch, new, heads, dim), value_dim = q.shape, int(arrays.describe(out).shape[3])
    if not cache.size:  # a tensor map cannot be empty, so one page stands in, with no column of the table for it
        cache = arrays.describe(arrays.empty((1, *cache.shape[1:]), cache.dtype, like=q))
        table = arrays.view(table, (batch, 0), table.strides)
    kernel, constants, tiles, ctas = _choose(architecture, q, cache, value_dim, whole)
    splits = heuristics.mla_splits(tiles, ctas * arrays.processors_of(q))
    problem, results = Problem._make((q, cache, table, lengths, cache_scale.by_head)), Results(out, lse, None, None)
    if not whole and splits > 1:
        results = results._replace(
            partials=arrays.empty((2 * splits, new, heads, value_dim + STATS_COLUMNS), T.f32, like=q),
            merges=arrays.empty((min(batch, splits), MERGE_FIELDS), T.i32, like=q),
        )
    kernel(problem, results, scale, cache_scale.number, tiles, splits, **constants, dim=int(dim), value_dim=value_dim)
    if results.merges is not None:
        merge_mla(results, *cache_scale, config=heuristics.merge_config(batch, splits), value_dim=value_dim)


def _choose(
    architecture: str, q: Array, cache: Array, value_dim: int, whole: bool
) -> tuple[tirx.Kernel, dict[str, Any], int, int]:
    """The kernel, its constants, the tiles of a sequence, and the CTAs on an SM."""
    (batch, new, heads, dim), shared_bytes = q.shape, arrays.target_of(q).shared_bytes
    padded, is_fp8 = T.ceildiv(heads, GROUP) * GROUP, cache.dtype is not q.dtype
    # With `whole`, the count of new tokens must not choose the kernel, and so a token's bits.
    if is_fp8 and (narrow := heuristics.narrow_config(padded if whole else new * padded, batch)):
        return mla_narrow, {"config": narrow}, T.ceildiv(new * padded, NARROW_M), narrow.ctas
    tiles = T.ceildiv(new * padded, TILE_M)
    if architecture == "sm100" and not is_fp8 and not whole:  # a pair's last bits depend on the page size
        pair = heuristics.pair_config(tiles, int(dim), value_dim, int(cache.shape[1]), shared_bytes)
        if pair is not None:
            return mla_sm100_pair, {"config": pair, "loader": PairLoader}, tiles, 1
    loader = WideningLoader if is_fp8 else RowLoader if cache.shape[1] % GROUP else BoxLoader
    config = heuristics.mla_config(architecture, tiles, int(dim), is_fp8, loader is BoxLoader, shared_bytes)
    return mla_sm100 if architecture == "sm100" else mla_sm90, {"config": config, "loader": loader}, tiles, 1
