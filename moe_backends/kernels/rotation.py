"""The random Hadamard rotation of 16 values, of which two neighbouring lanes hold eight each."""

from collections.abc import Sequence

from moe_backends.hadamard import ROTATED
from moe_backends.kernels.dsl import Value, select, traced
from moe_backends.kernels.numeric import fma, product
from moe_backends.kernels.threads import from_partner, lane_index

_OWN = ROTATED // 2


class Rotation:
    def __init__(self, flipped_signs: Value) -> None:
        upper, size = lane_index() & 1, ROTATED**-0.5
        own = traced(flipped_signs) >> _OWN * upper
        self._factors = [select(own & 1 << at != 0, -size, size) for at in range(_OWN)]
        self._own_sign = select(upper != 0, -1.0, 1.0)

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        """The whole warp calls this."""
        sums = [product(*pair) for pair in zip(values, self._factors, strict=True)]
        for distance in (1, 2, 4):
            for low in (at for at in range(_OWN) if not at & distance):
                a, b = sums[low], sums[low + distance]
                sums[low], sums[low + distance] = a + b, a - b
        return [fma(value, self._own_sign, from_partner(value, 1)) for value in sums]
