"""A random layer in each family of checkpoint, and the result that other code says it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn.functional import linear, silu
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from moe_backends import MoEConfig
from tests.models import test_quantized_checkpoints as writers
from tests.vllm_plugin.engine import DEVICE, build, top_k_then_sigmoid

SIZES = MoEConfig(num_experts=8, top_k=2, hidden_size=256, intermediate_size=384)
PARTS = ("gate_proj", "up_proj", "down_proj")
GPT_OSS = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}


@dataclass(frozen=True)
class Family:
    quant: str
    method: str
    """The class in which vLLM holds the weights."""
    quantizer: str | None
    stated: dict
    write: Callable
    """From a shape to a projection's tensors, and their values by an independent decoder."""
    options: dict = field(default_factory=dict)

    def quant_config(self):
        if self.quantizer is None:
            return None
        return get_quantization_config(self.quantizer).from_config(dict(self.stated))

    def build(self, vllm_config="moeb_reference", config=SIZES, **options):
        options = {"custom_routing_function": top_k_then_sigmoid} | self.options | options
        return build(vllm_config, config, quant_config=self.quant_config(), **options)


def online(name):
    return OnlineQuantizationConfig(resolve_quantization_config(name, None))


def unquantized(rows, columns):
    weight = (torch.randn(rows, columns) / 8).bfloat16()
    return {"weight": weight}, weight.float()


def adding(write, **tensors):
    def with_more(rows, columns):
        stored, values = write(rows, columns)
        return stored | tensors, values

    return with_more


def compressed(quant, method, writer, activations=None, **tensors):
    stated, write = writers.WRITERS[writer] if isinstance(writer, str) else writer
    group = stated["config_groups"]["group_0"] | {"input_activations": activations}
    stated = stated | {"config_groups": {"group_0": group}, "ignore": []}
    return Family(quant, method, "compressed-tensors", stated, adding(write, **tensors))


def packed(method, quantizer, writer):
    stated, write = writer

    def as_mapped(rows, columns):
        stored, values = write(rows, columns)
        # vLLM drops this tensor before any layer sees it.
        stored.pop("g_idx", None)
        return stored, values

    return Family("int4", method, quantizer, {"desc_act": False} | stated, as_mapped)


def mxfp4(rows, columns):
    stored, values = writers.WRITERS["deepseek mxfp4"][1](rows, columns)
    return {"weight": stored["weight"], "weight_scale": stored["scale"]}, values


def fp8_without_input_scale(rows, columns):
    stored, values = STATIC_FP8(rows, columns)
    del stored["input_scale"]
    return stored, values


