"""On an SM that the project has never run on, checks the very kernels that a layer will launch."""

from functools import cache

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_backends.arch import pick_device, sm_name
from moe_backends.backends.reference import exact
from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.factory import needs_check
from moe_backends.formats import activation_dtype, get_format, relative_error
from moe_backends.masked_runner import MaskedRunner
from moe_backends.resolution import Resolution, Span
from moe_backends.trials import self_check
from moe_backends.trials.inputs import random_weights

_ROOM = 200
"""More rows than any tile has."""


class FailedCheckError(UnsupportedError):
    """Kernels that accept a layer give a wrong result for it."""


def check_kernels(
    moe: FusedMoEConfig, config: MoEConfig, resolution: Resolution, sm: int | None, gpu: str | None
) -> None:
    if not needs_check(sm, gpu):
        return
    if moe.use_deepep_ll_kernels:
        wrong = _wrong_when_masked(config, resolution.spans, sm)
    else:
        wrong = self_check.wrong_backends(config, resolution, sm)
    if wrong:
        raise FailedCheckError("; ".join(f"{name}: {why}" for name, why in wrong.items()))


@cache
def _wrong_when_masked(
    config: MoEConfig, spans: tuple[Span, ...], sm: int | None
) -> dict[str, str]:
    runner = MaskedRunner(config, Resolution(spans, {}), sm)
    if not runner.masks:
        # It launches its usual kernels, which `resolve_here` has checked.
        return {}
    runner.prepare()
    limit = get_format(config.quant).error_limit(runner.backend.QUANTIZES_ACTIVATIONS)
    # The model is under construction, with a default type and device of its own.
    with torch.device("cpu"), set_default_torch_dtype(torch.float32):
        error = max(_masked_errors(runner, pick_device()))
    if error <= limit:
        return {}
    fault = f"on batches for each expert its error is {error:.3g}, above the limit of {limit}"
    return {runner.backend.name: f"it failed its check on {sm_name(sm)}: {fault}"}


def _masked_errors(runner: MaskedRunner, device: torch.device) -> list[float]:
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
