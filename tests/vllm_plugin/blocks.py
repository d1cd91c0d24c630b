"""The MoE blocks of vLLM's own models, with random weights, at any size."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import Gemma4TextConfig
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.vllm_plugin.checkpoints import swiglu
from tests.vllm_plugin.engine import DEVICE, MODEL, engine_config
from tests.vllm_plugin.test_activations import RELU2, clamped, native

PREFIX = "model.layers.0.mlp"
VOCABULARY = 50


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


def stated(sizes, **entries):
    """A model's config, with the sizes under each name that they go by."""
    names = {
        "n_routed_experts num_experts num_local_experts": sizes.experts,
        "num_experts_per_tok num_experts_per_token": sizes.top_k,
        "hidden_size": sizes.hidden,
        "intermediate_size moe_intermediate_size": sizes.inner,
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size": sizes.inner,
    }
    common = {name: value for each, value in names.items() for name in each.split()} | {
        "model_type": "",
        "hidden_act": "silu",
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "vocab_size": VOCABULARY,
    }
    return SimpleNamespace(**common | entries)


def model(name):
    """Imported late, so that a model which cannot be imported fails only its own tests."""
    return import_module(name if name.startswith("vllm.") else f"vllm.model_executor.models.{name}")


def describing(vllm_config, config):
    entries = {"hf_config": config, "hf_text_config": config, "dtype": torch.bfloat16}
    return SimpleNamespace(**vars(vllm_config) | {"model_config": SimpleNamespace(**entries)})


def deepseek_v3(engine, sizes):
    config, mode = stated(sizes, n_group=8, topk_group=4), RoutedScaleMode.OUTPUT_FP16_GUARD
    block = model("deepseek_v2").DeepseekV2MoE
    return block(config, engine.parallel_config, prefix=PREFIX, routed_scale_mode=mode)


def deepseek_v4(engine, sizes, hash_layers=0):
    config = stated(sizes, scoring_func="sqrtsoftplus", routed_scaling_factor=1.5, swiglu_limit=1.5)
    block = model("vllm.models.deepseek_v4.nvidia.model").DeepseekV4MoE
    return block(describing(engine, config), PREFIX, num_hash_layers=hash_layers)


def qwen3_5(engine, sizes):
    return model("qwen3_next").Qwen3NextSparseMoeBlock(describing(engine, stated(sizes)), PREFIX)


def kimi_k2(engine, sizes):
    block, mode = model("deepseek_v2").DeepseekV2MoE, RoutedScaleMode.OUTPUT_FP16_GUARD
    return block(stated(sizes), engine.parallel_config, prefix=PREFIX, routed_scale_mode=mode)


def kimi_k3(engine, sizes):
    config = stated(
        sizes,
        hidden_size=2 * sizes.hidden,
        routed_expert_hidden_size=sizes.hidden,
        latent_moe_use_norm=True,
        rms_norm_eps=1e-5,
        hidden_act="situ",
        activation_situ_beta=4.0,
        activation_situ_linear_beta=2.0,
        moe_renormalize=True,
        use_grouped_topk=True,
        num_expert_group=1,
        moe_router_activation_func="sigmoid",
        num_shared_experts=1,
    )
    block = model("vllm.models.kimi_k3.nvidia.model").KimiMoE
    with patch("torch.cuda.Event") if DEVICE == "cpu" else nullcontext():
        return block(config, engine, prefix=PREFIX)


def glm_4(engine, sizes):
    return model("glm4_moe").Glm4MoE(stated(sizes), prefix=PREFIX)


def glm_5(engine, sizes):
    block = model("vllm.models.glm5next.common.model").Glm5NextMoE
    config = stated(sizes, swiglu_limit=1.5, moe_router_dtype="float32")
    return block(config, engine.parallel_config, prefix=PREFIX)


def minimax_m2(engine, sizes):
    return model("minimax_m2").MiniMaxM2MoE(stated(sizes, use_routing_bias=True), prefix=PREFIX)


def minimax_m3(engine, sizes):
    config = stated(sizes, hidden_act="swigluoai", swiglu_limit=7.0, swiglu_alpha=1.702)
    return model("vllm.models.minimax_m3.nvidia.model").MiniMaxM3MoE(config, 0, prefix=PREFIX)


def gpt_oss(engine, sizes):
    return model("gpt_oss").MLPBlock(describing(engine, stated(sizes)), 0, PREFIX)


def llama_4(engine, sizes):
    config = stated(sizes, num_experts_per_tok=1)
    return model("llama4").Llama4MoE(describing(engine, config), PREFIX)


