"""What lies between the two projections."""

import math
from collections.abc import Sequence

from moe_backends.config import MoEConfig
from moe_backends.kernels.dsl import Value, select
from moe_backends.kernels.numeric import (
    coarse_tanh,
    exp,
    fma,
    magnitude,
    maximum,
    minimum,
    reciprocal,
    sigmoid,
)

# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def activate(config: MoEConfig, sums: Sequence[Value], coarse: bool = False) -> Value:
    """Of a column's gate and up, or of its one sum. `coarse` has 11 good bits, enough for FP8."""
    if config.activation == "relu2":
        positive = select(sums[0] < 0.0, 0.0, sums[0])
        return positive * positive
    gate, up = sums
    if (limit := config.swiglu_limit) is not None:
        gate, up = minimum(gate, limit), maximum(minimum(up, limit), -limit)
    if config.activation == "swiglu":
        shifted = up + config.swiglu_beta if config.swiglu_beta else up
        return _swish(gate, config.swiglu_alpha, coarse) * shifted
    if config.activation == "situ":
        bounded = _soft_limit(up, config.situ_linear_beta) if config.situ_linear_beta else up
        return _soft_limit(gate, config.situ_beta) * sigmoid(gate) * bounded
    if config.activation == "geglu_tanh":
        cubic = gate * fma(0.044715 * gate, gate, 1.0)
        return gate * sigmoid(cubic, math.sqrt(8 / math.pi)) * up
    return gate * _normal_share_below(gate) * up


def _swish(x: Value, slope: float, coarse: bool) -> Value:
    if not coarse:
        return x * sigmoid(x, slope)
    half = 0.5 * x
    return fma(half, coarse_tanh(half if slope == 1 else slope * half), half)


def _soft_limit(x: Value, limit: float) -> Value:
    """limit * tanh(x / limit). Near zero the exponential form would cancel its own digits."""
    square = x * x * (1 / limit**2)
    series = x * fma(square, fma(square, 2 / 15, -1 / 3), 1.0)
    return select(square < 0.01, series, fma(sigmoid(x, 2 / limit), 2 * limit, -limit))


def _normal_share_below(x: Value) -> Value:
    t = reciprocal(fma(magnitude(x), _ERFC_SLOPE / math.sqrt(2), 1.0))
    polynomial = _ERFC_TERMS[0] / 2
    for term in _ERFC_TERMS[1:]:
        polynomial = fma(polynomial, t, term / 2)
    tail = polynomial * t * exp(x * x, -0.5)
    return select(x < 0.0, tail, 1.0 - tail)
