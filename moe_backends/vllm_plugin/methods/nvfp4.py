"""NVFP4 weights. Gate and up keep a global scale each, where vLLM's kernels take the gate's."""

from typing import Any

from moe_backends.config import FP4_GROUP_SIZES
from moe_backends.errors import UnsupportedError
from moe_backends.formats import layouts
from moe_backends.vllm_plugin.methods.base import Fields, ServedMethod, Stored

_GROUP_SIZE = FP4_GROUP_SIZES["nvfp4"]


class _Nvfp4(ServedMethod):
    def weight_format(self) -> Fields:
        self.check_whole_groups(_GROUP_SIZE)
        return {"quant": "nvfp4"}


class ModelOptNvfp4(_Nvfp4):
    quant_config: Any

    def weight_format(self) -> Fields:
        if (size := self.quant_config.group_size) != _GROUP_SIZE:
            raise UnsupportedError(f"NVFP4 in groups of {size} is not implemented")
        return super().weight_format()

    def stored(self) -> dict[str, Stored]:
        return super().stored() | {"_global_scale": Stored("weight_scale_2")}


class CompressedNvfp4(_Nvfp4):
    def stored(self) -> dict[str, Stored]:
        return super().stored() | {
            "": Stored("weight_packed"),
            "_global_scale": Stored("weight_global_scale", layouts.multiplying),
        }
