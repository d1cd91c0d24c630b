"""MXFP4 weights, which vLLM loads in the format's own layout."""

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moe_backends.config import FP4_GROUP_SIZES
from moe_backends.errors import UnsupportedError
from moe_backends.vllm_plugin.methods.base import Fields, ServedMethod, Stored

_GROUP_SIZE = FP4_GROUP_SIZES["mxfp4"]


class Mxfp4(ServedMethod):
    holds_biases = True
    pads_with_zeros = True
    loads_whole_groups = False
    """Whether the model's loader gives each rank whole groups, and the last one what is left."""

    def weight_format(self) -> Fields:
        if self.moe.has_bias and self.moe.in_dtype is not torch.bfloat16:
            raise UnsupportedError(f"vLLM keeps their biases in BF16, not {self.moe.in_dtype}")
        if not self.loads_whole_groups:
            self.check_whole_groups(_GROUP_SIZE)
        return {"quant": "mxfp4"}

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:
        """To whole groups only. The stock method pads further, for the tiles of its kernels."""
        hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(
            self, hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        return hidden, inner + -inner % _GROUP_SIZE


class GptOssMxfp4(Mxfp4):
    loads_whole_groups = True


class PackedMxfp4(Mxfp4):
    def stored(self) -> dict[str, Stored]:
        return super().stored() | {"": Stored("weight_packed")}
