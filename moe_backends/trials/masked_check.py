"""The check at load, for rows that come in a padded batch for each expert."""

from functools import cache

import torch

from moe_backends.arch import pick_device
from moe_backends.backends.reference import exact
from moe_backends.config import MoEConfig
from moe_backends.formats import activation_dtype, get_format, relative_error
from moe_backends.masked_runner import MaskedRunner
from moe_backends.resolution import Resolution, Span
from moe_backends.trials.inputs import random_weights
from moe_backends.trials.self_check import failure, usual_defaults

_ROOM = 200
"""More rows than any tile has."""


@cache
def wrong_when_masked(config: MoEConfig, spans: tuple[Span, ...], sm: int | None) -> dict[str, str]:
    runner = MaskedRunner(config, Resolution(spans, {}), sm)
    if not runner.masks:
        # It launches its usual kernels, which `resolve_here` has checked.
        return {}
    runner.prepare()
    limit = get_format(config.quant).error_limit(runner.backend.QUANTIZES_ACTIVATIONS)
    with usual_defaults():
        error = max(_errors(runner, pick_device()))
    if error <= limit:
        return {}
    fault = f"on batches for each expert its error is {error:.3g}, above the limit of {limit}"
    return {runner.backend.name: failure(sm, fault)}


def _errors(runner: MaskedRunner, device: torch.device) -> list[float]:
    """Of each plan, on experts that go from full to empty."""
    config, generator = runner.config, torch.Generator(device).manual_seed(0)
    weights = random_weights(config, device)
    counts = torch.linspace(_ROOM, 0, config.num_experts, device=device).int()
    valid = torch.arange(_ROOM, device=device) < counts[:, None]
    shape, dtype = (*valid.shape, config.hidden_size), activation_dtype(config)
    x = torch.randn(shape, dtype=dtype, device=device, generator=generator)
    ids = valid.nonzero()[:, :1]
    expected = exact(config, weights, x[valid], ids, torch.ones_like(ids))
    scratch = torch.empty(runner.scratch_bytes(_ROOM), dtype=torch.uint8, device=device)
    errors = []
    for rows in runner.rows_of_each_plan:
        out = torch.zeros_like(x)
        runner.run(x, weights, counts, rows, out, scratch)
        result = out[valid]
        errors.append(relative_error(result, expected) if result.isfinite().all() else torch.inf)
    return errors
