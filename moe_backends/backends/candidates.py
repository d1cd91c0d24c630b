"""The tiles that are worth trying for a projection, on a GPU with given features."""

from dataclasses import replace
from functools import cache

from moe_backends.arch import Chip, Features
from moe_backends.backends.base import UNLIMITED
from moe_backends.kernels.plan import DECODE_TOKENS, GroupedGemm, GroupedPlan, ResidentGemm, Tile
from moe_backends.kernels.projection import Projection

_JOB_BYTES = {"A": 1024, "B": 512}
"""Of depth in a job, at least, so that claiming one costs little. By the weights' operand."""
_NARROW_BYTES = 384
"""The deepest down projection whose rows stay in shared memory."""
_ENOUGH_STAGES = 3
_TINY_TOKENS = 8


def small_gemms(projection: Projection, features: Features) -> list[GroupedGemm]:
    """For experts with a few rows. The first is the usual choice."""
    # Short jobs leave a short tail, but FP8 is quantized 128 columns, or 256 rows, at a time.
    heights = [256, 128]
    if projection.is_up and projection.fp8_activations:
        heights = [256]
    elif projection.is_up and projection.bits > 4:
        heights = [128, 256]
    if projection.bits == 4 and features.warpgroup_mma:
        heights = [256]
    forms = dict.fromkeys([replace(projection, whole_lines=projection.bits == 4), projection])
    tiles = [Tile(rows, (8, 16, 32), read_once=True) for rows in heights]
    return _fitting([_gemm(form, tile, features) for form in forms for tile in tiles])


def tiny_plan(up: Projection, down: Projection, chip: Chip) -> tuple[GroupedPlan, int]:
    """With short tiles, and the most tokens at which the usual ones would leave most SMs idle.

    That is 0 on GPUs with TMA, where DenseGemm takes such batches.
    """
    config, features = up.config, chip.features
    first, second = (
        _gemm(
            replace(each, whole_lines=each.bits == 4),
            Tile(rows, (8,), read_once=True, warpgroups=1),
            features,
        )
        for each, rows in ((up, 64), (down, 128))
    )
    jobs = small_gemms(up, features)[0].tiles * config.top_k * config.num_experts
    tokens = chip.multiprocessors // 2 * config.routed_experts // jobs
    serves = not features.tma and not up.fp8_activations
    return GroupedPlan(first, second, chained=True), min(tokens, _TINY_TOKENS) * serves


def large_gemms(projection: Projection, features: Features) -> list[GroupedGemm]:
    """For experts with more than a few rows."""
    tiles = _warpgroup_tiles(projection) if features.warpgroup_mma else _warp_tiles(projection)
    return _fitting([_gemm(projection, tile, features) for tile in tiles])


@cache
def resident_gemm(down: Projection, chip: Chip) -> tuple[ResidentGemm, range]:
    """With the most rows that leave room for four stages, and the batches it is a candidate for."""
    config = down.config
    if (
        not chip.features.warpgroup_mma
        or down.decoded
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


def _warpgroup_tiles(projection: Projection) -> list[Tile]:
    # As operand B, weights are fetched 32 rows at a time.
    spreads = projection.columns % 32 == 0
    if projection.bits == 4:
        return [Tile(256, (32, 48, 64, 80, 96)), Tile(256, (64, 80, 96, 112, 128))]
    if projection.decoded:
        return [Tile(128, (32, 64, 96, 128))]
    if projection.bits == 16:
        tiles = [Tile(256, (32, 64, 96, 128)), Tile(256, (96, 128, 144, 160, 176, 192))]
        return tiles + [Tile(384, (128,), "B")] * (spreads and projection.gated)
    if not spreads:
        return [Tile(256, (32, 64, 96, 128))]
    # The factors of small scale blocks leave no registers for an overflow.
    widths = (128, 144) if projection.parts_per_step == 1 else (128,)
    paired = Tile(256, widths, "B", read_once=True, cluster=2)
    return [Tile(256, (128,), "B"), *[paired] * projection.is_up]


def _warp_tiles(projection: Projection) -> list[Tile]:
    """A thread has 168 registers, since the warps that load cannot hand theirs over."""
    if projection.fp8_activations:
        return [Tile(256, (32, 48, 64)), *[Tile(128, (32, 64, 96))] * (not projection.is_up)]
    if projection.summed_in_parts:
        return [Tile(128, (32, 64, 96))]
    if projection.decoded:
        return [Tile(256, (32, 48, 64)), Tile(128, (32, 64, 96)), Tile(128, (32, 48, 64))]
    return [Tile(256, (32, 64, 96, 128)), Tile(128, (32, 64, 96, 128))]


def _gemm(projection: Projection, tile: Tile, features: Features) -> GroupedGemm:
    job_bytes = _JOB_BYTES[tile.weights_operand]
    tile = replace(tile, sweep=1 if projection.is_up else max(job_bytes // projection.row_bytes, 1))
    if projection.bits == 4 and features.warpgroup_mma:
        tile = replace(tile, warpgroups=4)
    return GroupedGemm(projection, tile, features=features)


def _fitting(gemms: list[GroupedGemm]) -> list[GroupedGemm]:
    """Those with room for enough stages or, if there are none, for the most."""
    needed = min(max(gemm.stages for gemm in gemms), _ENOUGH_STAGES)
    return [gemm for gemm in gemms if gemm.stages >= needed]
