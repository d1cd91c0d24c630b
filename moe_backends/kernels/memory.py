"""Loads, stores and copies. A 32-bit address is in shared memory and a 64-bit one is global."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64, Uint8, cute

from moe_backends.kernels.dsl import (
    WARP,
    Value,
    as_bits,
    as_float,
    asm,
    element,
    features,
    operand_list,
    select,
)
from moe_backends.kernels.threads import from_lane, lane_index

_POLICIES = {"evict_normal": 0x1000_0000_0000_0000, "evict_first": 0x12F0_0000_0000_0000}
"""As `createpolicy` encodes them on GPUs with TMA."""


def l2_policy(name: str) -> Value:
    if features().tma:
        return Int64(_POLICIES[name])
    return asm(f"createpolicy.fractional.L2::{name}.b64 $0, 1.0;", outputs=[Int64], pure=True)[0]


def shared_base() -> Value:
    """The block's shared memory, aligned as the 128-byte swizzle needs."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint())


def in_block(address: Value, rank: Value) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, outputs=[Int32], pure=True)[0]


def load_from_block(address: Value, rank: Value, only_if: Value) -> Value:
    if not features().clusters:
        return load_int(address, only_if)
    there = in_block(address, rank)
    return asm("ld.shared::cluster.b32 $0, [$1];", there, update=[0], only_if=only_if)[0]


def _space(address: Value) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def _shape(size: int) -> tuple[str, int]:
    """The PTX type of an access of this many bytes, and its registers."""
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size], max(size // 4, 1)


def load_words(
    address: Value, size: int, only_if: Value | None = None, otherwise: int = 0
) -> list[Value]:
    """Global loads skip L1, which a kernel that starts before its inputs end cannot trust."""
    kind, words = _shape(size)
    space = "global.cg" if _space(address) == "global" else "shared"
    text = f"ld.{space}.{kind} {operand_list(0, words)}, [${words}];"
    if only_if is None:
        return asm(text, address, outputs=[Int32] * words)
    return asm(text, address, update=[otherwise] * words, only_if=only_if)


def load_last_use(address: Value, only_if: Value) -> list[Value]:
    """16 global bytes that nobody reads again, so they should displace nothing in L2."""
    text = f"ld.global.cg.L2::cache_hint.v4.b32 {operand_list(0, 4)}, [$4], $5;"
    return asm(text, address, l2_policy("evict_first"), update=[0] * 4, only_if=only_if)


def prefetch(address: Value, size: int, only_if: Value) -> None:
    """Have the TMA unit bring aligned bytes to L2."""
    asm(f"cp.async.bulk.prefetch.L2.global [$0], {size};", address, only_if=only_if)


def discard_line(address: Value, only_if: Value) -> None:
    """Give up 128 aligned bytes, which spares L2 writing them back."""
    asm("discard.global.L2 [$0], 128;", address, only_if=only_if)


def load_int(address: Value, only_if: Value | None = None, otherwise: int = 0) -> Value:
    return load_words(address, 4, only_if, otherwise)[0]


def load_floats(address: Value, count: int, only_if: Value | None = None) -> list[Value]:
    return [as_float(word) for word in load_words(address, 4 * count, only_if)]


def load_float(address: Value, only_if: Value | None = None) -> Value:
    return load_floats(address, 1, only_if)[0]


def store(address: Value, *values: Value, only_if: Value | None = None, size: int = 0) -> None:
    """Store 32-bit values side by side, or the low `size` bytes of one."""
    kind, words = _shape(size or 4 * len(values))
    text = f"st.{_space(address)}.{kind} [$0], {operand_list(1, words)};"
    asm(text, address, *map(as_bits, values), only_if=only_if)


def store_last_use(address: Value, words: Sequence[Value], only_if: Value) -> None:
    """16 global bytes that this launch will not read, so they should displace nothing in L2."""
    asm(f"st.global.cs.v4.b32 [$0], {operand_list(1, 4)};", address, *words, only_if=only_if)


def store_spread(address: Value, values: Sequence[Value]) -> None:
    """Store floats in shared memory, in 16-byte pieces a warp's width apart."""
    width = type(values[0]).width
    count = 128 // width
    for piece, at in enumerate(range(0, len(values), count)):
        text = f"st.shared.v{count}.f{width} [$0], {operand_list(1, count)};"
        asm(text, address + piece * 16 * WARP, *values[at : at + count])


def load_spread(address: Value, total: int, kind: Any) -> list[Value]:
    """The inverse of `store_spread`."""
    count = 128 // kind.width
    text = f"ld.shared.v{count}.f{kind.width} {operand_list(0, count)}, [${count}];"
    pieces = range(0, total // count * 16 * WARP, 16 * WARP)
    return [value for at in pieces for value in asm(text, address + at, outputs=[kind] * count)]


def atomic(operation: str, address: Value, value: Value, only_if: Value | None = None) -> Value:
    """Such as `add.s32` or `or.b32`; returns what was there."""
    text = f"atom.relaxed.gpu.{_space(address)}.{operation} $0, [$1], $2;"
    return asm(text, address, value, update=[0], only_if=only_if)[0]


def load_matrices(address: Value, count: int = 4) -> list[Value]:
    """8x8 matrices of 16-bit values. Lane l names row l % 8 of matrix l // 8."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {operand_list(0, count)}, [${count}];"
    return asm(text, address, outputs=[Int32] * count)


def store_transposed(address: Value, matrices: Sequence[Value]) -> None:
    """One, two or four 8x8 matrices, to rows that lanes name as in `load_matrices`."""
    if not features().tma:
        lane, text = lane_index(), "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        for index, matrix in enumerate(matrices):
            row = from_lane(address, 8 * index + (lane >> 2))
            store(row + 4 * (lane & 3), *asm(text, matrix, outputs=[Int32]))
        return
    form = f"x{len(matrices)}.trans"
    text = f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$0], {operand_list(1, len(matrices))};"
    asm(text, address, *matrices)


def swizzled(row: Value, unit: Value, pitch: int = 128) -> Value:
    """The offset of a row's 16-byte unit under the 128-byte swizzle."""
    return row * pitch + ((unit ^ (row & 7)) << 4)


def copy_async(
    target: Value,
    source: Value,
    size: int,
    only_if: Value | None,
    real: Value = True,
    reuse: bool = False,
    ahead: int = 0,
    policy: Value | None = None,
) -> None:
    """Start a copy from global memory. The aligned `ahead` bytes around it go to L2.

    `real` is whether to read at all, or how many bytes. The rest become zeros.
    """
    operands = [target, source]
    if real is not True:
        operands.append(real if isinstance(real, Int32) else select(real, size, 0))
    form = f"{'ca' if reuse or size < 16 else 'cg'}.shared.global"
    if policy is not None:
        form += ".L2::cache_hint"
        operands.append(policy)
    form += f".L2::{ahead}B" if ahead else ""
    rest = "".join(f", ${at}" for at in range(2, len(operands)))
    asm(f"cp.async.{form} [$0], [$1], {size}{rest};", *operands, only_if=only_if)


def piece_of_row(row: Value, offset: Value, length: int, step: int) -> tuple[Value, Value]:
    """`copy_async`'s source and `real`, in a row that whole steps may overrun."""
    if length % step == 0:
        return element(row, offset, 1), True
    return element(row, select(offset < length, offset, 0), 1), offset < length


def commit_copies() -> None:
    asm("cp.async.commit_group;")


def wait_for_copies(pending: int = 0) -> None:
    """Wait for this thread's committed groups of copies, but for the newest `pending`."""
    asm(f"cp.async.wait_group {pending};")
