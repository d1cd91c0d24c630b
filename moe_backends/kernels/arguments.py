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
    """Three numbers, then device addresses, of which 0 is an absent tensor."""

    tokens: Any
    routes_kind: Any
    multiprocessors: Any
    x: Any
    out: Any
    scratch: Any
    routes: Any
    route_weights: Any
    padding: Any
    w13: Any
    w2: Any
    w13_scale: Any
    w2_scale: Any
    correction_bias: Any
    expert_map: Any
    band: Any = None
    """Not the caller's: which range of the output's columns a launch computes."""


NUMBERS = 3
