"""Reads, for a thread's two sums of a core, what they are multiplied by or added to."""

from collections.abc import Callable
from functools import cache

from moe_backends.kernels.dsl import Value
from moe_backends.kernels.grouped.fragments import Core, Fragments
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.memory import load_floats
from moe_backends.kernels.nibbles import leftover_factor
from moe_backends.kernels.numeric import fma
from moe_backends.kernels.scales import Scales


def per_token(fragments: Fragments, address: Value) -> Callable[[int], list[Value]]:
    """By a core's token, from floats in shared memory. Each is loaded once."""
    count = 2 if fragments.weights_are_a else 1
    return cache(lambda at: load_floats(address + 4 * fragments.token(at), count) * (2 // count))


def _per_row(
    fragments: Fragments, read: Callable[..., list[Value]]
) -> Callable[[int], list[Value]]:
    count = 1 if fragments.weights_are_a else 2
    return cache(lambda row: read(*fragments.column(row), count) * (2 // count))


def part_factors(fragments: Fragments, stage: Operands, part: int) -> Callable[[Core], list[Value]]:
    """For the partial sums of one part of a step. Each is loaded once."""
    weights, projection = fragments.weights, fragments.projection
    scales, of_token = (
        Scales(weights, stage.weight_scales),
        per_token(fragments, stage.token_scales),
    )

    @cache
    def of_block(group: int, half: int) -> Value:
        column = weights.locate(fragments.warp_weight_row)[0] + group * scales.block_columns
        return scales.blocks(column, half, part)[0]

    def factors(core: Core) -> list[Value]:
        if not projection.block_scaled:
            return of_token(core.token)
        column, half = weights.locate(core.weight_row)
        scale = of_block(column // scales.block_columns, half)
        if not projection.fp8_activations:
            return [scale, scale]
        return [scale * token_scale for token_scale in of_token(core.token)]

    return factors


def finish_sums(fragments: Fragments, stage: Operands, tokens: int) -> None:
    """Apply all that holds for the whole depth, which comes with the last stage."""
    projection, scales = fragments.projection, Scales(fragments.weights, stage.weight_scales)
    factors, biases = _per_row(fragments, scales.factors), _per_row(fragments, scales.biases)
    route_weights, leftover = per_token(fragments, stage.route_weights), leftover_factor(projection)
    for block, sums in enumerate(fragments.sums):
        for core in fragments.cores(block, tokens):
            for index in range(2):
                value, factor = sums[core.register + index], leftover
                if projection.factor:
                    factor *= factors(core.weight_row)[index]
                if projection.weights_tokens:
                    factor *= route_weights(core.token)[index]
                if projection.config.bias:
                    value = fma(value, factor, biases(core.weight_row)[index])
                else:
                    value *= factor
                sums[core.register + index] = value
