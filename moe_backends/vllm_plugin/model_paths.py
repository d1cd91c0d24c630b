"""Fast paths in vLLM's models that work only with vLLM's own experts.

`explain` uses it too, so it imports vLLM only to ask about a running engine.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from moe_backends.arch import BLACKWELL, HOPPER
from moe_backends.config import MoEConfig

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

GLM_HOPPER_WIDTH = 512
"""The only intermediate size on a rank for which GLM's Hopper decode has MoE kernels."""

_GLM, _FLINT = "glm5_next", "flint"
_GLM_RANKS = 4
_GLM_SHARE = {
    "num_experts": 288,
    "top_k": 8,
    "hidden_size": 4096,
    "intermediate_size": GLM_HOPPER_WIDTH,
    "quant": "fp8_block",
    "dtype": "bfloat16",
}

# By model type, the SMs and formats in which vLLM's experts hand their sum to the all-reduce.
_SUM_IN_ALL_REDUCE = {
    "beam": (BLACKWELL, {"nvfp4"}),
    "deepseek_v41": (BLACKWELL | {80}, {"mxfp4"}),
    "kimi_linear": (BLACKWELL, {"mxfp4", "nvfp4"}),
    "minimax_m3": (BLACKWELL, {"nvfp4"}),
}


ONLY_WITH_VLLM = "{} works only with vLLM's experts"


def model_type(vllm_config: VllmConfig) -> str:
    model = vllm_config.model_config
    return model.hf_text_config.model_type if model else ""


def path_needing_vllm(
    vllm_config: VllmConfig, moe: FusedMoEConfig, config: MoEConfig, sm: int | None
) -> str | None:
    """A path that would be switched off, or would misread the weights, if we took the layer."""
    model, extra = model_type(vllm_config), vllm_config.additional_config
    if model.startswith(_GLM):
        own_decode = _glm_decodes_experts(vllm_config, moe, sm)
    elif isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized":
        return "decode_backend=latency_specialized"
    else:
        own_decode = model == _FLINT and _flint_decodes_experts(vllm_config)
    is_only_tensor_parallel = moe.tp_size > 1 and moe.dp_size * moe.pcp_size == 1
    return _path(model, config, sm, own_decode, is_only_tensor_parallel)


def path_by_default(
    model: str, config: MoEConfig, sm: int, tp_size: int, ep_size: int
) -> str | None:
    """What `path_needing_vllm` will find in an engine that is given no option but its ranks."""
    if model.startswith(_GLM):
        fits = tp_size == _GLM_RANKS and config.model_dump(include=set(_GLM_SHARE)) == _GLM_SHARE
        own_decode = fits and sm in HOPPER | BLACKWELL
    else:
        fits = tp_size * ep_size == 1 and config.quant in ("none", "nvfp4")
        own_decode = model == _FLINT and fits and sm in BLACKWELL
    return _path(model, config, sm, own_decode, tp_size > 1)


def _path(
    model: str, config: MoEConfig, sm: int | None, own_decode: bool, is_only_tensor_parallel: bool
) -> str | None:
    if own_decode and model == _FLINT:
        return "Flint's decode"
    if own_decode:
        return "GLM's specialized decode, which decode_backend=stock switches off,"
    for family, (sms, quants) in _SUM_IN_ALL_REDUCE.items():
        if model.startswith(family) and sm in sms and config.quant in quants:
            return "the model's fused all-reduce" if is_only_tensor_parallel else None
    return None


def _glm_decodes_experts(vllm_config: VllmConfig, moe: FusedMoEConfig, sm: int | None) -> bool:
    from vllm.models.glm5next.nvidia.specialized_decode.policy import Policy
    from vllm.models.glm5next.nvidia.specialized_decode.runtime import specialized_decode_config

    decode = specialized_decode_config(vllm_config)
    if decode is None or not Policy(dict(decode.policy)).enabled("moe"):
        return False
    return sm not in HOPPER or moe.intermediate_size_per_partition == GLM_HOPPER_WIDTH


def _flint_decodes_experts(vllm_config: VllmConfig) -> bool:
    from vllm.models.flint.model import _flint_kernels

    return _flint_kernels(vllm_config.quant_config, vllm_config.parallel_config)
