"""Chooses the grouped backends' plans: for each range of batches, the cheapest candidates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise
from math import prod
from typing import Literal, TypeVar

from moe_backends.arch import Chip
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.cost import gemm_seconds
from moe_backends.config import MoEConfig
from moe_backends.kernels.layout import ceil_div
from moe_backends.kernels.plan import (
    DECODE_TOKENS,
    MAX_BANDS,
    GroupedGemm,
    GroupedPlan,
    Plan,
    ResidentGemm,
    Tile,
)
from moe_backends.kernels.projection import Projection
from moe_backends.settings import FastPath, settings

G = TypeVar("G", bound=GroupedGemm | ResidentGemm)

_SMALL_ROWS = 16
"""Up to this many rows an expert, memory alone sets the pace."""
_ROW_LIMITS = (96, 180, 280)
"""Where the best tile can change: an expert's rows outgrow one tile, or two."""
_JOB_BYTES = {"A": 1024, "B": 512}
"""Of depth in a job, at least, so that claiming one costs little. By the weights' operand."""
_NARROW_BYTES = 384
"""The deepest down projection whose rows stay in shared memory."""
_WHOLE_ROW_TOKENS = 4096
"""Above this batch, scratch is worth more than the launches that bands cost."""
_WORTH_A_PLAN = 0.98
"""A further plan has to be compiled, so it must take less than this of the last one's time."""


def _tokens_for_rows(config: MoEConfig, rows: float) -> int:
    """The batch at which an expert gets this many rows on average."""
    return max(int(rows * config.routed_experts / config.top_k), 1)


def small_tile_tokens(config: MoEConfig) -> int:
    return _tokens_for_rows(config, _SMALL_ROWS)


def grouped_plans(config: MoEConfig, chip: Chip, fp8_activations: bool) -> dict[int, Plan]:
    """By the most tokens that each serves, in rising order."""
    return dict(_choose(config, chip, fp8_activations, settings().disable))


# A model's layers are mostly alike, and a choice takes tens of milliseconds.
@cache
def _choose(
    config: MoEConfig, chip: Chip, fp8_activations: bool, disabled: frozenset[FastPath]
) -> dict[int, Plan]:
    up, down = (Projection(config, is_up, fp8_activations) for is_up in (True, False))
    small = 0 if "small_tiles" in disabled else small_tile_tokens(config)
    chained = "chained_launch" not in disabled
    plans = {small: GroupedPlan(_small(up), _small(down), chained)} if small else {}
    limits = {_tokens_for_rows(config, rows) for rows in _ROW_LIMITS}
    limits |= {DECODE_TOKENS, _WHOLE_ROW_TOKENS, UNLIMITED}
    resident, batches = _resident(down, chip)
    if "resident_combine" in disabled:
        batches = range(0)
    limits |= {batches.start - 1, batches[-1]} if batches else set()

    first: GroupedGemm | None = None
    second: GroupedGemm | ResidentGemm | None = None
    for below, limit in pairwise([small, *sorted(at for at in limits if at > small)]):
        ups = _large(up)
        downs: list[GroupedGemm | ResidentGemm] = [*_large(down), *[resident] * (limit in batches)]
        if limit <= DECODE_TOKENS or "paired_blocks" in disabled:
            ups = [gemm for gemm in ups if gemm.tile.cluster == 1]
        # The last range has no end, but its largest batches are rare.
        ends = below + 1, limit if limit < UNLIMITED else 2 * below
        first = _cheapest(ups, first, ends, chip)
        second = _cheapest(downs, second, ends, chip)
        plan = GroupedPlan(first, second, chained and limit <= DECODE_TOKENS)
        plans[limit] = _in_bands(plan) if limit > _WHOLE_ROW_TOKENS else plan
    return {max(run): plan for plan, run in groupby(plans, plans.__getitem__)}


