"""The experts' weight format, from the ways that quantization tools record it."""

from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from moe_backends.config import QuantMode
from moe_backends.models.errors import ModelError


class WeightFormat(NamedTuple):
    quant: QuantMode
    scale_block: int = 128


_BY_NAME: dict[str, QuantMode] = {
    "fbgemm_fp8": "fp8_channel",
    "fp4": "mxfp4",
    "fp8": "fp8_tensor",
    "fp8_pb_wo": "fp8_block",
    "fp8_per_channel_per_token": "fp8_channel",
    "gpt_oss_mxfp4": "mxfp4",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}


def _fp8_block(block: tuple[int, int] | None) -> WeightFormat:
    if block is None or block not in ((32, 32), (64, 64), (128, 128)):
        raise ModelError(f"FP8 blocks of {block} are not supported, only squares of 32, 64 or 128")
    return WeightFormat("fp8_block", block[0])


class _Weights(BaseModel):
    """A scheme of compressed-tensors."""

    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None

    def weight_format(self) -> WeightFormat:
        match self.type, self.num_bits, self.strategy, self.group_size:
            case "float", 8, "block", _:
                return _fp8_block(self.block_structure)
            case "float", 8, "channel", _:
                return WeightFormat("fp8_channel")
            case "float", 8, "tensor", _:
                return WeightFormat("fp8_tensor")
            case "float", 4, _, 16:
                return WeightFormat("nvfp4")
            case "float", 4, _, 32:
                return WeightFormat("mxfp4")
            case "int", 4, _, _:
                return WeightFormat("int4")
        raise ModelError(f"{self.type}{self.num_bits} weights by {self.strategy} are not supported")


class _Group(BaseModel):
    targets: list[str] = []
    weights: _Weights | None = None


class Quantization(BaseModel):
    """`quantization_config` in config.json, or `quantization` in hf_quant_config.json."""

    quant_method: str = ""
    quant_algo: str | None = Field(
        None, validation_alias=AliasChoices("moe_quant_algo", "quant_algo")
    )
    expert_dtype: str | None = Field(
        None, validation_alias=AliasChoices("store_dtype", "expert_dtype")
    )
    weight_block_size: tuple[int, int] | None = None
    bits: int | None = Field(None, validation_alias=AliasChoices("bits", "w_bit"))
    config_groups: dict[str, _Group] = {}

    def weight_format(self, expert_dtype: str | None) -> WeightFormat:
        """`expert_dtype` is config.json's own key, for experts unlike the other layers."""
        name = (self.quant_algo or self.expert_dtype or expert_dtype or self.quant_method).lower()
        if name == "fp8" and self.weight_block_size:
            return _fp8_block(self.weight_block_size)
        if name in _BY_NAME:
            return WeightFormat(_BY_NAME[name])
        if name in ("awq", "gptq") and self.bits == 4:
            return WeightFormat("int4")
        if name == "compressed-tensors":
            return self._format_of_groups()
        bits = f" with {self.bits} bits" if self.bits else ""
        raise ModelError(f"the weight format {name!r}{bits} is not supported")

    def _format_of_groups(self) -> WeightFormat:
        groups = list(self.config_groups.values())
        named = [group for group in groups if any("experts" in name for name in group.targets)]
        formats = {group.weights.weight_format() for group in named or groups if group.weights}
        if len(formats) > 1:
            names = " and ".join(sorted(found.quant for found in formats))
            raise ModelError(f"a mix of {names} weights is not supported")
        return formats.pop() if formats else WeightFormat("none")
