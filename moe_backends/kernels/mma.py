"""Tensor-core instructions."""

from collections.abc import Sequence

from cutlass import Boolean

from moe_backends.kernels.dsl import Registers, Value, asm, operand_list
from moe_backends.kernels.numeric import PTX_TYPES

# The high word of a descriptor: rows of 128 swizzled bytes, with 1,024 bytes from one eight to
# the next. The low word is the address in units of 16 bytes.
_SWIZZLED_ROWS = 0x4000_0040


def warp_mma(
    sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value], dtype: str
) -> list[Value]:
    """sums + A B for 16 rows of A, 8 rows of B, and 32 bytes of each row."""
    depth, kind = (32, dtype) if dtype == "e4m3" else (16, PTX_TYPES[dtype])
    d = operand_list(0, 4)
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
        f" {d}, {operand_list(4, 4)}, {operand_list(8, 2)}, {d};"
    )
    return asm(text, *a, *b, update=sums)


def warpgroup_mma(
    sums: Registers, width: int, a: Value | list[Value], b: Value, accumulate: Value, dtype: str
) -> None:
    """Start sums (+)= A B for 64 rows of A, `width` rows of B, and 32 bytes of each row.

    An operand in shared memory is its address divided by 16; A may be four registers instead.
    """
    count = width // 2
    in_registers = isinstance(a, list)
    if dtype == "e4m3":
        shape, modifiers = "k32.f32.e4m3.e4m3", "1, 1"
    else:
        shape = f"k16.f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}"
        modifiers = "1, 1, 0" if in_registers else "1, 1, 0, 0"
    describe = f"mov.b64 b, {{${count + 1}, {_SWIZZLED_ROWS}}};"
    if not in_registers:
        describe += f" mov.b64 a, {{${count + 2}, {_SWIZZLED_ROWS}}};"
    text = (
        f"{{ .reg .b64 a, b; {describe} wgmma.mma_async.sync.aligned.m64n{width}{shape}"
        f" {operand_list(0, count)}, {operand_list(count + 2, 4) if in_registers else 'a'}, b,"
        f" ${count}, {modifiers}; }}"
    )
    operands = a if isinstance(a, list) else [a]
    sums.write(asm(text, Boolean(accumulate), b, *operands, update=sums.read(count)))


def pin(values: Sequence[Value]) -> list[Value]:
    """Keep the compiler from moving these values' uses or definitions across this point."""
    return asm("", update=values)


def begin_mmas() -> None:
    asm("wgmma.fence.sync.aligned;")


def commit_mmas() -> None:
    asm("wgmma.commit_group.sync.aligned;")


def wait_for_mmas(pending: int = 0) -> None:
    asm(f"wgmma.wait_group.sync.aligned {pending};")
