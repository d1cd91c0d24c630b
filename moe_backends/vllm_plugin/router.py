"""Whether our kernels may stand in for vLLM's router, and what they must then compute."""

import sys

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_backends.config import Routing
from moe_backends.settings import settings

KnownRouter = FusedTopKRouter | FusedTopKBiasRouter | GroupedTopKRouter


def why_ids(runner: MoERunner, vllm_config: VllmConfig) -> str | None:
    """Why vLLM's router has to run, or None if `routing_of` describes all that it does."""
    if "fused_routing" in settings().disable:
        return "MOEB_DISABLE has fused_routing"
    # A subclass may route in another way, so the types must match exactly.
    if type(runner) is not MoERunner:
        return f"the model has its own {type(runner).__name__}"
    router, moe = runner.router, runner.moe_config
    if type(router) not in KnownRouter.__args__ and not _is_llama4(router):
        return f"the router is a {type(router).__name__}"

    bias = correction_bias(router)
    groups = getattr(router, "num_expert_group", 1)
    obstacles = {
        "tokens move between ranks": moe.dp_size * moe.pcp_size > 1 or moe.is_sequence_parallel,
        "expert load balancing is on": router.eplb_state is not None,
        "routed experts are returned": vllm_config.aux_output_config.enable_return_routed_experts,
        "routes depend on token ids": moe.has_hash_routing or router.bias_vl is not None,
        "routes are adjusted after routing": moe.require_decomposed_backend,
        # A converted copy would go stale when only the gate is reloaded.
        "the correction bias is not float32": bias is not None and bias.dtype != torch.float32,
        # vLLM then ignores the groups, and without a bias the scoring and the scale too.
        "the groups are irregular": moe.num_experts <= groups or moe.num_experts % groups != 0,
    }
    return next((reason for reason, present in obstacles.items() if present), None)


def routing_of(router: KnownRouter | CustomRoutingRouter) -> Routing:
    """Read from the router: the layer's copy of these options can hold some that vLLM ignores."""
    if isinstance(router, CustomRoutingRouter):
        # Llama 4 takes the sigmoid after its top-k, which picks the same experts.
        return Routing(scoring="sigmoid", renormalize=False)
    return Routing.model_validate(
        {
            "scoring": router.scoring_func,
            "renormalize": router.renormalize,
            "correction_bias": correction_bias(router) is not None,
            "num_groups": getattr(router, "num_expert_group", 1),
            "top_groups": getattr(router, "topk_group", 1),
            "scale": getattr(router, "routed_scaling_factor", 1.0),
        }
    )


def correction_bias(router: FusedMoERouter) -> torch.Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


def _is_llama4(router: FusedMoERouter) -> bool:
    # A router can hold the function only if its module is imported already.
    llama4 = sys.modules.get("vllm.model_executor.models.llama4")
    return (
        llama4 is not None
        and type(router) is CustomRoutingRouter
        and router.custom_routing_function is llama4.Llama4MoE.custom_routing_function
    )
