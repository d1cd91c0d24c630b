"""What every compiled layer is called with."""

from enum import IntEnum
from typing import Any, NamedTuple


class Routes(IntEnum):
    """What `Arguments.routes` points at."""

    IDS_32 = 0
    IDS_64 = 1
    LOGITS_FLOAT32 = 2
    LOGITS_BFLOAT16 = 3
    LOGITS_FLOAT16 = 4


class Arguments(NamedTuple):
    """Three numbers, then device addresses, of which 0 is a tensor that this call lacks.

    The fields of `Weights` follow. Those that the layer lacks are None, and are not passed.
    """

    tokens: Any
    routes_kind: Any
    multiprocessors: Any
    x: Any
    x_scale: Any
    """With these, `x` is FP8 already."""
    out: Any
    scratch: Any
    routes: Any
    route_weights: Any
    padding: Any
    w13: Any = None
    w2: Any = None
    w13_scale: Any = None
    w2_scale: Any = None
    w13_bias: Any = None
    w2_bias: Any = None
    correction_bias: Any = None
    expert_map: Any = None
    w13_zero: Any = None
    w2_zero: Any = None
    w13_global_scale: Any = None
    w2_global_scale: Any = None
    band: Any = None
    """Not the caller's: which range of the output's columns a launch computes."""


NUMBERS = 3