def _cheapest(candidates: Sequence[G], last: G | None, ends: tuple[int, int], chip: Chip) -> G:
    low, high = ends
    batches = [round(low * (high / low) ** share) for share in (0.25, 0.6, 0.95)]

    def cost(gemm: G) -> float:
        mean = prod(gemm_seconds(gemm, tokens, chip) for tokens in batches) ** (1 / len(batches))
        return mean * (_WORTH_A_PLAN if gemm == last else 1)

    return min(candidates, key=cost)


def _gemm(projection: Projection, tile: Tile) -> GroupedGemm:
    job_bytes = _JOB_BYTES[tile.weights_operand]
    sweep = 1 if projection.is_up else max(job_bytes // projection.row_bytes, 1)
    warpgroups: Literal[2, 4] = 4 if projection.bits == 4 else 2
    return GroupedGemm(projection, replace(tile, sweep=sweep, warpgroups=warpgroups))


def _small(projection: Projection) -> GroupedGemm:
    # Short jobs leave a short tail, but FP8 is quantized 128 columns, or 256 rows, at a time.
    halved = projection.is_up and not projection.fp8_activations and projection.bits > 4
    tile = Tile(128 if halved else 256, (8, 16, 32), read_once=True)
    return _gemm(replace(projection, whole_lines=True), tile)


def _large(projection: Projection) -> list[GroupedGemm]:
    """The candidates for experts with more than a few rows."""
    # As operand B, weights are fetched 32 rows at a time.
    spreads = projection.columns % 32 == 0
    if projection.bits == 4:
        tiles = [Tile(256, (32, 48, 64, 80, 96)), Tile(256, (64, 80, 96, 112, 128))]
    elif projection.decoded:
        tiles = [Tile(128, (32, 64, 96, 128))]
    elif projection.bits == 16:
        tiles = [Tile(256, (32, 64, 96, 128)), Tile(256, (96, 128, 144, 160, 176, 192))]
        tiles += [Tile(384, (128,), "B")] * (spreads and projection.gated)
    elif not spreads:
        tiles = [Tile(256, (32, 64, 96, 128))]
    else:
        tiles = [Tile(256, (128,), "B")]
        if projection.is_up:
            # The factors of small scale blocks leave no registers for an overflow.
            widths = (128, 144) if projection.parts_per_step == 1 else (128,)
            tiles += [Tile(256, widths, "B", read_once=True, cluster=2)]
    return [_gemm(projection, tile) for tile in tiles]


def _resident(down: Projection, chip: Chip) -> tuple[ResidentGemm, range]:
    """With the most rows that leave room for four stages, and the batches it is a candidate for."""
    config = down.config
    if (
        down.decoded
        or down.row_bytes > _NARROW_BYTES
        or down.columns % ResidentGemm.columns
        or config.num_global_experts is not None
    ):
        return ResidentGemm(down, 0), range(0)
    gemm = next(g for rows in range(1024, 0, -8) if (g := ResidentGemm(down, rows)).stages >= 4)
    # Smaller outputs mostly stay in L2 anyway.
    first = max(5 * chip.cache_bytes // (4 * config.top_k * config.hidden_size), DECODE_TOKENS) + 1
    # A batch whose rows do not fit runs in parts, which only the narrowest experts can afford.
    last = UNLIMITED if down.steps <= 2 else gemm.most_tokens(chip.multiprocessors)
    return gemm, range(first, last + 1)


def _in_bands(plan: GroupedPlan) -> GroupedPlan:
    """The fewest bands that halve the scratch of a layer of separate launches, or come nearest."""
    if not isinstance(down := plan.down, GroupedGemm):
        return plan
    config = plan.config
    hidden, inner = config.hidden_size, config.intermediate_size
    budget = config.top_k * (max(inner, hidden) + max(2 * inner, hidden))
    # Of the counts that give bands of one width, the least leaves none empty.
    counts = {ceil_div(down.tiles, ceil_div(down.tiles, n + 1)) for n in range(MAX_BANDS)}
    choices = [replace(plan, down=replace(down, bands=bands)) for bands in sorted(counts)]
    return min(choices, key=lambda choice: max(choice.scratch.per_token, budget - 1))
