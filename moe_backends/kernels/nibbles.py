"""Widens 4-bit weights to pairs of 16-bit ones, scaled by their groups.

A word holds eight codes. Two that lie 16 bits apart are widened at once, so pair j is codes j and
j + 4. Activations are put in the same order, which leaves every sum as it was.
"""

from collections.abc import Sequence

from cutlass import Int32

from moe_backends.kernels.dsl import Value, as_float, asm, select
from moe_backends.kernels.numeric import on_pairs, pack, permute, unpack, widen_e4m3
from moe_backends.kernels.projection import NIBBLE_RUN, Projection
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import from_partner, lane_index

_LOW_NIBBLES = 0x000F_000F
_UNIT_SPACED = {"bfloat16": 0x43, "float16": 0x64}
"""The high byte of 128 and of 1,024, above which these types count in ones."""
_BFLOAT16_2_TO_63, _FLOAT16_2_TO_14 = 0x5F00, 0x7400


def leftover_factor(projection: Projection) -> float:
    """What the sums still have to be multiplied by.

    An FP4 code moved into a BF16 is 2^126 too small. Scales make up half of that, so that one
    multiplication serves all from 2^-62 to 2^64. Smaller ones fade out, and larger ones overflow.
    """
    config = projection.config
    return 2.0**63 if config.quant.endswith("fp4") and config.dtype == "bfloat16" else 1.0


def paired(words: Sequence[Value]) -> list[Value]:
    """Eight neighbouring activations, as the pairs that their weights come in."""
    return [permute(words[at], words[at + 2], half) for at in (0, 1) for half in (0x5410, 0x7632)]


def interleaved(words: Sequence[Value]) -> list[Value]:
    """Four lanes hold 32 activations, eight each. They trade them into the order of two MMAs."""
    pairs = paired(words)
    for distance in (1, 2):
        upper = lane_index() & distance != 0
        for low in (at for at in range(4) if not at & distance):
            a, b = pairs[low], pairs[low + distance]
            got = from_partner(select(upper, a, b), distance)
            pairs[low], pairs[low + distance] = select(upper, got, a), select(upper, b, got)
    return pairs


class RowDecoder:
    """For one step of one row, of whose every 16 bytes a lane holds word `lane % 4`."""

    def __init__(self, scales: Scales, column: Value, half: Value, step: Value) -> None:
        self.projection = projection = scales.tile.projection
        self.config, self.dtype = projection.config, projection.config.dtype
        self.words = {n: scales.groups(n, column, half, step) for n in scales.tile.group_tables}

    def operand(self, run: int, word: Value) -> list[Value]:
        """The four pairs of the word from this run of 32 weights."""
        # A pair of scales serves two groups, of which the instructions can pick either for free.
        index, side = divmod(run * NIBBLE_RUN // max(self.projection.group_size, NIBBLE_RUN), 2)
        if self.config.quant == "int4":
            pairs, terms = self._integers(word, index, side), self._integer_scales(index)
        else:
            pairs, terms = self._floats(word), [self._float_scales(index)]
        scaled = [self._with("mul", pair, terms[-1], side) for pair in pairs]
        if len(terms) == 1:
            return scaled
        return [self._with("fma", p, terms[0], side, s) for p, s in zip(pairs, scaled, strict=True)]

    def _with(self, operation: str, pair: Value, both: Value, side: int, *plus: Value) -> Value:
        """An operation between a pair and one side of another."""
        text = (
            f"{{ .reg .b16 h<2>; .reg .b32 k; mov.b32 {{h0, h1}}, $2;"
            f" mov.b32 k, {{h{side}, h{side}}};"
            f" {on_pairs(operation, self.dtype, '$1', 'k', *['$3'] * len(plus))} }}"
        )
        return asm(text, pair, both, *plus, outputs=[Int32], pure=True)[0]

    def _two_bytes(self, name: str, index: int, above: int = 0) -> Value:
        """Bytes 2 * index and the next, each in the low byte of a half."""
        word, first = divmod(2 * index, 4)
        return permute(self.words[name][word], above, 0x4140 + 0x0101 * first)

    def _integers(self, word: Value, index: int, side: int) -> list[Value]:
        high = _UNIT_SPACED[self.dtype]
        zeros: Value = high << 8 | 8
        zeros, side = (
            (self._two_bytes("zero", index, high), side) if "zero" in self.words else (zeros, 0)
        )
        text = f"lop3.b32 $0, $1, {_LOW_NIBBLES}, $2, 0xEA;"
        above = [
            asm(text, word >> 4 * pair, high * 0x0100_0100, outputs=[Int32], pure=True)[0]
            for pair in range(4)
        ]
        return [self._with("sub", pair, zeros, side) for pair in above]

    def _integer_scales(self, index: int) -> list[Value]:
        """A scale of another type is split into two terms, so that it loses nothing."""
        words, stored = self.words["scale"], self.config.scale_dtype or self.dtype
        if stored == self.dtype:
            return [words[index]]
        values = [*unpack(words, stored), 0.0][2 * index : 2 * index + 2]
        rounded = pack(values, self.dtype)
        rest = [a - b for a, b in zip(values, unpack([rounded], self.dtype), strict=True)]
        return [rounded, pack(rest, self.dtype)]

    def _floats(self, word: Value) -> list[Value]:
        """One product copies a code to two places: that of the sign, and the lowest exponents'."""
        shift = 6 if self.dtype == "bfloat16" else 9
        kept = (0x8000 | 7 << shift) * 0x1_0001 - (1 << 32)
        pairs = []
        for codes, low in ((word, 0), (word, 4), (word >> 8, 0), (word >> 8, 4)):
            codes &= _LOW_NIBBLES << low
            if self.dtype == "bfloat16":
                pairs.append(_times(codes, (1 << 12 | 1 << shift) >> low) & kept)
            else:
                # Here the two copies would overlap.
                moved = (codes << 12 - low) & -0x7FFF_8000 | (codes << shift - low) & 0x0E00_0E00
                pairs.append(self._with("mul", moved, _FLOAT16_2_TO_14, 0))
        return pairs

    def _float_scales(self, index: int) -> Value:
        if self.config.quant == "nvfp4":
            # Of the two groups in a run, the upper two lanes of four hold the second.
            mine = permute(self.words["scale"][index], 0, 0x20 + 0x11 * (lane_index() >> 1 & 1))
            scales = widen_e4m3(mine, 0, self.dtype)
        else:
            scales = self._two_bytes("scale", index) << 7
            if self.dtype == "float16":
                return pack([as_float(scales << 16), as_float(scales & -0x10000)], self.dtype)
        return (
            self._with("mul", scales, _BFLOAT16_2_TO_63, 0) if self.dtype == "bfloat16" else scales
        )


def _times(value: Value, factor: int) -> Value:
    """Kept as a product, since the units for shifts and logic are the busiest."""
    return asm(f"mul.lo.s32 $0, $1, {factor};", value, outputs=[Int32], pure=True)[0]


def mma_operands(
    upper: RowDecoder, lower: RowDecoder, run: int, words: Sequence[Value]
) -> list[list[Value]]:
    """Operand A of a run's two MMAs, from a word of each of a lane's two rows."""
    top, bottom = upper.operand(run, words[0]), lower.operand(run, words[1])
    return [[top[at], bottom[at], top[at + 1], bottom[at + 1]] for at in (0, 2)]