class Gemma4Block(torch.nn.Module):
    """Gemma 4 has no class for it: its decoder layer holds the router and the experts."""

    def __init__(self, engine, sizes):
        super().__init__()
        config = Gemma4TextConfig(
            hidden_size=sizes.hidden,
            intermediate_size=sizes.inner,
            num_experts=sizes.experts,
            top_k_experts=sizes.top_k,
            moe_intermediate_size=sizes.inner,
        )
        with patch.object(model("gemma4"), "Gemma4Attention"):
            layer = model("gemma4").Gemma4DecoderLayer(config, prefix=PREFIX)
        self.router, self.experts = layer.router, layer.experts

    def forward(self, x):
        return self.experts(x, self.router(x))


def nemotron_h(engine, sizes):
    latent = {"hidden_size": 2 * sizes.hidden, "moe_latent_size": sizes.hidden}
    config = stated(sizes, mlp_hidden_act="relu2", mlp_bias=False, **latent)
    block = model("vllm.models.nemotron_h.common.model").NemotronHMoE
    return block(config, parallel_config=engine.parallel_config, prefix=PREFIX)


@dataclass(frozen=True)
class Model:
    build: Callable
    real: Sizes
    """The size of the model's experts, but few of them."""
    activation: Callable = swiglu
    """In vLLM's own torch code."""
    fuses_routing: bool = True
    width: int = 1
    """Of the block's input, in hidden sizes of the experts."""
    reads_token_ids: bool = False


MODELS = {
    "deepseek_v3": Model(deepseek_v3, Sizes(32, 8, 7168, 256)),
    "deepseek_v4": Model(deepseek_v4, Sizes(32, 6, 4096, 512), clamped(1.5)),
    "deepseek_v4_hashed": Model(
        lambda engine, sizes: deepseek_v4(engine, sizes, hash_layers=1),
        Sizes(32, 6, 4096, 512),
        clamped(1.5),
        fuses_routing=False,
        reads_token_ids=True,
    ),
    "qwen3_5": Model(qwen3_5, Sizes(32, 8, 2048, 512)),
    "kimi_k2": Model(kimi_k2, Sizes(32, 8, 7168, 256)),
    "kimi_k3": Model(
        kimi_k3,
        Sizes(32, 16, 3584, 384),
        native(activation.SituAndMul, beta=4.0, linear_beta=2.0),
        fuses_routing=False,
        width=2,
    ),
    "glm_4": Model(glm_4, Sizes(32, 8, 4096, 1408)),
    "glm_5": Model(glm_5, Sizes(32, 8, 4096, 256), clamped(1.5)),
    "minimax_m2": Model(minimax_m2, Sizes(32, 8, 3072, 1536)),
    "minimax_m3": Model(minimax_m3, Sizes(32, 4, 6144, 768), clamped(7.0, 1.702, 1.0)),
    "gpt_oss": Model(
        gpt_oss, Sizes(32, 4, 2880, 2880), native(activation.SwigluOAIAndMul, alpha=1.702, limit=7)
    ),
    "llama_4": Model(llama_4, Sizes(16, 1, 5120, 1024)),
    "gemma_4": Model(
        Gemma4Block,
        Sizes(32, 8, 2816, 704),
        native(activation.GeluAndMul, approximate="tanh"),
        fuses_routing=False,
    ),
    "nemotron_h": Model(nemotron_h, Sizes(32, 6, 1024, 2688), RELU2, width=2),
}


@dataclass
class Block:
    module: torch.nn.Module
    vllm_config: VllmConfig

    @classmethod
    def random(cls, model, flag, sizes):
        """Before its weights are processed. They are the same whatever the flag."""
        vllm_config = engine_config(flag)
        with (
            set_current_vllm_config(vllm_config),
            set_default_torch_dtype(torch.bfloat16),
            torch.device(DEVICE),
        ):
            module = model.build(vllm_config, sizes).requires_grad_(False)
        generator = torch.Generator(DEVICE).manual_seed(0)
        for name, parameter in module.named_parameters():
            if not parameter.is_floating_point():
                parameter.random_(sizes.experts, generator=generator)
            elif "bias" in name:
                parameter.normal_(std=0.1, generator=generator)
            elif parameter.dim() == 1:
                parameter.uniform_(0.5, 1.5, generator=generator)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
        return cls(module, vllm_config)

    @property
    def runner(self):
        return self.module.experts

    @property
    def method(self):
        return self.runner.routed_experts.quant_method

    def finish_loading(self):
        with set_current_vllm_config(self.vllm_config):
            process_weights_after_loading(self.module, MODEL, torch.device(DEVICE))
        return self

    def __call__(self, *inputs):
        with (
            set_forward_context(None, self.vllm_config),
            torch.compiler.set_stance("force_eager"),
        ):
            return self.module(*inputs)


def inputs_of(model, sizes, tokens):
    x = torch.randn(tokens, model.width * sizes.hidden, device=DEVICE, dtype=torch.bfloat16)
    token_ids = torch.randint(VOCABULARY, (tokens,), device=DEVICE, dtype=torch.int32)
    return (x, token_ids) if model.reads_token_ids else (x,)
