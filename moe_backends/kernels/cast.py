"""Casts 16-bit values to NVFP4, rotated or not, with the bits of `formats.nvfp4.cast`.

One launch finds the peak, and a second casts. Each rotates for itself, so nothing is written in
between. Two neighbouring lanes hold a group of 16.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from moe_backends.formats.nibbles import E2M1_MAX
from moe_backends.formats.nvfp4 import GLOBAL_SCALE_PER_PEAK, LEAST_GLOBAL_SCALE
from moe_backends.kernels.dsl import (
    Value,
    Variable,
    as_bits,
    as_float,
    asm,
    element,
    larger,
    loop,
    parts,
    select,
    smaller,
)
from moe_backends.kernels.launch import Launch, compile_launches
from moe_backends.kernels.memory import atomic, load_float, load_words, store
from moe_backends.kernels.numeric import (
    fma,
    fold,
    magnitude,
    maximum_or_nan,
    minimum,
    product,
    quotient,
    unpack,
)
from moe_backends.kernels.plan import CastPlan
from moe_backends.kernels.rotation import Rotation
from moe_backends.kernels.threads import (
    lane_index,
    reduce_lanes,
    start_next_kernel,
    thread_index,
    wait_for_inputs,
    warp_integer,
)

_LOADS = 4
"""In flight for each thread."""
_UNITS = 2.0**23
"""Added to a small number, it rounds that to an integer, which is then the low bits."""
_UNITS_BITS = 0x4B00_0000


class CastArguments(NamedTuple):
    pieces: Any
    """Of eight values."""
    flipped_signs: Any
    multiprocessors: Any
    x: Any
    peak: Any
    """A float that starts at zero."""
    codes: Any
    scales: Any
    global_scale: Any


class _Pass(Launch[CastPlan]):
    threads = 256
    blocks_per_sm = 4
    share = threads * _LOADS

    def load(self, args: CastArguments, share: Value) -> list[tuple[Value, list[Value]]]:
        """This thread's pieces, with their indices. Past the last they are zeros."""
        first = share * self.share + thread_index()
        indices = [first + at for at in range(0, self.share, self.threads)]
        return [(at, load_words(element(args.x, at, 16), 16, at < args.pieces)) for at in indices]

    def values(
        self, args: CastArguments, pieces: list[tuple[Value, list[Value]]]
    ) -> Iterator[tuple[Value, list[Value]]]:
        rotate = Rotation(args.flipped_signs) if self.plan.rotates else list
        return ((index, rotate(unpack(words, self.plan.dtype))) for index, words in pieces)


class _Peak(_Pass):
    name = "nvfp4_peak"

    def grid(self, args: CastArguments) -> tuple[Value, Value]:
        return smaller(parts(args.pieces, self.share), args.multiprocessors * self.blocks_per_sm), 1

    def run(self, args: CastArguments, *tensor_maps: Any) -> None:
        wait_for_inputs()
        start_next_kernel()
        peak, shares = Variable(0.0, Float32), parts(args.pieces, self.share)
        with loop(cute.arch.block_idx()[0], shares, cute.arch.grid_dim()[0]) as share:
            for _, values in self.values(args, self.load(args, share)):
                peak.value = maximum_or_nan(peak.value, _peak(values))
        # Magnitudes sort as their bits do, with NaN above all.
        atomic("max.s32", args.peak, warp_integer("max", as_bits(peak.value)), lane_index() == 0)


class _Cast(_Pass):
    name = "nvfp4_cast"

    def grid(self, args: CastArguments) -> tuple[Value, Value]:
        return parts(args.pieces, self.share), 1

    def run(self, args: CastArguments, *tensor_maps: Any) -> None:
        # From the end, which the first pass has left in L2. That pass has waited for the input.
        pieces = self.load(args, cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0])
        wait_for_inputs()
        overall = product(load_float(args.peak), GLOBAL_SCALE_PER_PEAK)
        overall = maximum_or_nan(overall, LEAST_GLOBAL_SCALE)
        store(args.global_scale, overall, only_if=pieces[0][0] == 0)
        largest = product(overall, float(E2M1_MAX))
        for index, values in self.values(args, pieces):
            peak, real = reduce_lanes(_peak(values), maximum_or_nan, 2), index < args.pieces
            scale, code = _nearest_e4m3(quotient(peak, largest))
            inverse = quotient(1.0, product(select(scale == 0.0, 1.0, scale), overall))
            codes = _pack_e2m1([product(value, inverse) for value in values])
            store(element(args.codes, index, 4), codes, only_if=real)
            store(
                element(args.scales, index >> 1, 1), code, only_if=real & (index & 1 == 0), size=1
            )


def build_cast(plan: CastPlan, sm: int) -> Any:
    def launch_all(values: tuple[Value, ...], stream: Any) -> None:
        for kernel in _Peak(plan), _Cast(plan):
            kernel.launch(CastArguments(*values), stream)

    return compile_launches(launch_all, [Int32] * 3 + [Int64] * 5, sm)


def _peak(values: Sequence[Value]) -> Value:
    return fold(maximum_or_nan, [magnitude(value) for value in values])


def _nearest_e4m3(size: Value) -> tuple[Value, Value]:
    """Its value and its code, with no instruction that older GPUs lack."""
    size = minimum(size, 448.0)
    # Beside a number 2^20 times as large, three bits of the mantissa are left.
    large = as_float(larger(as_bits(size) & 0x7F80_0000, 127 - 6 << 23) + (20 << 23))
    nearest = size + large - large
    return nearest, as_bits(product(nearest, 2.0**-120)) >> 20


def _pack_e2m1(values: Sequence[Value]) -> Value:
    word, surplus = Int32(0), 0
    for value in reversed(values):
        size = magnitude(value)
        lines = [
            fma(size, slope, _UNITS + start) for slope, start in ((2.0, 0), (1.0, 2), (0.5, 4))
        ]
        steps = fold(smaller, [*map(as_bits, lines), _UNITS_BITS + 7])
        text = "shf.l.wrap.b32 $0, $1, $2, 1;"
        word = asm(text, as_bits(value), word, outputs=[Int32], pure=True)[0] * 8 + steps
        surplus = 16 * surplus + _UNITS_BITS
    return word - ((surplus + 2**31) % 2**32 - 2**31)
