"""Calls whose right results are known."""

import torch
from torch import Tensor

from moe_backends.backends.reference import exact
from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.formats import get_format, relative_error
from moe_backends.routing import route
from moe_backends.runner import Runner
from moe_backends.trials.inputs import random_calls

_CHECKED_ROWS = 256
_NUDGE = 2e-5
"""Of a logit: more than two routers' scores differ by."""


class Expected:
    """The reference's result on evenly spread rows of a batch."""

    def __init__(self, config: MoEConfig, weights: Weights, x: Tensor, logits: Tensor) -> None:
        rows = torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_ROWS)).round().long().to(x.device)
        # Where scores nearly tie, a right router may choose otherwise than the reference.
        nudge = _NUDGE * torch.arange(config.routed_experts, device=x.device).sin()
        one, other = (
            route(config, logits[rows] + shift, weights.correction_bias)[0].sort().values
            for shift in (nudge, -nudge)
        )
        is_clear = (one == other).all(dim=1)
        # With no row left, any result would pass.
        self._rows = rows = rows[is_clear] if is_clear.any() else rows
        routes = route(config, logits[rows], weights.correction_bias)
        self._values = exact(config, weights, x[rows], *routes)

    def error(self, result: Tensor) -> float:
        """Infinite if any row, sampled or not, is not finite."""
        if not result.isfinite().all():
            return torch.inf
        return relative_error(result[self._rows], self._values)


class Probe:
    """Several calls of one size, since the error of a few rows scatters around the limit."""

    def __init__(self, config: MoEConfig, weights: Weights, tokens: int) -> None:
        self.weights, self.tokens = weights, tokens
        self.calls = random_calls(config, tokens, 0.0, weights.w13.device)
        x, logits = map(torch.cat, zip(*self.calls, strict=True))
        self._expected = Expected(config, weights, x, logits)

    def fault(self, runner: Runner) -> str | None:
        """What is wrong with the runner's results, or None."""
        result = torch.cat([runner.run(x, self.weights, logits=logits) for x, logits in self.calls])
        error = self._expected.error(result)
        backend = runner.resolution.backend_for(self.tokens)
        limit = get_format(runner.config.quant).error_limit(backend.QUANTIZES_ACTIVATIONS)
        if error <= limit:
            return None
        return f"at {self.tokens} tokens its error is {error:.3g}, above the limit of {limit}"
