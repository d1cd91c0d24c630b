"""Reads one MoE layer's weights from a checkpoint, leaving the rest of the model alone."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.models.description import shard
from moe_backends.models.errors import ModelError
from moe_backends.models.files import ModelFiles
from moe_backends.models.tensors import Tensors

_DOWN_PROJECTION = re.compile(
    r"(?P<block>(?!mtp)(.*\.)?layers\.(?P<layer>\d+)\.(?!shared)\w+)\."
    r"(experts\.0\.(down_proj|w2)|(?P<fused>experts\.down_proj|output_linear))(\.weight)?"
)
_CORRECTION_BIASES = (
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "gate.expert_bias",
    "expert_bias",
    "gate.bias",
)
_WEIGHT = (".weight", "")
_SCALE = (".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv")
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)


class _Block(NamedTuple):
    """Where a layer's experts are."""

    prefix: str
    fused: bool
    """All experts in one tensor, with gate and up together."""


def read_weights(
    files: ModelFiles, whole: MoEConfig, tp_size: int = 1, layer: int | None = None
) -> Weights:
    """Rank 0's share of a layer, by default the first, on the CPU. `whole` is unsharded."""
    if whole.quant not in ("none", "fp8_block"):
        raise ModelError(f"{files.name}: reading {whole.quant} weights is not supported")
    tensors, part = Tensors(files), shard(whole, tp_size)
    block = _find_block(tensors, whole, layer, files.name)
    hidden, size = whole.hidden_size, part.intermediate_size

    stored = _projections(tensors, block, whole, _WEIGHT, 1)
    expected = (torch.float8_e4m3fn,) if whole.quant == "fp8_block" else _UNQUANTIZED
    if found := {matrix.dtype for expert in stored for matrix in expert} - set(expected):
        raise ModelError(
            f"{block.prefix} holds {found.pop()} weights, but config.json says that their "
            f"format is {whole.quant}"
        )
    w13, w2 = _stack(stored, hidden, size)
    if whole.quant == "none":
        dtype = getattr(torch, whole.dtype)
        weights = Weights(w13.to(dtype), w2.to(dtype))
    else:
        repeats = whole.scale_block // part.scale_block
        scales = [
            [s.float().repeat_interleave(repeats, 0).repeat_interleave(repeats, 1) for s in expert]
            for expert in _projections(tensors, block, whole, _SCALE, whole.scale_block)
        ]
        weights = Weights(w13, w2, *_stack(scales, *_blocks(part, part.scale_block)))
    if whole.routing.correction_bias:
        # Models with a second set of experts for images keep the text's bias first.
        bias = tensors.first(*_bias_names(block)).float()
        weights = weights._replace(correction_bias=bias[0] if bias.ndim == 2 else bias)
    return weights


def _bias_names(block: _Block) -> list[str]:
    return [f"{block.prefix}.{name}" for name in _CORRECTION_BIASES]


def _find_block(tensors: Tensors, config: MoEConfig, layer: int | None, model: str) -> _Block:
    blocks = {
        int(match["layer"]): _Block(match["block"], bool(match["fused"]))
        for match in map(_DOWN_PROJECTION.fullmatch, tensors.file_of)
        if match
    }
    if not blocks:
        raise ModelError(f"{model} holds no experts under a name that is known")
    if layer is None:
        # DeepSeek V4's first layers route by token id, and have no correction bias.
        biased = [i for i, block in blocks.items() if tensors.file_of.keys() & _bias_names(block)]
        layer = min(biased if biased and config.routing.correction_bias else blocks)
    if layer not in blocks:
        layers = ", ".join(map(str, sorted(blocks)))
        raise ModelError(f"layer {layer} of {model} has no experts; these do: {layers}")
    return blocks[layer]


def _blocks(config: MoEConfig, side: int) -> tuple[int, int]:
    """The hidden and intermediate sizes, counted in blocks."""
    return -(-config.hidden_size // side), -(-config.intermediate_size // side)


def _projections(
    tensors: Tensors, block: _Block, config: MoEConfig, suffixes: tuple[str, ...], side: int
) -> list[list[Tensor]]:
    """Each expert's gate, up and down as [out, in]: weights, or one scale a block of `side`."""
    hidden, size = _blocks(config, side)
    gated = config.gated

    def read(*names: str) -> Tensor:
        return tensors.first(*(f"{block.prefix}.{n}{end}" for n in names for end in suffixes))

    if block.fused:
        w13 = read("experts.gate_up_proj", "input_linear") if gated else read("experts.up_proj")
        w2 = read("experts.down_proj", "output_linear")
        # Either tensor alone can be square, but not both.
        rows = (1 + gated) * size
        if (w13.shape[1:], w2.shape[1:]) == ((hidden, rows), (size, hidden)):
            w13, w2 = w13.mT, w2.mT
        experts = [[*up.chunk(1 + gated), down] for up, down in zip(w13, w2, strict=False)]
    else:
        names = [("gate_proj", "w1")] * gated + [("up_proj", "w3"), ("down_proj", "w2")]
        experts = [
            [read(*(f"experts.{expert}.{name}" for name in spellings)) for spellings in names]
            for expert in range(config.num_experts)
        ]

    expected = [(size, hidden)] * (1 + gated) + [(hidden, size)]
    for expert in experts:
        found = [tuple(matrix.shape) for matrix in expert]
        if found != expected or len(experts) != config.num_experts:
            raise ModelError(
                f"{block.prefix} holds {len(experts)} experts of shapes {found}, but "
                f"config.json says {config.num_experts} of {expected}"
            )
    return experts


def _stack(experts: list[list[Tensor]], hidden: int, size: int) -> tuple[Tensor, Tensor]:
    """w13 and w2, of the first `size` intermediate channels."""
    ups = [matrix[:size, :hidden] for expert in experts for matrix in expert[:-1]]
    downs = [expert[-1][:hidden, :size] for expert in experts]
    return torch.stack(ups).reshape(len(experts), -1, hidden), torch.stack(downs)