def block_fp8(rows, columns):
    weight = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
    scales = writers.random_scales(rows // 128, columns // 128)
    values = weight.float() * torch.kron(scales, torch.ones(128, 128))
    return {"weight": weight, "weight_scale_inv": scales}, values


STATIC, STATIC_FP8 = writers.WRITERS["static fp8_tensor"]
E4M3, INT4 = "CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsWNA16MoEMethod"
NVFP4 = "CompressedTensorsW4A4Nvfp4MoEMethod"
FP8_INPUT = {"num_bits": 8, "type": "float"}
FP4_INPUT = {"num_bits": 4, "type": "float"}
FAMILIES = {
    "fp8_static": Family("fp8_tensor", "Fp8MoEMethod", "fp8", STATIC, STATIC_FP8),
    "fp8_dynamic": Family(
        "fp8_tensor",
        "Fp8MoEMethod",
        "fp8",
        STATIC | {"activation_scheme": "dynamic"},
        fp8_without_input_scale,
    ),
    "modelopt_fp8": Family(
        "fp8_tensor", "ModelOptFp8MoEMethod", "modelopt", {"quant_algo": "FP8"}, STATIC_FP8
    ),
    "compressed_fp8_tensor": compressed(
        "fp8_tensor",
        E4M3,
        "compressed fp8_tensor",
        FP8_INPUT | {"strategy": "tensor"},
        input_scale=torch.tensor([0.3]),
    ),
    "compressed_fp8_channel": compressed(
        "fp8_channel",
        E4M3,
        "compressed fp8_channel",
        FP8_INPUT | {"strategy": "token", "dynamic": True},
    ),
    "deepseek_mxfp4": Family("mxfp4", "Mxfp4MoEMethod", "mxfp4", {}, mxfp4),
    "gpt_oss_mxfp4": Family("mxfp4", "GptOssMxfp4MoEMethod", "gpt_oss_mxfp4", {}, mxfp4, GPT_OSS),
    "gpt_oss_bf16": Family("none", "UnquantizedFusedMoEMethod", None, {}, unquantized, GPT_OSS),
    "compressed_mxfp4": compressed("mxfp4", "PackedMxfp4MoEMethod", "compressed mxfp4"),
    "compressed_mxfp4_w4a4": compressed(
        "mxfp4",
        "CompressedTensorsW4A4Mxfp4MoEMethod",
        "compressed mxfp4",
        FP4_INPUT | {"strategy": "group", "group_size": 32, "dynamic": True},
    ),
    "compressed_mxfp4_w4a8": compressed(
        "mxfp4",
        "CompressedTensorsW4A8Mxfp4MoEMethod",
        "compressed mxfp4",
        FP8_INPUT | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "compressed_int4": compressed("int4", INT4, "compressed int4"),
    "compressed_int4_zeros": compressed("int4", INT4, writers.compressed_int4(64, symmetric=False)),
    "gptq": packed("AutoGPTQMoEMethod", "auto_gptq", writers.WRITERS["gptq int4"]),
    "awq": packed(
        "AutoAWQMoEMethod", "auto_awq", writers.packed_by_vllm("awq", 32, zero_point=True)
    ),
    "wna16_gptq_zeros": packed(
        "MoeWNA16Method", "moe_wna16", writers.WRITERS["gptq asymmetric int4"]
    ),
    "modelopt_nvfp4": Family(
        "nvfp4", "ModelOptNvFp4FusedMoE", "modelopt_fp4", *writers.WRITERS["modelopt nvfp4"]
    ),
    "compressed_nvfp4": compressed("nvfp4", NVFP4, "compressed nvfp4"),
    "compressed_nvfp4_w4a4": compressed(
        "nvfp4",
        NVFP4,
        "compressed nvfp4",
        FP4_INPUT | {"strategy": "tensor_group", "group_size": 16, "dynamic": "local"},
        input_global_scale=torch.tensor([300.0]),
    ),
}
BF16_FAMILY = Family("none", "UnquantizedFusedMoEMethod", None, {}, unquantized)
BLOCK_FP8_FAMILY = Family(
    "fp8_block",
    "Fp8MoEMethod",
    "fp8",
    STATIC | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    block_fp8,
)


def swiglu(both):
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


def interleave(gate, up):
    return torch.stack([gate, up], dim=1).flatten(0, 1)


class Checkpoint:
    def __init__(self, family, config=SIZES, bias=False, gated=True):
        self.is_gpt_oss = family.options is GPT_OSS
        self.config = config
        self.stored, self.values, self.biases = {}, {}, {}
        up = config.intermediate_size, config.hidden_size
        shapes = dict(zip(PARTS, (up, up, up[::-1]), strict=True))
        self.w13_parts = PARTS[:2] if gated else PARTS[1:2]
        for expert in range(config.num_experts):
            for part in (*self.w13_parts, "down_proj"):
                key = expert, part
                self.stored[key], values = family.write(*shapes[part])
                self.values[key] = values.to(DEVICE, torch.float32)
                self.biases[key] = torch.zeros(len(values), device=DEVICE)
                if bias or self.is_gpt_oss:
                    self.stored[key]["bias"] = torch.randn(len(values)).bfloat16()
                    self.biases[key] += self.stored[key]["bias"].to(DEVICE)

    def load_into(self, layer):
        """Through the loader of vLLM's layer, which takes its rank's share."""
        if self.is_gpt_oss:
            self._load_gpt_oss(layer.experts)
            return
        tensors = [
            (f"{expert}.{part}.{name}", tensor)
            for (expert, part), stored in self.stored.items()
            for name, tensor in stored.items()
        ]
        list(layer.experts.load_weights(tensors))

    def served_by(self, layer):
        self.load_into(layer)
        return layer.finish_loading()

    def matrices(self, expert):
        w13 = torch.cat([self.values[expert, part] for part in self.w13_parts])
        return w13, self.values[expert, "down_proj"]

    def exact(self, x, ids, shares, activation=swiglu):
        if self.is_gpt_oss:
            return self._gpt_oss_in_transformers()(x.float(), ids.long(), shares)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(self.config.num_experts):
            w13, w2 = self.matrices(expert)
            w13_bias = torch.cat([self.biases[expert, part] for part in self.w13_parts])
            inner = activation(linear(x.float(), w13, w13_bias))
            share = (shares * (ids == expert)).sum(dim=1, keepdim=True)
            out += share * linear(inner, w2, self.biases[expert, "down_proj"])
        return out

    def _load_gpt_oss(self, experts):
        # Slots past the checkpoint's experts are redundant copies of the first ones.
        for slot in range(experts.global_num_experts):
            gate, up, down = (self.stored[slot % self.config.num_experts, part] for part in PARTS)
            for name in down:
                parts = [each[name] for each in (gate, up, down)]
                parts = [p.view(torch.uint8) if p.itemsize == 1 else p for p in parts]
                for prefix, tensor in (("w13", interleave(*parts[:2])), ("w2", parts[2])):
                    if name == "weight" and tensor.is_floating_point():
                        tensor = tensor.T
                    parameter = getattr(experts, f"{prefix}_{name}")
                    shard = f"gpt_oss_{prefix}"
                    parameter.weight_loader(parameter, tensor, f"{prefix}_{name}", shard, slot)

    def _gpt_oss_in_transformers(self):
        config = GptOssConfig(
            num_local_experts=self.config.num_experts,
            hidden_size=self.config.hidden_size,
            intermediate_size=self.config.intermediate_size,
            experts_implementation="eager",
        )
        module = GptOssExperts(config).requires_grad_(False).to(DEVICE)
        for expert in range(self.config.num_experts):
            gate, up, down = (self.values[expert, part] for part in PARTS)
            module.gate_up_proj[expert], module.down_proj[expert] = interleave(gate, up).T, down.T
            gate, up, down = (self.biases[expert, part] for part in PARTS)
            module.gate_up_proj_bias[expert] = interleave(gate, up)
            module.down_proj_bias[expert] = down
        return module
