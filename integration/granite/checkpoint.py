"""Download Granite 3.1 1B-A400M into a folder, whole or cut short, and derive variants of it."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor, stack

from moe_backends import MoEConfig
from moe_backends.formats import FORMATS, get_format

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CUT_VOCABULARY = 8192
W13, W2 = "input_linear.weight", "output_linear.weight"


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = json.loads((folder / "config.json").read_text())
        return cls(config, load_file(folder / "model.safetensors"))

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        save_file(self.tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def layer(self, quant: str = "none") -> MoEConfig:
        return MoEConfig.model_validate(
            {
                "num_experts": self.config["num_local_experts"],
                "top_k": self.config["num_experts_per_tok"],
                "hidden_size": self.config["hidden_size"],
                "intermediate_size": self.config["intermediate_size"],
                "quant": quant,
            }
        )


def download() -> Checkpoint:
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    return Checkpoint.read(Path(folder))


def cut(source: Checkpoint, layers: int) -> Checkpoint:
    """The first layers, and the first rows of the vocabulary."""
    if not 1 <= layers <= source.config["num_hidden_layers"]:
        raise ValueError(f"layers is {layers}, expected 1 to {source.config['num_hidden_layers']}")
    tensors = {
        name: tensor[:CUT_VOCABULARY] if "embed_tokens" in name or "lm_head" in name else tensor
        for name, tensor in source.tensors.items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < layers
    }
    sizes = {"num_hidden_layers": layers, "vocab_size": CUT_VOCABULARY}
    return Checkpoint(source.config | sizes, tensors)


def with_swapped_experts(source: Checkpoint) -> Checkpoint:
    """A broken model: the first layer's first two experts have each other's weights."""
    order = [1, 0, *range(2, source.config["num_local_experts"])]
    names = [f"model.layers.0.block_sparse_moe.{name}" for name in (W13, W2)]
    return Checkpoint(source.config, source.tensors | {n: source.tensors[n][order] for n in names})


def to_fp8(source: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The model with block-FP8 experts, and the same values with the experts in float32.

    Attention stays in BF16, so that its error does not hide that of the experts.
    """
    config, format = source.layer("fp8_block"), get_format("fp8_block")
    quantized, exact = dict(source.tensors), dict(source.tensors)
    unquantized = []
    for index in range(source.config["num_hidden_layers"]):
        unquantized += [f"model.layers.{index}.self_attn.{part}_proj" for part in "qkvo"]
        moe = f"model.layers.{index}.block_sparse_moe."
        stored = format.quantize(config, quantized.pop(moe + W13), quantized.pop(moe + W2))
        experts = range(config.num_experts)
        w13, w2 = zip(*(format.dequantize(config, stored, each) for each in experts), strict=True)
        exact[moe + W13], exact[moe + W2] = stack(w13), stack(w2)
        for ours, theirs in (("", "weight"), ("_scale", "weight_scale_inv")):
            for each in experts:
                parts = *stored[f"w13{ours}"][each].chunk(2), stored[f"w2{ours}"][each]
                for name, part in zip(("gate", "up", "down"), parts, strict=True):
                    quantized[f"{moe}experts.{each}.{name}_proj.{theirs}"] = part.clone()
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [config.scale_block] * 2,
        "ignored_layers": unquantized,
    }
    return (
        Checkpoint(source.config | {"quantization_config": quantization}, quantized),
        Checkpoint(source.config, exact),
    )


def to_compressed(source: Checkpoint, quant: str) -> tuple[Checkpoint, Checkpoint]:
    """Like `to_fp8`, for a format of `compressed.SCHEMES`. None of our code gives the values."""
    from integration.granite import compressed

    quantized, exact = dict(source.tensors), dict(source.tensors)
    for index in range(source.config["num_hidden_layers"]):
        moe = f"model.layers.{index}.block_sparse_moe."
        for name, parts in ((W13, ("gate", "up")), (W2, ("down",))):
            dense = quantized.pop(moe + name)
            values = []
            for expert, whole in enumerate(dense):
                # Gate and up share a global scale, as vLLM's own NVFP4 kernels need.
                peak = whole.abs().max()
                for part, matrix in zip(parts, whole.chunk(len(parts)), strict=True):
                    stored, value = compressed.compress(quant, matrix, peak)
                    values.append(value)
                    prefix = f"{moe}experts.{expert}.{part}_proj."
                    quantized |= {prefix + key: each.contiguous() for key, each in stored.items()}
            exact[moe + name] = stack(values).view(dense.shape)
    config = source.config | {"quantization_config": compressed.quantization_config(quant)}
    return Checkpoint(config, quantized), Checkpoint(source.config, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--layers", type=int, help=f"keep this many layers and {CUT_VOCABULARY} vocabulary rows"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--fp8", action="store_true", help="store the experts in block FP8")
    formats.add_argument(
        "--quant",
        choices=[name for name in FORMATS if name not in ("none", "fp8_block")],
        help="store the experts in this format, as compressed-tensors does",
    )
    args = parser.parse_args()
    checkpoint = download() if args.layers is None else cut(download(), args.layers)
    if args.quant:
        checkpoint = to_compressed(checkpoint, args.quant)[0]
    (to_fp8(checkpoint)[0] if args.fp8 else checkpoint).write(args.folder)


if __name__ == "__main__":
    main()
