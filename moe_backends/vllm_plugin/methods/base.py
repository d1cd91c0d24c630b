"""What our methods share. A subclass only says what its stock method stores, and how."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.utils import move_parameter

from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.formats import get_format, layouts
from moe_backends.vllm_plugin.activation import is_interleaved
from moe_backends.vllm_plugin.dispatch import input_format
from moe_backends.vllm_plugin.parameters import Conversion, convert
from moe_backends.vllm_plugin.preload import is_preloaded
from moe_backends.vllm_plugin.served import ServedLayer

Fields = dict[str, object]
PROJECTIONS = ("w13", "w2")


class Stored(NamedTuple):
    """A parameter of vLLM's layer."""

    name: str
    """What follows `w13_` or `w2_`."""
    conversion: Conversion | None = None


class ServedMethod(FusedMoEMethodBase):
    """Stands before a stock method, whose attributes a subclass declares if it reads them."""

    accepts_quantized_input = False
    holds_biases: ClassVar[bool] = False
    """Whether the stock method has parameters for a layer's biases."""
    pads_with_zeros: ClassVar[bool] = False
    served: ServedLayer
    experts_cls: Any

    @abstractmethod
    def weight_format(self) -> Fields:
        """The fields of `MoEConfig` that say how weights are stored, or an `UnsupportedError`."""

    def stored(self) -> dict[str, Stored]:
        """By suffix, as a format keys its tensors. Those that a config lacks are passed over."""
        return {"": Stored("weight"), "_scale": Stored("weight_scale")}

    def parameters_of(self, config: MoEConfig) -> dict[str, Stored]:
        """Each projection's parameters under their full names, by their names in `Weights`."""
        needed = get_format(config.quant).tensors(config)
        return {
            projection + suffix: each._replace(name=f"{projection}_{each.name}")
            for projection in PROJECTIONS
            for suffix, each in (self.stored() | {"_bias": Stored("bias")}).items()
            if projection + suffix in needed
        }

    def check_whole_groups(self, group_size: int) -> None:
        for size in (self.moe.hidden_dim, self.moe.intermediate_size_per_partition_unpadded):
            if size is None or size % group_size:
                raise UnsupportedError(f"a size of {size} on each rank cuts groups of {group_size}")

    @property
    def is_monolithic(self) -> bool:
        return self.served.takes_logits

    @property
    def supports_eplb(self) -> bool:
        return True

    @property
    def supports_pre_processed_weights(self) -> bool:  # type: ignore[override]
        return True

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        return input_format(self.moe, self.served)

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this after each reload too, with the checkpoint's layout restored."""
        as_in_checkpoint = not is_preloaded(layer)
        for ours, (name, conversion) in self.parameters_of(self.served.config).items():
            if as_in_checkpoint and conversion:
                convert(layer, name, conversion)
            if as_in_checkpoint and ours.startswith("w13") and is_interleaved(self.moe):
                convert(layer, name, layouts.deinterleave)
            if ours in PROJECTIONS and name != f"{ours}_weight":
                # Other parts of vLLM look for the weights under this name.
                move_parameter(layer, name, f"{ours}_weight")
        self.served.forget_weights()
        if self.moe_kernel is not None:
            return
        self.served.start()
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            self.experts_cls,
            layer._expert_routing_tables(),
            # FlashInfer's one-sided all-to-all would otherwise size itself for BF16.
            prepare_finalize_kwargs={"input_dtype": self.moe.in_dtype},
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


class Unquantized(ServedMethod):
    holds_biases = True

    def weight_format(self) -> Fields:
        return {"quant": "none"}
