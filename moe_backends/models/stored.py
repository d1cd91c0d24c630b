"""One projection's tensors, from a checkpoint's names and packing to its format's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_backends.config import MoEConfig
from moe_backends.formats import TensorSpec, layouts
from moe_backends.formats.nibbles import as_bytes
from moe_backends.models.errors import ModelError
from moe_backends.models.quantization import Packing
from moe_backends.models.tensors import Tensors

_WEIGHT = (".weight", "")
_SCALE = (".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv", "_scales", "_weight_scale")
_BIAS = (".bias", "_bias")
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


@dataclass(frozen=True)
class StoredProjection:
    """Of one expert, or of all in a first dimension."""

    tensors: Tensors
    names: list[str]
    """Each way that the part before `.weight` may be spelt."""
    config: MoEConfig
    packing: Packing

    def read(self, specs: dict[str, TensorSpec]) -> dict[str, Tensor]:
        """The tensors by suffix, in the types of `specs`. Their shapes are not checked."""
        found = {"": self._weight(specs[""].dtype)}
        if "_scale" in specs:
            found["_scale"] = self._scale(specs["_scale"].dtype)
        if "_zero" in specs:
            found["_zero"] = self._zero_points()
        if "_global_scale" in specs:
            found["_global_scale"] = self._global_scale()
        if "_bias" in specs:
            found["_bias"] = self._first(*_BIAS).to(specs["_bias"].dtype)
        elif self._holds(*_BIAS) and self._first(*_BIAS).any():
            raise ModelError(f"{self.names[0]} has a bias, but config.json implies none")
        return found

    def _weight(self, dtype: torch.dtype) -> Tensor:
        match self.config.quant, self.packing:
            case "none", _:
                return self._typed(_UNQUANTIZED, *_WEIGHT).to(dtype)
            case "mxfp4", _ if self._holds("_blocks"):
                return layouts.gpt_oss_codes(self._typed((torch.uint8,), "_blocks"))
            case "mxfp4" | "nvfp4", _:
                return as_bytes(self._typed(_FP4_PAIRS, ".weight_packed", *_WEIGHT))
            case "int4", packing:
                self._check_column_order()
                if packing == "rows":
                    return as_bytes(self._typed((torch.int32,), ".weight_packed"))
                convert = layouts.awq_codes if packing == "awq" else layouts.gptq_codes
                return convert(self._typed((torch.int32,), ".qweight"))
        return self._typed((dtype,), *_WEIGHT)

    def _scale(self, dtype: torch.dtype) -> Tensor:
        if self.config.quant == "mxfp4":
            return as_bytes(self._typed((torch.uint8, torch.float8_e8m0fnu), *_SCALE))
        if self.packing != "rows":
            return layouts.exactly(layouts.by_output(self._first(".scales")), dtype)
        return layouts.exactly(self._first(*_SCALE), dtype)

    def _zero_points(self) -> Tensor:
        if self.packing == "rows":
            return layouts.compressed_zero_points(self._typed((torch.int32,), ".weight_zero_point"))
        packed = self._typed((torch.int32,), ".qzeros")
        if self.packing == "awq":
            return layouts.awq_zero_points(packed)
        return layouts.gptq_zero_points(packed, version=1 if self.packing == "gptq" else 2)

    def _global_scale(self) -> Tensor:
        if self._holds(".weight_global_scale"):
            return layouts.multiplying(self._first(".weight_global_scale"))
        return self._first(".weight_scale_2").float()

    def _check_column_order(self) -> None:
        names = (".g_idx", ".weight_g_idx")
        if self._holds(*names):
            groups = self._first(*names)
            if (groups != torch.arange(groups.shape[-1]) // self.config.group_size).any():
                raise ModelError(f"{self.names[0]} is in activation order, which is not supported")

    def _typed(self, dtypes: tuple[torch.dtype, ...], *suffixes: str) -> Tensor:
        tensor = self._first(*suffixes)
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"{self.names[0]} holds {tensor.dtype} weights or scales, but config.json says "
                f"that their format is {self.config.quant}"
            )
        return tensor

    def _first(self, *suffixes: str) -> Tensor:
        return self.tensors.first(*self._spellings(suffixes))

    def _holds(self, *suffixes: str) -> bool:
        return self.tensors.holds(*self._spellings(suffixes))

    def _spellings(self, suffixes: tuple[str, ...]) -> list[str]:
        return [name + suffix for name in self.names for suffix in suffixes]
