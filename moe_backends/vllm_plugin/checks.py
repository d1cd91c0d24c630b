"""On an SM that the project has never run on, checks the very kernels that a layer will launch."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.factory import needs_check
from moe_backends.resolution import Resolution
from moe_backends.trials import self_check
from moe_backends.trials.masked_check import wrong_when_masked


class FailedCheckError(UnsupportedError):
    """Kernels that accept a layer give a wrong result for it."""


def check_kernels(
    moe: FusedMoEConfig, config: MoEConfig, resolution: Resolution, sm: int | None, gpu: str | None
) -> None:
    if not needs_check(sm, gpu):
        return
    if moe.use_deepep_ll_kernels:
        wrong = wrong_when_masked(config, resolution.spans, sm)
    else:
        wrong = self_check.wrong_backends(config, resolution, sm)
    if wrong:
        raise FailedCheckError("; ".join(f"{name}: {why}" for name, why in wrong.items()))
