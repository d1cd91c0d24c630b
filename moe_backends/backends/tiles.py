"""Chooses the grouped backends' plans: for each range of batches, the cheapest candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise, product
from math import prod
from typing import TypeVar

from moe_backends.arch import Chip
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.candidates import large_gemms, resident_gemm, small_gemms, tiny_plan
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
)
from moe_backends.kernels.projection import Projection
from moe_backends.settings import FastPath, settings

G = TypeVar("G", bound=GroupedGemm | ResidentGemm)

_SMALL_ROWS = 16
"""Up to this many rows an expert, memory alone sets the pace."""
_ROW_LIMITS = (96, 180, 280)
"""Where the best tile can change: an expert's rows outgrow one tile, or two."""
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


def masked_plans(config: MoEConfig, chip: Chip, fp8_activations: bool) -> dict[int, Plan]:
    """The same tiles. Results go straight to the output, so nothing is combined or banded."""
    usual = _choose(config, chip, fp8_activations, settings().disable | {"resident_combine"})
    plans = {}
    for limit, plan in usual.items():
        assert isinstance(plan, GroupedPlan) and isinstance(plan.down, GroupedGemm)
        plans[limit] = replace(plan, down=replace(plan.down, bands=1), masked=True)
    return merged(plans)


def grouped_candidates(
    config: MoEConfig, chip: Chip, fp8_activations: bool, limit: int
) -> list[Plan]:
    """All that may be the fastest for a range of batches that ends at `limit`."""
    up, down = (Projection(config, is_up, fp8_activations) for is_up in (True, False))
    features, small = chip.features, small_tile_tokens(config)
    plans: list[Plan] = []
    tiny, few = tiny_plan(up, down, chip)
    if limit <= 4 * few:
        plans.append(tiny)
    if limit <= 2 * small:
        pairs = product(small_gemms(up, features), small_gemms(down, features))
        plans += [GroupedPlan(first, second, chained=True) for first, second in pairs]
    if limit > small // 2:
        ups, downs = _large(up, down, chip, limit, frozenset())
        plans += [_plan(*pair, limit, chained=True) for pair in product(ups, downs)]
    return plans


# A model's layers are mostly alike, and a choice takes tens of milliseconds.
@cache
def _choose(
    config: MoEConfig, chip: Chip, fp8_activations: bool, disabled: frozenset[FastPath]
) -> dict[int, Plan]:
    up, down = (Projection(config, is_up, fp8_activations) for is_up in (True, False))
    small = 0 if "small_tiles" in disabled else small_tile_tokens(config)
    chained = "chained_launch" not in disabled
    usual = (small_gemms(each, chip.features)[0] for each in (up, down))
    plans = {small: GroupedPlan(next(usual), next(usual), chained)} if small else {}
    tiny, few = tiny_plan(up, down, chip)
    if 0 < few < small:
        plans = {few: replace(tiny, chained=chained)} | plans
    limits = {_tokens_for_rows(config, rows) for rows in _ROW_LIMITS}
    limits |= {DECODE_TOKENS, _WHOLE_ROW_TOKENS, UNLIMITED}
    if "resident_combine" not in disabled and (batches := resident_gemm(down, chip)[1]):
        limits |= {batches.start - 1, batches[-1]}

    first: GroupedGemm | None = None
    second: GroupedGemm | ResidentGemm | None = None
    for below, limit in pairwise([small, *sorted(at for at in limits if at > small)]):
        ups, downs = _large(up, down, chip, limit, disabled)
        # The last range has no end, but its largest batches are rare.
        ends = below + 1, limit if limit < UNLIMITED else 2 * below
        first = _cheapest(ups, first, ends, chip)
        second = _cheapest(downs, second, ends, chip)
        plans[limit] = _plan(first, second, limit, chained)
    return merged(plans)


def merged(plans: Mapping[int, Plan]) -> dict[int, Plan]:
    """With neighbouring ranges of one plan joined."""
    return {max(run): plan for plan, run in groupby(plans, plans.__getitem__)}


def _large(
    up: Projection, down: Projection, chip: Chip, limit: int, disabled: frozenset[FastPath]
) -> tuple[list[GroupedGemm], list[GroupedGemm | ResidentGemm]]:
    """Each projection's candidates, for a range of batches that ends at `limit`."""
    pairs = limit > DECODE_TOKENS and "paired_blocks" not in disabled
    ups = [gemm for gemm in large_gemms(up, chip.features) if pairs or gemm.tile.cluster == 1]
    resident, batches = resident_gemm(down, chip)
    resides = limit in batches and "resident_combine" not in disabled
    return ups, [*large_gemms(down, chip.features), *[resident] * resides]


def _plan(
    up: GroupedGemm, down: GroupedGemm | ResidentGemm, limit: int, chained: bool
) -> GroupedPlan:
    plan = GroupedPlan(up, down, chained and limit <= DECODE_TOKENS)
    return _in_bands(plan) if limit > _WHOLE_ROW_TOKENS else plan


def _cheapest(candidates: Sequence[G], last: G | None, ends: tuple[int, int], chip: Chip) -> G:
    low, high = ends
    batches = [round(low * (high / low) ** share) for share in (0.25, 0.6, 0.95)]

    def cost(gemm: G) -> float:
        mean = prod(gemm_seconds(gemm, tokens, chip) for tokens in batches) ** (1 / len(batches))
        return mean * (_WORTH_A_PLAN if gemm == last else 1)

    return min(candidates, key=cost)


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
