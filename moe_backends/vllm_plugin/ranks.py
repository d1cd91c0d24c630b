"""Makes all ranks choose alike without talking: each one judges every rank's share."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moe_backends.arch import gpu_name
from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.resolution import Resolution
from moe_backends.vllm_plugin.carry import carry_over
from moe_backends.vllm_plugin.checks import check_kernels
from moe_backends.vllm_plugin.log import table_warnings_logged


def shares_of(moe: FusedMoEConfig, config: MoEConfig) -> list[MoEConfig]:
    """Each distinct share of the experts, the largest first."""
    counts = -(-moe.num_experts // moe.ep_size), moe.num_experts // moe.ep_size
    return [config.model_copy(update={"num_experts": count}) for count in dict.fromkeys(counts)]


def carry_to_every_rank(
    resolution: Resolution, moe: FusedMoEConfig, config: MoEConfig, sm: int | None
) -> Resolution:
    """This rank's resolution for `config`, or an `UnsupportedError` if any rank has none."""
    gpu, shares, carried = None if sm is None else gpu_name(sm), shares_of(moe, config), {}
    for share in shares:
        try:
            with table_warnings_logged():
                carried[share] = carry_over(resolution, share, sm, gpu)
            check_kernels(moe, share, carried[share], sm, gpu)
        except UnsupportedError as error:
            if len(shares) == 1:
                raise
            raise type(error)(f"on a rank with {share.num_experts} experts, {error}") from error
    return carried[config]
