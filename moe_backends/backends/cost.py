"""Estimates how long a grouped GEMM takes, from its shape, its tile and the chip's rates.

It only has to rank a few candidates. Routing is taken to be even.
"""

from math import sqrt
from statistics import NormalDist, fmean

from moe_backends.arch import Chip
from moe_backends.config import MoEConfig
from moe_backends.kernels.layout import ceil_div
from moe_backends.kernels.plan import OPERAND_A_TOKENS, GroupedGemm, ResidentGemm

_DEVIATIONS = [NormalDist().inv_cdf((at + 0.5) / 32) for at in range(32)]

# Cycles beside the MMAs' own, fitted on an H100.
_STEP_CYCLES = 150
_DECODING_CYCLES = 550
_SCALING_CYCLES = {"A": 6.0, "B": 1.2}
"""For each token of a step whose partial sums are scaled, by the weights' operand."""
_OVERFLOW_CYCLES = 450
_CLUSTER_CYCLES = 40
_TILE_CYCLES = 600
_STORING_CYCLES = {"A": 12, "B": 7}
"""For each token of a tile."""
_REREAD_SHARE = 0.2
"""Of what one tile reads, that L2 has dropped by the time another wants it."""


def gemm_seconds(gemm: GroupedGemm | ResidentGemm, tokens: int, chip: Chip) -> float:
    """The down projection's time includes the combine's."""
    if isinstance(gemm, ResidentGemm):
        return _resident_seconds(gemm, tokens, chip)
    projection, config = gemm.projection, gemm.projection.config
    cuts = [_cut(gemm, rows) for rows in _row_counts(config, tokens)]
    cycles = [[_tile_cycles(gemm, rows, chip) for rows in cut] for cut in cuts]
    # The last round of jobs leaves the chip half idle.
    total = fmean(map(sum, cycles)) * config.num_experts * gemm.tiles * gemm.tile.cluster
    busy = (total / chip.multiprocessors + max(map(max, cycles)) / 2) / chip.clock

    reads = fmean(1 + _REREAD_SHARE * (len(cut) - 1) for cut in cuts)
    traffic, slots = reads * _weight_bytes(gemm), _slots(config, tokens)
    # A short ring cannot cover memory's slower answers.
    rate = chip.memory_rate * (1 - 0.6 / gemm.stages**2)
    row_bytes = projection.steps * projection.activation_step_bytes
    if projection.is_up:
        # Weights that pass through push the input out of L2, unless they are dropped first.
        gathered = slots * row_bytes * (1 + _REREAD_SHARE * (gemm.tiles > 1))
        streamed = gemm.tile.read_once * fmean(len(cut) == 1 for cut in cuts)
        kept = chip.cache_bytes * (0.2 + 0.8 * streamed) / (tokens * row_bytes)
        return _overlapped(busy, (traffic + gathered * max(1 - kept, 0)) / rate)
    outputs = slots * config.hidden_size * 2
    spilled = max(outputs - chip.cache_bytes, 0)
    combine = (spilled + tokens * config.hidden_size * 2) / chip.memory_rate
    combine += (outputs - spilled) / chip.cache_rate
    return _overlapped(busy, (traffic + slots * row_bytes + spilled) / rate) + combine


def _resident_seconds(gemm: ResidentGemm, tokens: int, chip: Chip) -> float:
    """Each part of a batch reads all weights again."""
    config = gemm.projection.config
    weights = _weight_bytes(gemm) * ceil_div(tokens, max(gemm.most_tokens(chip.multiprocessors), 1))
    outputs = (2 * _slots(config, tokens) + tokens) * config.hidden_size * 2
    return max((weights + outputs) / chip.exchange_rate, weights / chip.memory_rate)


def _overlapped(first: float, second: float) -> float:
    """Arithmetic and memory share one budget of power, so neither quite hides behind the other."""
    return (first**4 + second**4) ** (1 / 4)


def _slots(config: MoEConfig, tokens: int) -> float:
    return tokens * config.top_k * config.num_experts / config.routed_experts


def _weight_bytes(gemm: GroupedGemm | ResidentGemm) -> int:
    projection = gemm.projection
    rows = projection.config.num_experts * projection.halves * projection.columns
    return rows * projection.row_bytes


def _row_counts(config: MoEConfig, tokens: int) -> list[int]:
    """Equally likely counts of an expert's rows."""
    chance = config.top_k / config.routed_experts
    mean, spread = tokens * chance, sqrt(tokens * chance * (1 - chance))
    return [max(round(mean + deviation * spread), 1) for deviation in _DEVIATIONS]


def _cut(gemm: GroupedGemm, rows: int) -> list[int]:
    """An expert's rows in the first tile of each cluster, shared out as the sort shares them."""
    tile = gemm.tile
    clusters = ceil_div(rows, tile.tokens * tile.cluster)
    height = _narrowest(gemm, ceil_div(rows, clusters * tile.cluster))
    return [min(rows - at * tile.cluster * height, height) for at in range(clusters)]


def _narrowest(gemm: GroupedGemm, rows: int) -> int:
    return next(width for width in gemm.tile.widths if width >= rows)


def _tile_cycles(gemm: GroupedGemm, rows: int, chip: Chip) -> float:
    tile, projection, width = gemm.tile, gemm.projection, _narrowest(gemm, rows)
    operand, size = tile.weights_operand, tile.weight_rows / 256
    step: float = _STEP_CYCLES + _CLUSTER_CYCLES * (tile.cluster - 1)
    if operand == "B":
        step += _OVERFLOW_CYCLES * (width > OPERAND_A_TOKENS)
        # One warpgroup alone cannot keep the tensor cores busy.
        width = OPERAND_A_TOKENS if rows > OPERAND_A_TOKENS // 2 else OPERAND_A_TOKENS * 3 // 4
    rate = chip.products_per_cycle * (1 + projection.fp8_activations)
    step += tile.weight_rows * width * projection.step_depth / rate
    step += size * _DECODING_CYCLES * projection.decoded
    step += size * _SCALING_CYCLES[operand] * width * projection.summed_in_parts
    loaded = gemm.weight_bytes / tile.cluster + rows * projection.activation_step_bytes
    step = max(step, loaded * chip.multiprocessors * chip.clock / chip.cache_rate)
    return projection.steps * step + _TILE_CYCLES + size * _STORING_CYCLES[operand] * width
