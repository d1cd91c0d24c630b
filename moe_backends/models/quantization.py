"""The experts' weight format, from the ways that quantization tools record it."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, model_validator

from moe_backends.config import FloatType, QuantMode
from moe_backends.models.errors import ModelError
from moe_backends.models.keys import spelt
from moe_backends.models.patterns import matches_all_experts, names_experts

Packing = Literal["rows", "gptq", "gptq_v2", "awq"]
"""`rows` is the formats' own: a row for each output, with any codes packed along it."""


class WeightFormat(NamedTuple):
    quant: QuantMode
    scale_block: int = 128
    group_size: int = 32
    zero_points: bool = False
    packing: Packing = "rows"

    def fields(self, model_dtype: FloatType) -> dict[str, Any]:
        """Those of `MoEConfig`, for a model whose config.json states this type."""
        fields = {name: value for name, value in self._asdict().items() if name != "packing"}
        # GPTQ and AWQ write float16 scales whatever the model's type. A float32 model runs in 16.
        scale_dtype = model_dtype if self.packing == "rows" else "float16"
        if self.quant == "int4" and (scale_dtype != model_dtype or scale_dtype == "float32"):
            fields["scale_dtype"] = scale_dtype
        return fields


_BY_NAME: dict[str, QuantMode] = {
    "bf16": "none",
    "bfloat16": "none",
    "fbgemm_fp8": "fp8_channel",
    "fp4": "mxfp4",
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8_channel",
    "gpt_oss_mxfp4": "mxfp4",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "w4a16_nvfp4": "nvfp4",
    "w8a16_fp8": "fp8_tensor",
}
_ACTIVATION_ORDER = "activation order, which scatters a group's columns, is not supported"


def _fp8_block(block: tuple[int, int] | None) -> WeightFormat:
    if block is None or block not in ((32, 32), (64, 64), (128, 128)):
        raise ModelError(f"FP8 blocks of {block} are not supported, only squares of 32, 64 or 128")
    return WeightFormat("fp8_block", block[0])


def _int4(group_size: int | None, zero_points: bool, packing: Packing) -> WeightFormat:
    if group_size is None or group_size not in (32, 64, 128):
        groups = "a whole row" if group_size in (None, -1) else group_size
        raise ModelError(f"INT4 groups of {groups} are not supported, only of 32, 64 or 128")
    return WeightFormat("int4", group_size=group_size, zero_points=zero_points, packing=packing)


def _only(formats: Iterable[WeightFormat]) -> WeightFormat:
    distinct = set(formats)
    if len(distinct) > 1:
        names = " and ".join(sorted(found.quant for found in distinct))
        raise ModelError(f"a mix of {names} weights, or of their group sizes, is not supported")
    return distinct.pop() if distinct else WeightFormat("none")


class _Entries(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, entries: object) -> object:
        if isinstance(entries, dict):
            return {key: value for key, value in entries.items() if value is not None}
        return entries


class _Weights(_Entries):
    """A scheme of compressed-tensors."""

    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    symmetric: bool = True
    actorder: str | bool = False

    def weight_format(self) -> WeightFormat:
        # The orders "weight" and "static" change only how the codes were chosen.
        if self.actorder in (True, "group", "dynamic"):
            raise ModelError(_ACTIVATION_ORDER)
        if self.type == "float" and not self.symmetric:
            raise ModelError("floating-point weights with zero points are not supported")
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
                return _int4(self.group_size, not self.symmetric, "rows")
        raise ModelError(f"{self.type}{self.num_bits} weights by {self.strategy} are not supported")


class _Group(_Entries):
    targets: list[str] = []
    weights: _Weights | None = None


class _Rotation(_Entries):
    location: str = ""


class _Rotations(_Entries):
    apply: list[_Rotation] = []


class _Transforms(_Entries):
    config_groups: dict[str, _Rotations] = {}

    def at_run_time(self) -> bool:
        places = {each.location for group in self.config_groups.values() for each in group.apply}
        return bool(places & {"input", "output"})


