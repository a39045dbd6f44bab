"""Blackwell's tensor memory and its matrix instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tirx import lang as T
from tirx.backend_cuda.inline import Registers, ptx
from tirx.backend_cuda.isa.mbarrier import Barrier
from tirx.lang.builder import current
from tirx.lang.scalars.values import Index, Value

# CUDA 12.8 has only these names for the same instructions, and only sm_100a takes them.
_CUDA_12_8_KINDS = {
    "mxf8f6f4.block_scale.block32": "mxf8f6f4.block_scale.scale_vec::1X",
    "mxf4.block_scale.block32": "mxf4.block_scale.scale_vec::2X",
    "mxf4nvf4.block_scale.block16": "mxf4nvf4.block_scale.scale_vec::4X",
}


def is_used() -> bool:
    """Whether the kernel has allocated tensor memory so far."""
    return "tensor memory is paired" in current().shared_values


def is_paired() -> bool:
    """Whether this kernel's tensor memory belongs to CTA pairs. All its `tcgen05` instructions must agree."""
    return bool(current().shared_values.get("tensor memory is paired"))


def takes_integers() -> bool:
    return T.target().name in ("sm_100a", "sm_110a")


def _group() -> str:
    return f"cta_group::{1 + is_paired()}"


def allocate(slot: Value, columns: Value) -> None:
    instruction = f"tcgen05.alloc.{_group()}.sync.aligned.shared::cta.b32 [$slot], $columns;"
    ptx(instruction, name="tmem_allocate", slot=slot, columns=columns)


def relinquish() -> None:
    ptx(f"tcgen05.relinquish_alloc_permit.{_group()}.sync.aligned;", name="tmem_relinquish")


def free(address: Value, columns: Value) -> None:
    ptx(
        f"tcgen05.dealloc.{_group()}.sync.aligned.b32 $address, $columns;",
        name="tmem_free",
        address=address,
        columns=columns,
    )


def fence_before_sync() -> None:
    ptx("tcgen05.fence::before_thread_sync;", name="tmem_fence_before_sync")


def fence_after_sync() -> None:
    ptx("tcgen05.fence::after_thread_sync;", name="tmem_fence_after_sync")


def sync(scope: T.Scope) -> None:
    """A barrier that also orders the `tcgen05` instructions on either side of it."""
    fence_before_sync()
    T.sync(scope)
    fence_after_sync()


def load(dst: Registers, address: Value, shape: str, repeats: int) -> None:
    instruction = f"tcgen05.ld.sync.aligned.{shape}.x{repeats}.b32 $dst, [$address];"
    ptx(instruction, name=f"tmem_load_{shape}_x{repeats}", dst=dst, address=address)


def load_with_max(dst: Registers, address: Value, repeats: int, so_far: Value) -> Value:
    """Loads f32 in the shape 32x32b, and returns the greatest that this thread has got. A NaN wins."""
    instruction = f"tcgen05.ld.red.sync.aligned.32x32b.x{repeats}.max.NaN.f32 $dst, $result, [$address];"
    top = ptx(instruction, name=f"tmem_load_with_max_x{repeats}", returns=T.f32, dst=dst, address=address)
    return ptx("max.NaN.f32 $result, $a, $b;", name="max_or_nan", returns=T.f32, pure=True, a=so_far, b=top)


def store(address: Value, src: Registers, shape: str, repeats: int) -> None:
    instruction = f"tcgen05.st.sync.aligned.{shape}.x{repeats}.b32 [$address], $src;"
    ptx(instruction, name=f"tmem_store_{shape}_x{repeats}", address=address, src=src)


def wait_tmem_loads() -> None:
    """Waits for this warp's asynchronous copies from tensor memory, so that it may release their columns."""
    ptx("tcgen05.wait::ld.sync.aligned;", name="tmem_wait_loads", needs="tcgen05")
    fence_before_sync()


def wait_tmem_stores() -> None:
    """Waits for this warp's asynchronous copies to tensor memory, so that it may signal them."""
    ptx("tcgen05.wait::st.sync.aligned;", name="tmem_wait_stores", needs="tcgen05")
    fence_before_sync()


def mma(
    kind: str, acc: Value, a: Value, b: Value, descriptor: Value, accumulate: Value, scales: Sequence[Value] = ()
) -> None:
    """`a` is a shared-memory descriptor (u64) or an address in tensor memory (u32), as the two `scales` are."""
    if T.target().name == "sm_100a":
        kind = _CUDA_12_8_KINDS.get(kind, kind)
    scale_operands: dict[str, Any] = dict(zip(("scale_a", "scale_b"), scales, strict=False))
    operands = ["[$acc]", "$a" if a.dtype is T.u64 else "[$a]", "$b", "$shape", *(f"[${x}]" for x in scale_operands)]
    ptx(
        f"tcgen05.mma.{_group()}.kind::{kind} {', '.join(operands)}, $accumulate;",
        name=f"tcgen05_mma_{kind.partition('.')[0]}",
        acc=acc, a=a, b=b, shape=descriptor, accumulate=accumulate, **scale_operands,
    )  # fmt: skip


def copy(address: Value, descriptor: Value, shape: str) -> None:
    instruction = f"tcgen05.cp.{_group()}.{shape} [$address], $descriptor;"
    ptx(instruction, name=f"tmem_copy_{shape.partition('.')[0]}", address=address, descriptor=descriptor)


def commit_gemm(barrier: Barrier, *, multicast: Index | None = None) -> None:
    """On Blackwell, arrives on `barrier` when this thread's earlier MMAs and copies to tensor memory are complete.

    Args:
        barrier: The mbarrier to arrive on.
        multicast: A mask of the cluster's CTAs in which to arrive.
    """
    opcode = f"tcgen05.commit.{_group()}.mbarrier::arrive::one.shared::cluster"
    if multicast is None:
        ptx(f"{opcode}.b64 [$barrier];", name="tcgen05_commit", needs="tcgen05", barrier=barrier.address)
    else:
        instruction, ctas = f"{opcode}.multicast::cluster.b64 [$barrier], $ctas;", T.u16(multicast)
        ptx(instruction, name="tcgen05_commit_multicast", needs="tcgen05", barrier=barrier.address, ctas=ctas)
