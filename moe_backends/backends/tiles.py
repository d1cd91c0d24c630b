"""Chooses the grouped backends' plans from the layer's shape and the rows an expert can expect."""

from dataclasses import replace
from itertools import groupby

from moe_backends.backends.base import UNLIMITED
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import (
    MAX_BANDS,
    GroupedPlan,
    Plan,
    Projection,
    Residence,
    ResidentGemm,
    Tile,
)
from moe_backends.settings import settings

# Up to these rows an expert, most experts fit one small, one middling or one large tile.
_SMALL_ROWS, _MIDDLING_ROWS, _LARGE_ROWS = 16, 96, 180
_JOB_BYTES = 1024
"""Of depth in a job, at least, so that claiming one costs little."""
_NARROW_BYTES = 384
"""The deepest down projection whose rows stay in shared memory."""
_SPILLED_BYTES = 64 << 20
"""Per-expert outputs beyond this mostly go through HBM, unless they are combined in bands."""
_MULTIPROCESSORS = 132
"""An H100's. Only speed depends on it."""
_WHOLE_ROW_TOKENS = 4096
"""Above this batch, scratch is worth more than the launches that bands cost."""


def _tokens_for_rows(config: MoEConfig, rows: float) -> int:
    """The batch at which an expert gets this many rows on average."""
    return max(int(rows * config.routed_experts / config.top_k), 1)


def small_tile_tokens(config: MoEConfig) -> int:
    """Up to this batch, memory alone sets the pace."""
    return _tokens_for_rows(config, _SMALL_ROWS)


def grouped_plans(config: MoEConfig, fp8_activations: bool) -> dict[int, Plan]:
    """By the most tokens that each serves, in rising order."""
    limits = {small_tile_tokens(config), _tokens_for_rows(config, _MIDDLING_ROWS)}
    limits |= {_tokens_for_rows(config, _LARGE_ROWS), _WHOLE_ROW_TOKENS, UNLIMITED}
    down = Projection(config, False, fp8_activations)
    if residence := _residence(down):
        resident = _resident_tokens(down, residence)
        limits |= {resident.start - 1, resident[-1]} if resident else set()
    runs = groupby(sorted(limits), lambda limit: _plan(config, fp8_activations, limit))
    return {max(run): plan for plan, run in runs}


def _plan(config: MoEConfig, fp8_activations: bool, tokens: int) -> GroupedPlan:
    up, down = (Projection(config, gated, fp8_activations) for gated in (True, False))
    sweep = max(_JOB_BYTES // (down.depth * down.weight_size), 1)
    down_tile = replace(_tile(down, tokens), sweep=sweep)
    plan = GroupedPlan(config, _tile(up, tokens), down_tile, fp8_activations)
    if down_tile.read_once:
        return plan
    if (residence := _residence(down)) and tokens in _resident_tokens(down, residence):
        return replace(plan, down_tile=residence)
    return _in_bands(plan) if tokens > _WHOLE_ROW_TOKENS else plan


def _tile(projection: Projection, tokens: int) -> Tile:
    config = projection.config
    if tokens <= small_tile_tokens(config) and "small_tiles" not in settings().disable:
        # Short jobs leave a short tail, but FP8 is quantized 128 columns, or 256 rows, at a time.
        halved = projection.gated and not projection.fp8_activations
        return Tile(128 if halved else 256, (8, 16, 32), read_once=True)
    if projection.decoded:
        return Tile(128, (32, 64, 96, 128))
    if tokens > _tokens_for_rows(config, _MIDDLING_ROWS):
        if not projection.scaled:
            if (
                projection.gated
                and projection.columns == 192
                and tokens > _tokens_for_rows(config, _LARGE_ROWS)
            ):
                # One tile holds them all, where two of 128 would gather the tokens twice.
                return Tile(384, (128,), weights_operand="B")
            return Tile(256, (96, 128, 144, 160, 176, 192))
        if projection.columns % 32 == 0:
            return Tile(256, (128,), weights_operand="B")
    return Tile(256, (32, 64, 96, 128))


def _residence(down: Projection) -> Residence | None:
    """The most rows that leave room for four stages of weights, if the experts are narrow."""
    config = down.config
    if (
        down.decoded
        or down.depth * down.weight_size > _NARROW_BYTES
        or down.columns % ResidentGemm.columns
        or config.num_global_experts is not None
        or "resident_combine" in settings().disable
    ):
        return None
    choices = (Residence(rows) for rows in range(1024, 0, -8))
    return next(choice for choice in choices if ResidentGemm(down, choice).stages >= 4)


def _resident_tokens(down: Projection, residence: Residence) -> range:
    """A batch whose rows do not fit runs in parts, each of which reads all weights again."""
    config = down.config
    first = max(_SPILLED_BYTES // (2 * config.top_k * config.hidden_size), 1) + 1
    fitting = ResidentGemm(down, residence).most_tokens(_MULTIPROCESSORS)
    return range(first, (UNLIMITED if down.steps <= 2 else fitting) + 1)


def _in_bands(plan: GroupedPlan) -> GroupedPlan:
    """The fewest bands that halve the scratch of a layer of separate launches, or come nearest."""
    config = plan.config
    hidden, inner = config.hidden_size, config.intermediate_size
    budget = config.top_k * (max(inner, hidden) + max(2 * inner, hidden))
    most = min(MAX_BANDS, max(hidden // 256, 1))
    choices = [replace(plan, bands=bands) for bands in range(1, most + 1)]
    return min(choices, key=lambda choice: max(choice.scratch.per_token, budget - 1))
