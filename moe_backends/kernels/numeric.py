"""Scalar arithmetic, and conversions between float32 and packed narrow types."""

import math
from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from moe_backends.kernels.dsl import Value, as_float, asm, features

PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def _float(instruction: str, *inputs: Value) -> Value:
    operands = ", ".join(f"${index}" for index in range(len(inputs) + 1))
    return asm(f"{instruction} {operands};", *inputs, outputs=[Float32], pure=True)[0]


def fma(a: Value, b: Value, c: Value) -> Value:
    return _float("fma.rn.f32", a, b, c)


def product(a: Value, b: Value) -> Value:
    """Rounded on its own, and never fused with a sum."""
    return _float("mul.rn.f32", a, b)


def quotient(a: Value, b: Value) -> Value:
    """Rounded correctly, as torch does it."""
    return _float("div.rn.f32", a, b)


def maximum_or_nan(a: Value, b: Value) -> Value:
    return _float("max.NaN.f32", a, b)


def maximum(a: Value, b: Value) -> Value:
    """Passes over a NaN."""
    return _float("max.f32", a, b)


def minimum(a: Value, b: Value) -> Value:
    return _float("min.f32", a, b)


def magnitude(x: Value) -> Value:
    return _float("abs.f32", x)


def reciprocal(x: Value) -> Value:
    return _float("rcp.approx.ftz.f32", x)


def square_root(x: Value) -> Value:
    return _float("sqrt.approx.ftz.f32", x)


def exp(x: Value, factor: float = 1.0) -> Value:
    """e^(factor * x)."""
    return _float("ex2.approx.ftz.f32", x * (factor * math.log2(math.e)))


def log(x: Value) -> Value:
    return _float("lg2.approx.ftz.f32", x) * math.log(2)


def sigmoid(x: Value, slope: float = 1.0) -> Value:
    return reciprocal(exp(x, -slope) + 1.0)


def coarse_tanh(x: Value) -> Value:
    """With 11 good bits, for half the special-function work of `sigmoid`."""
    return _float("tanh.approx.f32", x)


def fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combine as a tree, whose depth is the latency."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(fold(combine, values[:half]), fold(combine, values[half:]))


def permute(low: Value, high: Value, selector: Value) -> Value:
    """Each of the selector's four digits picks one of the two words' eight bytes."""
    return asm("prmt.b32 $0, $1, $2, $3;", low, high, selector, outputs=[Int32], pure=True)[0]


def pack(pair: Sequence[Value], dtype: str) -> Value:
    """Round two floats to one word of 16-bit values."""
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return asm(text, *pair, outputs=[Int32], pure=True)[0]


def pack_all(values: Sequence[Value], dtype: str) -> list[Value]:
    return [pack(values[at : at + 2], dtype) for at in range(0, len(values), 2)]


def unpack(words: Sequence[Value], dtype: str) -> list[Value]:
    """The floats in these words, in memory's order."""
    if dtype == "float32":
        return [as_float(word) for word in words]
    if dtype == "bfloat16":
        return [as_float(half) for word in words for half in (word << 16, word & -0x10000)]
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return [x for word in words for x in asm(text, word, outputs=[Float32] * 2, pure=True)]


def pack_e4m3(values: Sequence[Value]) -> Value:
    """Round four floats to one word of FP8."""
    assert features().fp8
    text = (
        "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
        " cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }"
    )
    return asm(text, *values, outputs=[Int32], pure=True)[0]


def on_pairs(operation: str, dtype: str, a: str, b: str, *plus: str) -> str:
    """PTX that sets $0 to the `mul`, `sub` or `fma` of registers that hold two 16-bit values."""
    if operation == "fma" or dtype == "float16" or features().tma:
        return f"{operation}.rn.{PTX_TYPES[dtype]}x2 $0, {', '.join([a, b, *plus])};"
    # Older GPUs have only the fused form. Adding -0, or multiplying by -1, changes no digit.
    constant, terms = {"mul": (0x8000, f"{a}, {b}, c"), "sub": (0xBF80, f"{b}, c, {a}")}[operation]
    return f".reg .b32 c; mov.b32 c, {constant * 0x1_0001}; fma.rn.bf16x2 $0, {terms};"


def widen_e4m3(word: Value, half: int, dtype: str) -> Value:
    """The two FP8 values in one half of a word as 16-bit ones, exactly."""
    if dtype == "float16" and features().fp8:
        text = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.e4m3x2 $0, h{half}; }}"
    else:
        # No instruction does it. Sign-extend each byte, shift its exponent and mantissa to their
        # new places, and make up the difference in exponent bias by a factor of 2^120 or 2^8.
        shift, kept, factor = (4, 0x87F0, 0x7B80) if dtype == "bfloat16" else (7, 0xBF80, 0x5C00)
        text = (
            f"{{ .reg .b32 v, k; prmt.b32 v, $1, 0, {(0x9180, 0xB3A2)[half]};"
            f" shl.b32 v, v, {shift}; and.b32 v, v, {kept * 0x1_0001};"
            f" mov.b32 k, {factor * 0x1_0001}; {on_pairs('mul', dtype, 'v', 'k')} }}"
        )
    return asm(text, word, outputs=[Int32], pure=True)[0]
