"""Decides, as vLLM builds a layer, whether we serve it. After loading it would be too late."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import ValidationError
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from moe_backends.arch import device_sm, pick_device
from moe_backends.config import MoEConfig
from moe_backends.errors import OverrideError, UnsupportedError
from moe_backends.factory import current_override, resolve_here, select
from moe_backends.registry import AUTO, find_backend
from moe_backends.resolution import Resolution, ends
from moe_backends.vllm_plugin.activation import activation_fields, is_interleaved
from moe_backends.vllm_plugin.dispatch import may_send_fp8, unknown_all_to_all
from moe_backends.vllm_plugin.experts import Experts
from moe_backends.vllm_plugin.log import report_fallback, table_warnings_logged
from moe_backends.vllm_plugin.masked_experts import MaskedExperts
from moe_backends.vllm_plugin.methods import subclass_of
from moe_backends.vllm_plugin.methods.base import ServedMethod
from moe_backends.vllm_plugin.model_paths import ONLY_WITH_VLLM, model_type, path_needing_vllm
from moe_backends.vllm_plugin.preload import mark_layout
from moe_backends.vllm_plugin.ranks import carry_to_every_rank, shares_of
from moe_backends.vllm_plugin.served import ServedLayer

Build = Callable[[], FusedMoEMethodBase]

_SCALES_SPAN_ROWS = ("fp8_block", "fp8_tensor", "nvfp4")


def choose_method(
    layer: RoutedExperts, request: str, build: Build, model_chooses: bool
) -> FusedMoEMethodBase:
    """Our method for the layer, or else the one that `build` gives without our flag."""
    untouched = dict(vars(layer.moe_config))
    try:
        if model_chooses:
            raise UnsupportedError(f"the model's {type(layer).__name__} chooses its own kernels")
        method = _take_over(layer, request, build)
    except OverrideError:
        raise
    except UnsupportedError as reason:
        if override := current_override():
            raise OverrideError(
                f"the override {override!r} cannot serve {layer.layer_name}: {reason}"
            ) from reason
        consequence = "vLLM's own kernels serve the layers that ours cannot"
        report_fallback(layer.layer_name, str(reason), consequence)
    else:
        if message := method.served.resolution.fallback_message:
            report_fallback(layer.layer_name, message)
        return method
    vars(layer.moe_config).update(untouched)
    return build()


def _take_over(layer: RoutedExperts, request: str, build: Build) -> ServedMethod:
    _check_deployment(layer)
    method = _build_without_kernel(build)
    config = _describe(layer, method)
    _check_storage(layer, method, config)
    sm = device_sm(pick_device())
    if path := path_needing_vllm(get_current_vllm_config(), layer.moe_config, config, sm):
        raise UnsupportedError(ONLY_WITH_VLLM.format(path))
    resolution = _resolve_for_every_rank(layer, config, request, sm)

    _check_load_format(layer)
    mark_layout(layer)
    method.experts_cls = _experts_class(layer)
    names = {ours: stored.name for ours, stored in method.parameters_of(config).items()}
    method.served = ServedLayer(layer, names, config, resolution, sm)
    return method


def _resolve_for_every_rank(
    layer: RoutedExperts, config: MoEConfig, request: str, sm: int | None
) -> Resolution:
    """Ranks with uneven shares of the experts must agree, not least on the type that they send."""
    moe, override = layer.moe_config, current_override()
    with table_warnings_logged():
        # `select` is strict under an override. Without one it would warn outside vLLM's log.
        resolution = (select if override else resolve_here)(shares_of(moe, config)[0], request, sm)
    asked_for = find_backend(request) or find_backend(override or AUTO)
    if reason := resolution.why_no_kernel(asked_for):
        raise UnsupportedError(reason)
    backend, tokens = resolution.spans[-1]
    if moe.use_deepep_ll_kernels and ends(tokens):
        raise UnsupportedError(f"{backend.name} cannot take a padded batch for each expert")
    if moe.use_deepep_ll_kernels or (asked_for is None and may_send_fp8(moe, config, backend)):
        resolution = replace(resolution, spans=((backend, range(1, tokens.stop)),))
    return carry_to_every_rank(resolution, moe, config, sm)


def _experts_class(layer: RoutedExperts) -> type[Experts]:
    return MaskedExperts if layer.moe_config.use_deepep_ll_kernels else Experts


def _check_deployment(layer: RoutedExperts) -> None:
    moe, vllm_config = layer.moe_config, get_current_vllm_config()
    if name := unknown_all_to_all(moe, vllm_config):
        raise UnsupportedError(f"the all-to-all backend {name} is not implemented")
    experts = _experts_class(layer)
    _, objection = experts.is_supported_config(experts, moe, None, None, moe.activation_format)
    if objection:
        raise UnsupportedError(f"our {objection}")
    unsupported = {
        "a rank without experts": moe.num_experts < moe.ep_size,
        "expert substitution": moe.require_partial_expert_execution,
        "fusing shared experts": layer.expert_map_manager.num_fused_shared_experts > 0,
        "elastic expert parallelism": vllm_config.parallel_config.enable_elastic_ep,
        "offloading weights to the CPU": vllm_config.offload_config.uva.cpu_offload_gb > 0,
        # Ergo hooks it into vLLM's own experts after loading, and stops if it finds others.
        "Ergo's norm of each expert's output": model_type(vllm_config).startswith("ergo"),
    }
    for feature, in_use in unsupported.items():
        if in_use:
            raise UnsupportedError(f"{feature} is not implemented")


def _check_load_format(layer: RoutedExperts) -> None:
    """An error and no fallback, since vLLM's kernels would misread a state that we saved."""
    load_format = str(get_current_vllm_config().load_config.load_format)
    if "sharded" in load_format and is_interleaved(layer.moe_config):
        raise ValueError(
            f"a {load_format} checkpoint does not say whether the gate and up rows of "
            f"{layer.layer_name} still alternate: load the original checkpoint"
        )


