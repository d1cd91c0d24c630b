"""vLLM's own MoE layer with no engine around it, so that `bench` can time any `--moe-backend`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import (
    DeviceConfig,
    KernelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.v1.worker.workspace import init_workspace_manager

from moe_backends.call import Weights
from moe_backends.config import FP4_GROUP_SIZES, MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.formats import activation_dtype
from moe_backends.resolution import Resolution
from moe_backends.vllm_plugin import register
from moe_backends.vllm_plugin.activation import ACTIVATIONS

_LEAST_BATCH = 8192
"""vLLM's default on a large GPU. Some kernels size their buffers by it."""
_UNEXPRESSED = ("zero_points", "hadamard", "router_weight_on_input", "num_global_experts")


def start_process(device: torch.device, folder: Path) -> None:
    """Make this process a vLLM worker of one rank, unless it is one. `folder` takes its store."""
    if distributed.model_parallel_is_initialized():
        return
    register()
    with set_current_vllm_config(_engine_config("auto", device, 1)):
        distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    init_workspace_manager(device)


@contextmanager
def vllm_layer(config: MoEConfig, weights: Weights, flag: str, most_tokens: int) -> Iterator[Any]:
    """The layer that `--moe-backend FLAG` gives, loaded. It takes inputs and router logits."""
    if unexpressed := [name for name in _UNEXPRESSED if getattr(config, name)]:
        raise UnsupportedError(f"a layer with {unexpressed[0]} is not built in vLLM")
    device = weights.w13.device
    engine = _engine_config(flag, device, most_tokens)
    with set_current_vllm_config(engine):
        with device:
            layer = FusedMoEFactory(
                num_experts=config.num_experts,
                top_k=config.top_k,
                hidden_size=config.hidden_size,
                intermediate_size=config.intermediate_size,
                params_dtype=activation_dtype(config),
                quant_config=_quantization(config),
                prefix="model.layers.0.mlp.experts",
                **_expert_options(config),
                **_router_options(config, weights),
            )
        experts = layer.routed_experts
        load = _load_interleaved if _is_gpt_oss(config) else _load
        load(experts, config, weights)
        experts.quant_method.process_weights_after_loading(experts)
        with set_forward_context(None, engine):
            yield layer


def our_resolution(layer: Any) -> Resolution | None:
    """None if vLLM's own kernels serve the layer."""
    served = getattr(layer.routed_experts.quant_method, "served", None)
    return served and served.resolution


def kernel_name(layer: Any) -> str:
    """The class that vLLM chose for the experts."""
    method = layer.routed_experts.quant_method
    holder = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    return type(holder or method).__name__


def _engine_config(flag: str, device: torch.device, most_tokens: int) -> VllmConfig:
    batch = max(most_tokens, _LEAST_BATCH)
    return VllmConfig(
        device_config=DeviceConfig(torch.device(device.type)),
        kernel_config=KernelConfig(moe_backend=flag),
        scheduler_config=SchedulerConfig.default_factory(max_num_batched_tokens=batch),
    )


def _is_gpt_oss(config: MoEConfig) -> bool:
    return ACTIVATIONS[MoEActivation.SWIGLUOAI].items() <= dict(config).items()


def _expert_options(config: MoEConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"has_bias": config.bias}
    if _is_gpt_oss(config):
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        activation = MoEActivation.SWIGLUOAI
        return options | {"activation": activation.value, "routed_experts_cls": GptOssRoutedExperts}
    activation = next(a for a, ours in ACTIVATIONS.items() if config.activation in ours.values())
    if (config.swiglu_alpha, config.swiglu_beta) != (1, 0):
        activation = MoEActivation.SWIGLUOAI_UNINTERLEAVE
        options |= {"swiglu_alpha": config.swiglu_alpha, "swiglu_beta": config.swiglu_beta}
    if not config.gated:
        # vLLM loads an ungated expert's lone projection as its gate.
        options["ckpt_names"] = "gate_proj", "down_proj", None
    if config.activation == "situ":
        options["activation_situ_beta"] = config.situ_beta
        options["activation_situ_linear_beta"] = config.situ_linear_beta
    return options | {"activation": activation.value, "swiglu_limit": config.swiglu_limit}


