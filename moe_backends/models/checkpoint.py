"""Reads one MoE layer's weights from a checkpoint, leaving the rest of the model alone."""

import re
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.formats import TensorSpec, get_format
from moe_backends.formats.layouts import deinterleave
from moe_backends.formats.projection import Projection, projections
from moe_backends.models.description import Storage, read_storage, shard
from moe_backends.models.errors import ModelError
from moe_backends.models.files import ModelFiles
from moe_backends.models.stored import StoredProjection
from moe_backends.models.tensors import Tensors

_DOWN_PROJECTION = re.compile(
    r"(?P<block>(?!mtp)(.*\.)?layers\.(?P<layer>\d+)\.(?!shared)\w+)\."
    r"(experts\.0\.(down_proj|w2)|(?P<fused>experts\.down_proj|output_linear))"
    r"(\.weight|\.weight_packed|\.qweight|_blocks)?"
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
_SEPARATE = {"w13": [("gate_proj", "w1"), ("up_proj", "w3")], "w2": [("down_proj", "w2")]}

_Matrices = dict[tuple[str, str], list[Tensor]]
"""By projection and suffix, the tensor of each matrix: expert by expert, the gate before up."""


class _Block(NamedTuple):
    """Where a layer's experts are."""

    prefix: str
    fused: bool
    """All experts in one tensor, with gate and up together."""


def read_weights(
    files: ModelFiles, whole: MoEConfig, tp_size: int = 1, layer: int | None = None
) -> Weights:
    """Rank 0's share of a layer, by default the first, on the CPU. `whole` is unsharded."""
    tensors, part = Tensors(files), shard(whole, tp_size)
    block = _find_block(tensors, whole, layer, files.name)
    read = _read_fused if block.fused else _read_separate
    try:
        stored = read(tensors, block.prefix, whole, read_storage(files))
    except UnsupportedError as error:
        raise ModelError(f"{block.prefix}: {error}") from error
    weights = Weights(**_first_share(stored, whole, part))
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
        biased = [i for i, block in blocks.items() if tensors.holds(*_bias_names(block))]
        layer = min(biased if biased and config.routing.correction_bias else blocks)
    if layer not in blocks:
        layers = ", ".join(map(str, sorted(blocks)))
        raise ModelError(f"layer {layer} of {model} has no experts; these do: {layers}")
    return blocks[layer]


def _specs(config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
    return get_format(config.quant).specs_with_bias(config, projection)


def _read_separate(tensors: Tensors, prefix: str, config: MoEConfig, storage: Storage) -> _Matrices:
    stored: _Matrices = defaultdict(list)
    for name, projection in projections(config).items():
        specs = _specs(config, projection._replace(parts=1))
        for expert, spellings in product(
            range(config.num_experts), _SEPARATE[name][-projection.parts :]
        ):
            names = [f"{prefix}.experts.{expert}.{spelling}" for spelling in spellings]
            found = StoredProjection(tensors, names, config, storage.packing).read(specs)
            for end, tensor in found.items():
                stored[name, end].append(_shaped(names[0], end, tensor, specs[end].shape[1:]))
    return stored


def _read_fused(tensors: Tensors, prefix: str, config: MoEConfig, storage: Storage) -> _Matrices:
    if (
        config.quant == "fp8_block"
        and config.gated
        and (storage.interleaved or config.intermediate_size % config.scale_block)
    ):
        raise ModelError(f"{prefix} has FP8 blocks that span gate and up, which is not supported")
    spellings = {
        "w13": ("experts.gate_up_proj", "input_linear") if config.gated else ("experts.up_proj",),
        "w2": ("experts.down_proj", "output_linear"),
    }
    names = {name: [f"{prefix}.{each}" for each in spellings[name]] for name in spellings}
    specs = {name: _specs(config, each) for name, each in projections(config).items()}
    found = {
        name: StoredProjection(tensors, names[name], config, storage.packing).read(specs[name])
        for name in names
    }
    # Either weight alone can be square, but not both.
    transposed = all(found[n][""].shape[1:] == specs[n][""].shape[:0:-1] for n in names)

    stored: _Matrices = {}
    for name, projection in projections(config).items():
        for end, tensor in found[name].items():
            shape = specs[name][end].shape
            if transposed and tensor.ndim == 3:
                tensor = tensor.mT
            if shape[1:] == (projection.parts, 1) and tensor.numel() in (1, config.num_experts):
                # One scale may serve both gate and up, or every expert.
                tensor = tensor.reshape(-1, 1, 1).expand(shape)
            tensor = _shaped(names[name][0], end, tensor, shape)
            if storage.interleaved and projection.parts == 2:
                tensor = deinterleave(tensor)
            stored[name, end] = [part for each in tensor for part in each.chunk(projection.parts)]
    return stored


def _shaped(name: str, end: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Tools differ in the dimensions of size 1 that they keep."""
    if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ModelError(
            f"{name} holds a {end[1:] or 'weight'} of {list(tensor.shape)} in our layout, but "
            f"config.json says {list(shape)}"
        )
    return tensor.reshape(shape)


def _first_share(stored: _Matrices, whole: MoEConfig, part: MoEConfig) -> dict[str, Tensor]:
    """The stacked tensors of `part`, which has the first of `whole`'s intermediate channels."""
    # `shard` may have made the blocks smaller.
    down = whole.scale_block // part.scale_block
    across = down * whole.group_size // part.group_size
    weights = {}
    for name, projection in projections(part).items():
        for end, spec in _specs(part, projection._replace(parts=1)).items():
            matrices = stored[name, end]
            if end in ("_scale", "_zero") and across > 1:
                matrices = [
                    m.repeat_interleave(down, 0).repeat_interleave(across, 1) for m in matrices
                ]
            corner = tuple(map(slice, spec.shape[1:]))
            stack = torch.cat([matrix[corner] for matrix in matrices])
            weights[name + end] = stack.unflatten(0, (part.num_experts, -1))
    return weights
