"""Quantization of activations to FP8, with one scale for every 128."""

from collections.abc import Sequence

from moe_backends.kernels.dsl import Value
from moe_backends.kernels.memory import store
from moe_backends.kernels.numeric import fold, magnitude, maximum, pack_e4m3, reciprocal, unpack
from moe_backends.kernels.plan import ACTIVATION_GROUP
from moe_backends.kernels.threads import lane_index, reduce_lanes

GROUP_LANES = ACTIVATION_GROUP // 8
_E4M3_MAX = 448.0


def store_quantized(
    words: Sequence[Value], dtype: str, target: Value, scale_target: Value, only_if: Value
) -> None:
    """Quantize this lane's eight 16-bit values. Every lane of the warp must call this."""
    values = unpack(words, dtype)
    peak = reduce_lanes(fold(maximum, [magnitude(x) for x in values]), maximum, GROUP_LANES)
    # The floor keeps the reciprocal of an all-zero group finite.
    scale = maximum(peak * (1 / _E4M3_MAX), 1e-37)
    inverse = reciprocal(scale)
    scaled = [value * inverse for value in values]
    store(target, pack_e4m3(scaled[:4]), pack_e4m3(scaled[4:]), only_if=only_if)
    store(scale_target, scale, only_if=only_if & (lane_index() & (GROUP_LANES - 1) == 0))
