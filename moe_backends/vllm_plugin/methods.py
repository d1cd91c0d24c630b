"""vLLM's quantization methods create and load the weights; these subclasses run them."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_fp8,
)

from moe_backends.errors import UnsupportedError
from moe_backends.vllm_plugin.experts import Experts
from moe_backends.vllm_plugin.served import ServedLayer


class ServedMethod(FusedMoEMethodBase):
    """Stands before a stock method. It changes no parameter, so every way of reloading works."""

    accepts_quantized_input = False
    scale_suffix: ClassVar[str | None] = None
    """What follows `w13_` and `w2_` in the names of the scale parameters."""
    served: ServedLayer
    experts_cls: Any

    def weight_format(self) -> dict[str, object]:
        """The fields of `MoEConfig` that say how weights are stored."""
        return {"quant": "none"}

    @property
    def is_monolithic(self) -> bool:
        return self.served.takes_logits

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        # Unquantized whatever the weights are, so that vLLM hands over 16-bit activations.
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.served.forget_weights()
        if self.moe_kernel is not None:
            return
        self.served.start()
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            Experts,
            layer._expert_routing_tables(),
            experts_kwargs={"served": self.served},
        )

    def apply(  # type: ignore[override]
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: Tensor | None,
    ) -> Any:
        assert self.moe_kernel is not None
        weights = self.served.weights
        return self.moe_kernel.apply(
            x,
            weights.w13,
            weights.w2,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=weights.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        return self.served.run_logits(x, router_logits)


def _fp8_blocks(shape: Sequence[int] | None) -> dict[str, object]:
    if shape is None:
        raise UnsupportedError("FP8 with a scale for each tensor or channel is not implemented")
    rows, columns = shape
    if rows != columns:
        raise UnsupportedError(f"FP8 with a scale for {rows}x{columns} weights is not implemented")
    return {"quant": "fp8_block", "scale_block": rows}


# Each has the name of its stock class, because vLLM's weight loaders branch on that name.


class UnquantizedFusedMoEMethod(ServedMethod, unquantized.UnquantizedFusedMoEMethod):  # type: ignore[misc]
    pass


class Fp8MoEMethod(ServedMethod, fp8.Fp8MoEMethod):  # type: ignore[misc]
    scale_suffix = "weight_scale_inv"

    def weight_format(self) -> dict[str, object]:
        # Finer than the checkpoint's blocks where a tensor-parallel shard splits one.
        return _fp8_blocks(self.moe_block_shape)


class CompressedTensorsW8A8Fp8MoEMethod(
    ServedMethod, compressed_fp8.CompressedTensorsW8A8Fp8MoEMethod
):
    scale_suffix = "weight_scale"

    def weight_format(self) -> dict[str, object]:
        return _fp8_blocks(self.weight_block_size)


METHODS = {ours.__bases__[1]: ours for ours in ServedMethod.__subclasses__()}
"""Our subclass of each stock method."""
