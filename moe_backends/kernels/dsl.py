"""The few constructs that the kernels are traced from.

Kernel code is plain Python that runs once, at compile time: an `if` or a `for` picks or unrolls
code. What must happen on the GPU says so, with `when`, `loop`, `forever` and `Variable`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf

from moe_backends.arch import Features

Value = Any
"""A traced scalar, or a Python number where it is known at compile time."""

WARP = 32
_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Float64: "d", Boolean: "b"}
_FEATURES: ContextVar[Features] = ContextVar("features")


@contextmanager
def tracing_for(allowed: Features) -> Iterator[None]:
    token = _FEATURES.set(allowed)
    try:
        yield
    finally:
        _FEATURES.reset(token)


def features() -> Features:
    """Of the GPU that is being compiled for. Instructions with a stand-in choose by this."""
    return _FEATURES.get()


@contextmanager
def _block(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


def when(condition: Value) -> AbstractContextManager[None]:
    """Run the body only where the condition holds."""
    return _block(scf.IfOp(Boolean(condition).ir_value(), [], has_else=False).then_block)


def either(condition: Value) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The two arms of an if/else. Both must be entered."""
    branch = scf.IfOp(Boolean(condition).ir_value(), [], has_else=True)
    return _block(branch.then_block), _block(branch.else_block)


@contextmanager
def loop(start: Value, stop: Value, step: Value = 1, unroll: int = 1) -> Iterator[Value]:
    """A loop on the GPU; yields its index."""
    op = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    policy = "disable = true" if unroll == 1 else f"count = {unroll} : i32"
    op.attributes["loop_annotation"] = ir.Attribute.parse(
        f"#llvm.loop_annotation<unroll = <{policy}>>"
    )
    with _block(op.body):
        yield Int32(op.induction_variable)


@contextmanager
def repeat_while(running: "Variable") -> Iterator[None]:
    """A loop on the GPU that goes on while the variable is positive."""
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp((running.value > 0).ir_value(), [])
    with _block(op.after.blocks.append()):
        yield


class Registers:
    """Values that outlive a GPU loop or branch. Indices are compile-time constants."""

    def __init__(self, count: int, dtype: Any = Float32) -> None:
        self._tensor = cute.make_rmem_tensor(count, dtype)
        self._dtype = dtype
        self._count = count

    def __getitem__(self, index: int) -> Value:
        return self._tensor[index]

    def __setitem__(self, index: int, value: Value) -> None:
        self._tensor[index] = self._dtype(value)

    def read(self, count: int | None = None) -> list[Value]:
        return [self[index] for index in range(self._count if count is None else count)]

    def write(self, values: Sequence[Value]) -> None:
        for index, value in enumerate(values):
            self[index] = value


class Variable:
    """One value that outlives a GPU loop or branch."""

    def __init__(self, value: Value, dtype: Any = Int32) -> None:
        self._register = Registers(1, dtype)
        self.value = value

    @property
    def value(self) -> Value:
        return self._register[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._register[0] = value


def traced(value: Value) -> Value:
    """A Python number as a traced one; anything else as it is."""
    return {bool: Boolean, int: Int32, float: Float32}.get(type(value), lambda same: same)(value)


def asm(
    text: str,
    *inputs: Value,
    outputs: Sequence[Any] = (),
    update: Sequence[Value] = (),
    only_if: Value | None = None,
    pure: bool = False,
) -> list[Value]:
    """Inline PTX. `$0` onwards are `outputs` (types) or `update` (values), then `inputs`."""
    update = [traced(value) for value in update]
    types: list[Any] = [*outputs, *map(type, update)]
    operands = [traced(value) for value in inputs]
    if only_if is not None and only_if is not True:
        text = f"@${len(types) + len(operands)} {text}"
        operands.append(Boolean(only_if))
    constraints = [
        *(f"={_CONSTRAINTS[kind]}" for kind in types),
        *(_CONSTRAINTS[type(value)] for value in operands),
        *(str(len(outputs) + index) for index in range(len(update))),
    ]
    kinds = [kind.mlir_type for kind in types]
    result_type = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else next(iter(kinds), None)
    result = llvm.inline_asm(
        result_type,
        [value.ir_value() for value in (*operands, *update)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [types[0](result)]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [at])) for at, kind in enumerate(types)]


def operand_list(first: int, count: int) -> str:
    """`{$first, ...}`, a vector operand of `asm`."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    if_true = traced(if_true)
    kind = type(if_true)
    return kind(
        arith.select(*(v.ir_value() for v in (Boolean(condition), if_true, kind(if_false))))
    )


def split(index: Value, size: Value) -> tuple[Value, Value]:
    """`divmod` of values that are never negative, which spares the sign corrections."""
    if isinstance(index, int) and isinstance(size, int):
        return divmod(index, size)
    quotient = Int32(arith.divui(Int32(index).ir_value(), Int32(size).ir_value()))
    return quotient, index - quotient * size


def parts(total: Value, size: Value) -> Value:
    """How many parts of this size cover the total."""
    return split(total + (size - 1), size)[0]


def smaller(a: Value, b: Value) -> Value:
    return Int32(arith.minsi(Int32(a).ir_value(), Int32(b).ir_value()))


def larger(a: Value, b: Value) -> Value:
    return Int32(arith.maxsi(Int32(a).ir_value(), Int32(b).ir_value()))


def in_range(index: Value, size: Value) -> Value:
    """0 <= index < size."""
    return Uint32(index) < Uint32(size)


def element(base: Value, index: Value, stride: int) -> Value:
    """A global address. The product is 64-bit, so tensors may pass 2^31 elements."""
    return asm(f"mad.wide.s32 $0, $1, {stride}, $2;", index, base, outputs=[Int64], pure=True)[0]


def unhoisted(value: Value, turn: Value) -> Value:
    """It seems to change with a loop's turn, so what follows from it is not kept in registers."""
    return value + asm("shr.u32 $0, $1, 31;", turn, outputs=[Int32], pure=True)[0]


def as_float(bits: Value) -> Value:
    return Float32(arith.bitcast(Float32.mlir_type, Int32(bits).ir_value()))


def as_bits(value: Value) -> Value:
    value = traced(value)
    if isinstance(value, Float32):
        return Int32(arith.bitcast(Int32.mlir_type, value.ir_value()))
    return value
