"""How tokens reach a rank under data parallelism: by which all-to-all, and in which type."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig

from moe_backends.backends.base import Backend
from moe_backends.config import MoEConfig
from moe_backends.formats.fp8 import E4M3
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.vllm_plugin.served import ServedLayer

# These deliver one row for each token, with global ids. Rows of padding have no valid id.
_ROW_PER_TOKEN = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
)


def unknown_all_to_all(moe: FusedMoEConfig, vllm_config: VllmConfig) -> str | None:
    """The name of the all-to-all in use, if our kernels cannot read what it delivers."""
    parallel = moe.moe_parallel_config
    if parallel.use_deepep_v2_kernels and vllm_config.kernel_config.deepep_v2_do_expand:
        return "deepep_v2 with deepep_v2_do_expand"
    if parallel.use_deepep_ll_kernels:
        return None
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ROW_PER_TOKEN:
        return parallel.all2all_backend
    return None


def most_rows(moe: FusedMoEConfig) -> int:
    """That dispatch can bring: a full batch from every rank, padded for sequence parallelism."""
    return (moe.max_num_tokens + moe.sp_size) * max(moe.ep_size, moe.dp_size * moe.pcp_size)


def input_format(moe: FusedMoEConfig, served: ServedLayer) -> FusedMoEQuantConfig:
    """What vLLM is to make of the activations before it sends them. It need not know the weights.

    Scales are float32, since our experts do not ask for packed ones.
    """
    if all(may_send_fp8(moe, served.config, backend) for backend, _ in served.resolution.spans):
        return FusedMoEQuantConfig.make(E4M3, block_shape=[ACTIVATION_GROUP, ACTIVATION_GROUP])
    return FusedMoEQuantConfig.make()


def may_send_fp8(moe: FusedMoEConfig, config: MoEConfig, backend: type[Backend]) -> bool:
    """FP8 halves DeepEP's traffic, and costs nothing where we would round to it anyway."""
    return (
        (moe.use_deepep_ll_kernels or moe.use_deepep_ht_kernels)
        and backend.TAKES_FP8_ROWS
        and config.hidden_size % ACTIVATION_GROUP == 0
        # Only our own rounding is known to be the same in every batch.
        and not config.batch_invariant
    )
