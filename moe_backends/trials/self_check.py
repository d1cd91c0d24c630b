"""Holds kernels against the reference, on a GPU that the project has never run them on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moe_backends.arch import pick_device, sm_name
from moe_backends.backends.base import LAST_RESORT
from moe_backends.config import MoEConfig
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner
from moe_backends.trials.inputs import random_weights
from moe_backends.trials.probe import Probe

_MORE_TOKENS = 300
"""Than a range's first count. Enough for several tiles, and for the launch that routes."""

_checked: dict[object, dict[str, str]] = {}


def wrong_backends(config: MoEConfig, resolution: Resolution, sm: int | None) -> dict[str, str]:
    """The reason for each that fails. A model's like layers share one check."""
    device = pick_device()
    key = config, resolution.spans, device
    if key not in _checked:
        _checked[key] = _check(Runner(config, resolution, sm), device)
    return _checked[key]


def _check(runner: Runner, device: torch.device) -> dict[str, str]:
    config, wrong = runner.config, {}
    spans = [span for span in runner.resolution.spans if span[0].PRIORITY != LAST_RESORT]
    if not spans:
        return {}
    runner.prepare()
    with usual_defaults():
        weights = random_weights(config, device)
        for backend, counts in spans:
            for piece in runner.backends[backend].kernel_ranges(counts):
                tokens = min(piece[0] + _MORE_TOKENS, piece[-1])
                if fault := Probe(config, weights, tokens).fault(runner):
                    wrong[backend.name] = failure(runner.sm, fault)
    return wrong


def failure(sm: int | None, fault: str) -> str:
    return f"it failed its check on {sm_name(sm)}: {fault}"


@contextmanager
def usual_defaults() -> Iterator[None]:
    """A model may be under construction, with a default type and device of its own."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(before)
