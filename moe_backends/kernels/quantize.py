"""Quantization of activations to FP8, with one scale for every 128."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_backends.kernels.dsl import Value
from moe_backends.kernels.memory import store
from moe_backends.kernels.numeric import fold, magnitude, maximum, pack_e4m3, reciprocal
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.kernels.threads import lane_index, reduce_lanes

GROUP_LANES = ACTIVATION_GROUP // 8
_E4M3_MAX = 448.0


class Piece(NamedTuple):
    """Eight neighbouring values of a row, and where they go."""

    values: Sequence[Value]
    target: Value
    real: Value


def store_quantized(pieces: Sequence[Piece], scale_target: Value) -> None:
    """Quantize a lane's share of one group, whose other shares are in the lanes beside it."""
    lanes = GROUP_LANES // len(pieces)
    peak = fold(maximum, [magnitude(value) for piece in pieces for value in piece.values])
    # The peak maps to FP8's largest value, so an outlier keeps all its digits. The floor keeps
    # the reciprocal of an all-zero group finite.
    scale = maximum(reduce_lanes(peak, maximum, lanes) * (1 / _E4M3_MAX), 1e-37)
    inverse = reciprocal(scale)
    for values, target, real in pieces:
        scaled = [value * inverse for value in values]
        store(target, pack_e4m3(scaled[:4]), pack_e4m3(scaled[4:]), only_if=real)
    store(scale_target, scale, only_if=pieces[0].real & (lane_index() & (lanes - 1) == 0))
