"""The number formats of matrix operands, and the arithmetic that all three MMA families share."""

from __future__ import annotations

import ml_dtypes
import numpy as np

BITS = {
    "tf32": 32,
    "f16": 16,
    "bf16": 16,
    "e4m3": 8,
    "e5m2": 8,
    "s8": 8,
    "u8": 8,
    "e2m3": 6,
    "e3m2": 6,
    "e2m1": 4,
    "s4": 4,
    "u4": 4,
}
ACCUMULATORS: dict[str, type[np.generic]] = {"f32": np.float32, "f16": np.float16, "s32": np.int32}

_PACKED = {"s4": 4, "u4": 4, "b1": 1}
_CODES = np.arange(256, dtype=np.uint8)
_VALUES = {
    name: codes.view(dtype).astype(np.float32)
    for name, codes, dtype in [
        ("e4m3", _CODES, ml_dtypes.float8_e4m3fn),
        ("e5m2", _CODES, ml_dtypes.float8_e5m2),
        ("s8", _CODES, np.int8),
        ("u8", _CODES, np.uint8),
        ("s4", _CODES & 15, ml_dtypes.int4),
        ("u4", _CODES, np.uint8),
        ("b1", _CODES, np.uint8),
        ("e2m3", _CODES & 63, ml_dtypes.float6_e2m3fn),
        ("e3m2", _CODES & 63, ml_dtypes.float6_e3m2fn),
        ("e2m1", _CODES & 15, ml_dtypes.float4_e2m1fn),
        ("ue8m0", _CODES, ml_dtypes.float8_e8m0fnu),
        ("ue4m3", _CODES & 127, ml_dtypes.float8_e4m3fn),
    ]
}


def decode(raw: np.ndarray, element: str) -> np.ndarray:
    """The values in a contiguous array's last dimension, as f32. A float of under 8 bits has a byte to itself."""
    if element == "f16":
        return raw.view(np.float16).astype(np.float32)
    if element == "bf16":
        return raw.view(ml_dtypes.bfloat16).astype(np.float32)
    if element == "tf32":
        return (raw.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    codes = raw.view(np.uint8)
    return _VALUES[element].take(unpack(codes, _PACKED[element]) if element in _PACKED else codes)


def unpack(raw: np.ndarray, bits: int) -> np.ndarray:
    """Densely packed fields of `bits` bits, lowest first, one to a byte."""
    fields = np.unpackbits(raw, axis=-1, bitorder="little").reshape(*raw.shape[:-1], -1, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]


def unpad(raw: np.ndarray, bits: int) -> np.ndarray:
    """The same for shared memory's padded form, where each 16 bytes begin with 16 packed fields."""
    chunks = raw.reshape(*raw.shape[:-1], -1, 16)
    return unpack(chunks[..., : 2 * bits], bits).reshape(raw.shape)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, summed in f64 and rounded once. In f32, its bits would depend on the host's BLAS and a row's place."""
    return (a.astype(np.float64) @ b.astype(np.float64, copy=False)).astype(a.dtype)


def accumulate(product: np.ndarray, previous: np.ndarray | None, accumulator: str, saturate: bool) -> np.ndarray:
    """`product + previous`, rounded to the accumulator's type. Products of 8-bit integers are exact in f32."""
    if accumulator == "s32":
        total = product.astype(np.int64)
        if previous is not None:
            total += previous
        return (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int32)
    if previous is not None:
        product += previous
    return product.astype(ACCUMULATORS[accumulator], copy=False)


def accumulators_for(a: str, b: str) -> tuple[str, ...]:
    """The accumulator types that `mma.sync` and `wgmma` allow for a pair of operand types."""
    if {a, b} <= {"s8", "u8"} or {a, b} <= {"s4", "u4"}:
        return ("s32",)
    if a == b == "f16" or {a, b} <= {"e4m3", "e5m2"}:
        return ("f32", "f16")
    return ("f32",) if a == b and a in ("bf16", "tf32") else ()