def _router_options(config: MoEConfig, weights: Weights) -> dict[str, Any]:
    routing, bias = config.routing, weights.correction_bias
    grouped = routing.num_groups > 1
    return {
        "scoring_func": routing.scoring,
        "renormalize": routing.renormalize,
        "routed_scaling_factor": routing.scale,
        "e_score_correction_bias": None if bias is None else torch.nn.Parameter(bias, False),
        "use_grouped_topk": grouped,
        "num_expert_group": routing.num_groups if grouped else None,
        "topk_group": routing.top_groups if grouped else None,
    }


def _quantization(config: MoEConfig) -> QuantizationConfig | None:
    """A kind of checkpoint that holds this format, with no stored scales for activations."""
    if config.quant == "none":
        return None
    stated: dict[str, Any] = {}
    if config.quant == "mxfp4":
        method = "gpt_oss_mxfp4" if _is_gpt_oss(config) else "mxfp4"
    elif config.quant in ("fp8_block", "fp8_tensor"):
        method = "fp8"
        stated = {"quant_method": method, "activation_scheme": "dynamic"}
        if config.quant == "fp8_block":
            stated["weight_block_size"] = [config.scale_block] * 2
    else:
        method, stated = "compressed-tensors", _compressed_tensors(config)
    return get_quantization_config(method).from_config(stated)


def _compressed_tensors(config: MoEConfig) -> dict[str, Any]:
    e4m3, inputs = {"type": "float", "num_bits": 8}, None
    if config.quant == "fp8_channel":
        packing, weights = "float-quantized", e4m3 | {"strategy": "channel"}
        inputs = e4m3 | {"strategy": "token", "dynamic": True}
    elif config.quant == "int4":
        packing = "pack-quantized"
        weights = {"num_bits": 4, "strategy": "group", "group_size": config.group_size}
    else:
        packing, size = "nvfp4-pack-quantized", FP4_GROUP_SIZES["nvfp4"]
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": size}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"format": packing, "config_groups": {"experts": scheme}, "ignore": []}


def _as_stored(config: MoEConfig, weights: Weights, stack: str) -> dict[str, Tensor]:
    """The tensors of w13 or w2, as that kind of checkpoint names and holds them."""
    codes, scale, bias, overall = (
        getattr(weights, stack + end) for end in ("", "_scale", "_bias", "_global_scale")
    )
    stored = {"weight_scale_inv" if config.quant == "fp8_block" else "weight_scale": scale}
    if config.quant == "int4":
        stored["weight_packed"] = codes.view(torch.int32)
    elif config.quant == "nvfp4":
        stored |= {"weight_packed": codes, "weight_global_scale": overall.reciprocal()}
    else:
        stored["weight"] = codes
    return {name: each for name, each in (stored | {"bias": bias}).items() if each is not None}


def _load(experts: Any, config: MoEConfig, weights: Weights) -> None:
    stacks = {"w13": ("gate_proj", "up_proj")[: 1 + config.gated], "w2": ("down_proj",)}
    checkpoint = (
        (f"{expert}.{projection}.{name}", part)
        for stack, projections in stacks.items()
        for name, tensor in _as_stored(config, weights, stack).items()
        for expert, whole in enumerate(tensor)
        for projection, part in zip(projections, whole.chunk(len(projections)), strict=True)
    )
    list(experts.load_weights(checkpoint))


def _load_interleaved(experts: Any, config: MoEConfig, weights: Weights) -> None:
    """gpt-oss has a loader of its own, for gate and up rows that alternate."""
    for stack in "w13", "w2":
        for name, tensor in _as_stored(config, weights, stack).items():
            parameter = getattr(experts, f"{stack}_{name}")
            for expert, whole in enumerate(tensor):
                if stack == "w13":
                    whole = whole.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
                if name == "weight" and config.quant == "none":
                    whole = whole.T
                shard = f"gpt_oss_{stack}"
                parameter.weight_loader(parameter, whole, f"{stack}_{name}", shard, expert)
