"""Builds vLLM's real MoE layer without an engine around it, on the GPU if there is one."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm.config import DeviceConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload

from moe_backends import MoEConfig, Routing, Weights
from moe_backends.backends.reference import exact
from moe_backends.formats import activation_dtype, get_format
from moe_backends.routing import route

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = SimpleNamespace(dtype=torch.bfloat16, word_embeddings_untied_by_checkpoint=False)
"""As much of a model's config as vLLM's loading steps read."""
BF16 = MoEConfig(num_experts=64, top_k=4, hidden_size=256, intermediate_size=128)
FP8 = BF16.model_copy(update={"quant": "fp8_block"})
LLAMA4 = BF16.model_copy(
    update={
        "top_k": 1,
        "router_weight_on_input": True,
        "routing": Routing(scoring="sigmoid", renormalize=False),
    }
)


def fp8(block=(128, 128)):
    return get_quantization_config("fp8")(weight_block_size=block and list(block))


def compressed_tensors(packing, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"format": packing, "ignore": [], "config_groups": {"experts": group}}
    return get_quantization_config("compressed-tensors").from_config(config)


def compressed_fp8():
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
    return compressed_tensors(
        "float-quantized",
        e4m3 | {"strategy": "block", "block_structure": [128, 128]},
        e4m3 | {"strategy": "group", "group_size": 128, "dynamic": True},
    )


ROUTINGS = {
    "softmax": Routing(),
    "softmax_unnormalized": Routing(renormalize=False),
    "sigmoid_bias": Routing(scoring="sigmoid", correction_bias=True, scale=2.5),
    "sqrtsoftplus_bias": Routing(scoring="sqrtsoftplus", correction_bias=True, scale=1.5),
    "grouped_softmax": Routing(renormalize=False, num_groups=8, top_groups=3, scale=16),
    "grouped_sigmoid_bias": Routing(
        scoring="sigmoid", correction_bias=True, num_groups=8, top_groups=4, scale=2.5
    ),
}


def router_options(routing):
    """How a model asks vLLM for this routing."""
    options = {
        "scoring_func": routing.scoring,
        "renormalize": routing.renormalize,
        "routed_scaling_factor": routing.scale,
    }
    if routing.correction_bias:
        bias = 0.1 * torch.randn(BF16.num_experts, device=DEVICE)
        options["e_score_correction_bias"] = torch.nn.Parameter(bias, requires_grad=False)
    if routing.num_groups > 1:
        options |= {"num_expert_group": routing.num_groups, "topk_group": routing.top_groups}
        options["use_grouped_topk"] = True
    return options


def llama4_options():
    """How Llama 4 asks vLLM for its routing."""
    from vllm.model_executor.models.llama4 import Llama4MoE

    return {
        "custom_routing_function": Llama4MoE.custom_routing_function,
        "apply_router_weight_on_input": True,
        "renormalize": False,
    }


def top_k_then_sigmoid(hidden_states, gating_output, topk, renormalize):
    """A model's own routing function. Unlike vLLM's routers it also runs on the CPU."""
    logits, ids = gating_output.topk(topk)
    return logits.float().sigmoid(), ids.int()


def batch(tokens, config=BF16, logits_dtype=torch.float32):
    x = torch.randn(tokens, config.hidden_size, device=DEVICE, dtype=activation_dtype(config))
    return x, torch.randn(tokens, config.num_experts, device=DEVICE).to(logits_dtype)


def is_clear_cut(config, logits, bias):
    """The rows without near ties, which some of vLLM's routers settle in 16-bit arithmetic."""
    chosen = route(config, logits, bias)[0].sort().values
    clear = torch.ones(len(logits), dtype=torch.bool, device=DEVICE)
    for _ in range(64):
        nudged = route(config, logits + 0.03 * torch.randn(logits.shape, device=DEVICE), bias)
        clear &= (nudged[0].sort().values == chosen).all(dim=1)
    return clear


def shared_expert():
    linear = torch.nn.Linear(256, 256, device=DEVICE, dtype=torch.bfloat16)
    return linear.requires_grad_(False)


def error_limit(layer, tokens):
    served = layer.method.served
    backend = served.resolution.backend_for(tokens)
    return get_format(served.config.quant).error_limit(backend.QUANTIZES_ACTIVATIONS)


@dataclass
class Layer:
    """vLLM's layer, and the checkpoint of all its experts."""

    runner: torch.nn.Module
    config: MoEConfig
    vllm_config: VllmConfig
    weights: Weights | None = None

    @property
    def experts(self):
        return self.runner.routed_experts

    @property
    def method(self):
        return self.experts.quant_method

    @property
    def is_ours(self):
        return type(self.method).__module__.startswith("moe_backends.")

    def load_checkpoint(self, weights=None):
        """Another rank's weights or new random ones, through vLLM's loader."""
        random = get_format(self.config.quant).random
        self.weights = weights or Weights(**random(self.config, DEVICE))
        list(self.experts.load_weights(self._checkpoint()))

    def load(self, weights=None):
        self.load_checkpoint(weights)
        return self.finish_loading()

    def reload(self, load):
        """Directly where the checkpoint's layout was recorded, and otherwise layer by layer."""
        with set_current_vllm_config(self.vllm_config):
            reload.start_reload(self.runner)
            load(self)
            reload.finish_reload(self.runner, MODEL, torch.device(DEVICE))

    def finish_loading(self):
        with set_current_vllm_config(self.vllm_config):
            self.method.process_weights_after_loading(self.experts)
        return self

    def __call__(self, x, logits, padding=None):
        with set_forward_context(None, self.vllm_config, is_padding=padding):
            return self.runner(x, logits)

    def exact(self, x, ids, topk_weights):
        return exact(self.config, self.weights, x, ids, topk_weights)

    def exact_with_vllm_routing(self, x, logits):
        with torch.compiler.set_stance("force_eager"):
            topk_weights, ids = self.runner.router.select_experts(x, logits)
        return self.exact(x, ids, topk_weights)

    def _checkpoint(self):
        weights = self.weights
        stacks = {"weight": (weights.w13, weights.w2)}
        if weights.w13_scale is not None:
            inverse = hasattr(self.experts, "w13_weight_scale_inv")
            name = "weight_scale_inv" if inverse else "weight_scale"
            stacks[name] = weights.w13_scale, weights.w2_scale
        for name, (w13, w2) in stacks.items():
            for expert in range(self.config.num_experts):
                parts = (*w13[expert].chunk(2), w2[expert])
                for projection, part in zip(("gate", "up", "down"), parts, strict=True):
                    yield f"{expert}.{projection}_proj.{name}", part


def engine_config(flag="moeb"):
    return VllmConfig(
        kernel_config=KernelConfig(moe_backend=flag), device_config=DeviceConfig(DEVICE)
    )


def build(
    vllm_config="moeb", config=BF16, name="model.layers.0.mlp.experts", device=DEVICE, **options
):
    """A layer before loading, from a value of the flag or a config that layers share."""
    if isinstance(vllm_config, str):
        vllm_config = engine_config(vllm_config)
    if config.quant == "fp8_block":
        options.setdefault("quant_config", fp8())
    options.setdefault("params_dtype", activation_dtype(config))
    sizes = config.num_experts, config.top_k, config.hidden_size, config.intermediate_size
    with set_current_vllm_config(vllm_config), torch.device(device):
        return Layer(FusedMoEFactory(*sizes, prefix=name, **options), config, vllm_config)
