"""Times a layer from logits to output, and holds that output against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass

from moe_backends.backends.base import LAST_RESORT
from moe_backends.call import Weights
from moe_backends.cli.floor import Rates
from moe_backends.cli.workload import routed_bytes
from moe_backends.config import MoEConfig
from moe_backends.factory import create_moe
from moe_backends.formats import get_format
from moe_backends.resolution import Resolution
from moe_backends.trials.inputs import random_calls
from moe_backends.trials.probe import Expected
from moe_backends.trials.timing import Layer, host_microseconds, time_eagerly, time_in_graph


@dataclass(frozen=True)
class Measurement:
    tokens: int
    requested: str
    backend: str
    """The one that ran."""
    error: float
    error_limit: float
    passed: bool
    time_us: float
    floor_us: float | None
    host_us: float | None


@dataclass(frozen=True)
class Trial:
    """What every backend of a layer is given. Only `rates` give a floor."""

    config: MoEConfig
    weights: Weights
    skew: float = 0.0
    rates: Rates | None = None

    def of_backend(self, requested: str, token_counts: list[int]) -> Iterator[Measurement]:
        """One result for each token count, on the weights' device."""
        layer = create_moe(self.config, requested, self.weights.w13.device)
        layer.load_weights(*self.weights)
        for tokens in token_counts:
            yield self.of_ours(layer.forward_logits, layer.resolution, requested, tokens)

    def of_ours(
        self, layer: Layer, resolution: Resolution, requested: str, tokens: int
    ) -> Measurement:
        backend = resolution.backend_for(tokens)
        # In a graph the reference runs every expert on every token, which says nothing.
        eager = backend.PRIORITY == LAST_RESORT
        return self.of(layer, requested, backend.name, tokens, backend.QUANTIZES_ACTIVATIONS, eager)

    def of(
        self,
        layer: Layer,
        requested: str,
        backend: str,
        tokens: int,
        quantizes_activations: bool,
        eager: bool = False,
    ) -> Measurement:
        config, weights, device = self.config, self.weights, self.weights.w13.device
        calls = random_calls(config, tokens, self.skew, device)
        if device.type == "cuda" and not eager:
            timing, host_us = time_in_graph(layer, calls), host_microseconds(layer, calls[-1])
        else:
            timing, host_us = time_eagerly(layer, calls[-1]), None
        error = Expected(config, weights, *calls[-1]).error(timing.output)
        limit = get_format(config.quant).error_limit(quantizes_activations)
        floor_us = None
        if self.rates:
            floor_us = self.rates.floor_us(config, tokens, routed_bytes(config, weights, calls))
        return Measurement(
            tokens=tokens,
            requested=requested,
            backend=backend,
            error=error,
            error_limit=limit,
            passed=error <= limit,
            time_us=timing.microseconds,
            floor_us=floor_us,
            host_us=host_us,
        )
