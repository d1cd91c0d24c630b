"""Carries one choice of backends to a layer's other configs: a smaller share, or with routing.

The commands use it too, so it does not import vLLM.
"""

from dataclasses import replace

from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.resolution import Resolution
from moe_backends.tuning.lookup import find_tuning


def carry_over(
    resolution: Resolution, config: MoEConfig, sm: int | None, gpu: str | None
) -> Resolution:
    """The same backends with this config's own tuned plans, since a plan holds its config."""
    for backend, _ in resolution.spans:
        if reason := backend.rejection(config, sm):
            raise UnsupportedError(f"{backend.name} cannot: {reason}")
    tuned = {} if sm is None or gpu is None else find_tuning(config, sm, gpu).plans
    return replace(resolution, tuned=tuned)
