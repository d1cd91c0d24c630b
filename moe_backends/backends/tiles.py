"""Chooses the grouped backends' plans from the layer's shape and the rows an expert can expect."""

from dataclasses import replace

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

# Up to these rows an expert, nearly every expert fits one small or one middling tile.
_SMALL_ROWS, _MIDDLING_ROWS = 12, 96
_JOB_BYTES = 1024
"""Of depth in a job, at least, so that claiming one costs little."""
_NARROW_BYTES = 384
"""The deepest down projection whose rows stay in shared memory."""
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
    limits |= {_WHOLE_ROW_TOKENS, UNLIMITED}
    last_limits = {_plan(config, fp8_activations, limit): limit for limit in sorted(limits)}
    return {limit: plan for plan, limit in last_limits.items()}


def _plan(config: MoEConfig, fp8_activations: bool, tokens: int) -> GroupedPlan:
    up, down = (Projection(config, gated, fp8_activations) for gated in (True, False))
    sweep = max(_JOB_BYTES // (down.depth * down.weight_size), 1)
    down_tile = replace(_tile(down, tokens), sweep=sweep)
    plan = GroupedPlan(config, _tile(up, tokens), down_tile, fp8_activations)
    if down_tile.read_once:
        return plan
    if residence := _residence(down):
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


def _in_bands(plan: GroupedPlan) -> GroupedPlan:
    """The fewest bands that need half of what a layer of separate launches keeps between them."""
    config = plan.config
    hidden, inner = config.hidden_size, config.intermediate_size
    budget = config.top_k * (max(inner, hidden) + max(2 * inner, hidden))
    most = min(MAX_BANDS, max(hidden // 256, 1))
    choices = [replace(plan, bands=bands) for bands in range(1, most + 1)]
    return next((choice for choice in choices if choice.scratch.per_token < budget), choices[-1])