class Quantization(_Entries):
    """`quantization_config` in config.json, or `quantization` in hf_quant_config.json."""

    quant_method: str = ""
    quant_algo: str = spelt("moe_quant_algo", "quant_algo", default="")
    expert_dtype: str = spelt("store_dtype", "expert_dtype", default="")
    weight_block_size: tuple[int, int] | None = None
    bits: int | None = spelt("bits", "w_bit", default=None)
    group_size: int | None = spelt("group_size", "q_group_size", default=None)
    ignore: list[str] = spelt(
        "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", default=[]
    )
    # compressed-tensors
    config_groups: dict[str, _Group] = {}
    transform_config: _Transforms = _Transforms()
    # ModelOpt
    quantized_layers: dict[str, "Quantization"] = {}
    weight_scale_encoding: str = ""
    # GPTQ
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = spelt("checkpoint_format", "format", default="gptq")
    dynamic: dict[str, dict[str, object]] = {}
    # AWQ
    zero_point: bool = True
    version: str | float = "gemm"

    def weight_format(self, expert_dtype: str = "") -> WeightFormat:
        """`expert_dtype` is config.json's own key, for experts unlike the FP8 layers around."""
        skipped = [f"re:{rule[2:]}" for rule in self.dynamic if rule.startswith("-:")]
        if any(map(matches_all_experts, self.ignore + skipped)):
            return WeightFormat("none")
        if self.weight_scale_encoding:
            raise ModelError(f"the scale encoding {self.weight_scale_encoding} is not supported")
        # A tool that quantizes the model again leaves the old `expert_dtype` in the file.
        if self.quant_method not in ("", "fp8", "deepseek_v4_fp8"):
            expert_dtype = ""
        name = (self.quant_algo or self.expert_dtype or expert_dtype or self.quant_method).lower()
        match name:
            case "":
                raise ModelError("the weights are quantized, but quant_method is missing")
            case "fp8" if self.weight_block_size:
                return _fp8_block(self.weight_block_size)
            case "fp8_pb_wo" | "fp8_block_scales":
                return _fp8_block((self.group_size or 128,) * 2)
            case "nvfp4" | "w4a16_nvfp4" if self.group_size not in (None, 16):
                raise ModelError(f"NVFP4 groups of {self.group_size} are not supported, only of 16")
            case "gptq" if self.bits == 4:
                return self._gptq()
            case "awq" if self.bits == 4:
                return self._awq()
            case "compressed-tensors":
                return self._format_of_groups()
            case "mixed_precision":
                layers = self.quantized_layers.items()
                return _only(each.weight_format() for key, each in layers if names_experts(key))
        if name in _BY_NAME:
            return WeightFormat(_BY_NAME[name])
        bits = f" with {self.bits} bits" if self.bits else ""
        raise ModelError(f"the weight format {name!r}{bits} is not supported")

    def _gptq(self) -> WeightFormat:
        if self.desc_act:
            raise ModelError(f"GPTQ's {_ACTIVATION_ORDER}")
        if any(changes and not rule.startswith("-:") for rule, changes in self.dynamic.items()):
            raise ModelError("GPTQ's `dynamic` rules, which vary the format, are not supported")
        if self.checkpoint_format not in ("gptq", "gptq_v2"):
            raise ModelError(f"GPTQ packed for {self.checkpoint_format} is not supported")
        packing: Packing = "gptq" if self.checkpoint_format == "gptq" else "gptq_v2"
        return _int4(self.group_size or 128, not self.sym, packing)

    def _awq(self) -> WeightFormat:
        if str(self.version).lower() != "gemm":
            raise ModelError(f"AWQ packed for {self.version} is not supported, only for gemm")
        if not self.zero_point:
            raise ModelError("AWQ without zero points is not supported")
        return _int4(self.group_size or 128, True, "awq")

    def _format_of_groups(self) -> WeightFormat:
        if self.transform_config.at_run_time():
            raise ModelError("transforms of the activations at run time are not supported")
        groups = list(self.config_groups.values())
        named = [group for group in groups if any(map(names_experts, group.targets))]
        return _only(group.weights.weight_format() for group in named or groups if group.weights)