def _build_without_kernel(build: Build) -> ServedMethod:
    """With no kernel chosen, vLLM leaves the parameters in the checkpoint's layout."""
    try:
        with skip_checkpoint_backend_selection():
            method = build()
    except AssertionError as error:
        # Some methods insist on a kernel. A real fault shows again in the ordinary build.
        raise UnsupportedError("their weight format is not implemented") from error
    method.__class__ = subclass_of(type(method))
    assert isinstance(method, ServedMethod)
    return method


def _stored_sizes(layer: RoutedExperts, method: ServedMethod) -> tuple[int, int]:
    moe = layer.moe_config
    return method.maybe_roundup_sizes(
        moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype, moe.moe_parallel_config
    )


def _check_storage(layer: RoutedExperts, method: ServedMethod, config: MoEConfig) -> None:
    moe = layer.moe_config
    stored = config.hidden_size, config.intermediate_size
    loaded = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    # Our kernels read the padding, which vLLM does not always fill.
    if stored != loaded and not method.pads_with_zeros:
        raise UnsupportedError(f"vLLM pads their hidden and intermediate size {loaded} to {stored}")
    if config.bias and not method.holds_biases:
        raise UnsupportedError(f"{type(method).__name__} does not load their biases")
    if is_interleaved(moe) and config.quant in _SCALES_SPAN_ROWS:
        raise UnsupportedError(f"gate and up rows that alternate share {config.quant} scales")


def _describe(layer: RoutedExperts, method: ServedMethod) -> MoEConfig:
    """The layer as it runs from ids. Its router does not exist yet."""
    moe = layer.moe_config
    if layer.params_dtype != moe.in_dtype:
        raise UnsupportedError(f"the layer is {layer.params_dtype} in a {moe.in_dtype} model")
    hidden_size, intermediate_size = _stored_sizes(layer, method)
    fields = {
        "num_experts": moe.num_local_experts,
        "num_global_experts": None
        if layer.expert_map_manager.expert_map is None
        else moe.num_experts,
        "top_k": moe.experts_per_token,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "dtype": str(moe.in_dtype).removeprefix("torch."),
        "bias": moe.has_bias,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
    }
    try:
        return MoEConfig.model_validate(fields | activation_fields(moe) | method.weight_format())
    except ValidationError as error:
        problem = error.errors()[0]
        field = f"{problem['loc'][0]} is {problem['input']}: " if problem["loc"] else ""
        raise UnsupportedError(field + problem["msg"]) from error
