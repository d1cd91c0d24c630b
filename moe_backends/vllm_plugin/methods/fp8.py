"""FP8 weights. Scales for activations, static or dynamic, are loaded by vLLM and never read."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from moe_backends.errors import UnsupportedError
from moe_backends.vllm_plugin.methods.base import Fields, ServedMethod, Stored
from moe_backends.vllm_plugin.preload import is_preloaded


def _blocks(shape: Sequence[int]) -> Fields:
    rows, columns = shape
    if rows != columns:
        raise UnsupportedError(f"FP8 with a scale for {rows}x{columns} weights is not implemented")
    return {"quant": "fp8_block", "scale_block": rows}


class Fp8(ServedMethod):
    holds_biases = True
    moe_block_shape: Sequence[int] | None
    """Finer than the checkpoint's blocks where a tensor-parallel shard splits one."""
    weight_scale_name: str

    def weight_format(self) -> Fields:
        return _blocks(self.moe_block_shape) if self.moe_block_shape else {"quant": "fp8_tensor"}

    def stored(self) -> dict[str, Stored]:
        return {"": Stored("weight"), "_scale": Stored(self.weight_scale_name)}


class CompressedFp8(ServedMethod):
    weight_quant: Any

    def weight_format(self) -> Fields:
        scheme = self.weight_quant
        if scheme.strategy == "block":
            return _blocks(scheme.block_structure)
        return {"quant": "fp8_channel" if scheme.strategy == "channel" else "fp8_tensor"}


class ModelOptFp8(ServedMethod):
    quant_config: Any

    def weight_format(self) -> Fields:
        # vLLM makes room for one scale a matrix, whatever the checkpoint has.
        if (algorithm := self.quant_config.quant_method) != "FP8":
            raise UnsupportedError(f"ModelOpt's {algorithm} is not implemented")
        return {"quant": "fp8_tensor"}


class _PlainBase:
    """Python changes an object's class only if both first bases are abstract, or neither is."""


class OnlineFp8(_PlainBase, Fp8):
    """vLLM quantizes 16-bit weights as they load, and hands the result to `_setup_kernel`."""

    per_out_ch_quant: bool
    requantization_source: object
    weight_block_size: Sequence[int] | None

    def weight_format(self) -> Fields:
        if self.requantization_source is not None:
            raise UnsupportedError("quantizing a quantized checkpoint again is not implemented")
        if self.weight_block_size:
            return _blocks(self.weight_block_size)
        return {"quant": "fp8_channel" if self.per_out_ch_quant else "fp8_tensor"}

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_preloaded(layer):
            super().process_weights_after_loading(layer)
        else:
            super(ServedMethod, self).process_weights_after_loading(layer)

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, **_: None
    ) -> None:
        if w13_scale.dim() == 1:
            w13_scale = w13_scale[:, None].repeat(1, self.moe.w13_num_shards)
        for projection, weight, scale in (("w13", w13, w13_scale), ("w2", w2, w2_scale)):
            replace_parameter(layer, f"{projection}_weight", weight)
            replace_parameter(layer, f"{projection}_{self.weight_scale_name}", scale)
        super().process_weights_after_loading(layer)
