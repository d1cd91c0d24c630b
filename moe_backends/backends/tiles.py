"""Chooses the grouped backends' tiles from the rows that an expert can expect."""

from dataclasses import replace

from moe_backends.backends.base import UNLIMITED
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import GroupedPlan, Plan, Tile
from moe_backends.settings import settings

_SMALL = Tile(256, (8, 16, 32), read_once=True)
_JOB_BYTES = 1024
"""Of each row's worth of weights in a job, at least, so that claiming one costs little."""


def tokens_for_rows(config: MoEConfig, rows: float) -> int:
    """The batch at which an expert gets this many rows on average."""
    return max(int(rows * config.routed_experts / config.top_k), 1)


def small_tile_tokens(config: MoEConfig) -> int:
    """Up to this batch nearly every expert fits one small tile, and memory alone sets the pace."""
    return tokens_for_rows(config, 12)


def grouped_plans(config: MoEConfig, fp8_activations: bool) -> dict[int, Plan]:
    """By the most tokens that each serves, in rising order."""
    if fp8_activations:
        # The up projection quantizes 128 columns at a time, which takes 256 rows.
        small_up = _SMALL
        larger = {
            tokens_for_rows(config, 200): Tile(256, (32, 64, 96, 128)),
            UNLIMITED: Tile(256, (128,), weights_operand="B"),
        }
    else:
        small_up = replace(_SMALL, weight_rows=128)
        if config.quant == "none":
            larger = {
                tokens_for_rows(config, 96): Tile(256, (32, 64, 96, 128)),
                UNLIMITED: Tile(256, (96, 128, 144, 160, 176, 192)),
            }
        else:
            larger = {UNLIMITED: Tile(128, (32, 64, 96, 128))}
    tiles = {limit: (tile, tile) for limit, tile in larger.items()}
    if "small_tiles" not in settings().disable:
        tiles = {small_tile_tokens(config): (small_up, _SMALL)} | tiles
    depth_bytes = config.intermediate_size * (2 if config.quant == "none" else 1)
    sweep = max(_JOB_BYTES // depth_bytes, 1)
    return {
        limit: GroupedPlan(config, up, replace(down, sweep=sweep), fp8_activations)
        for limit, (up, down) in tiles.items()
    }
