"""The ids path: our part of vLLM's modular kernel, between its dispatch and its combine."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    TopKWeightAndReduce,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from moe_backends.vllm_plugin.activation import ACTIVATIONS
from moe_backends.vllm_plugin.dispatch import most_rows
from moe_backends.vllm_plugin.served import ServedLayer

Shapes = tuple[tuple[int], tuple[int], tuple[int, ...]]
"""Of vLLM's two workspaces, and of the output."""


class Experts(FusedMoEExpertsModular):
    """The `_supports` answers cover what the plugin can pass on; backends judge the rest."""

    def __init__(
        self,
        moe_config: FusedMoEConfig,
        quant_config: FusedMoEQuantConfig,
        served: ServedLayer,
        **batch_sizes: int,
    ) -> None:
        super().__init__(moe_config, quant_config, **batch_sizes)
        self.served = served
        self._ones: Tensor | None = None

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.PaddedStandard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        # `unknown_all_to_all` judges it, and gives a reason that is the same on every rank.
        return True

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, w13_rows: int, hidden: int, *others: object) -> Shapes:
        return self._shapes(self.served.scratch_bytes(tokens), (tokens, hidden))

    def _shapes(self, scratch_bytes: int, output: tuple[int, ...]) -> Shapes:
        # Scratch is the second workspace, since the output may share memory with the first.
        return (0,), (-(-scratch_bytes // self.moe_config.in_dtype.itemsize),), output

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **others: Any,
    ) -> None:
        if apply_router_weight_on_input:
            topk_weights = self._unit_weights(topk_weights)
        served = self.served
        served.runner.run(
            hidden_states,
            served.weights,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            out=output,
            scratch=workspace2.view(torch.uint8),
            x_scale=a1q_scale,
        )

    def _unit_weights(self, topk_weights: Tensor) -> Tensor:
        """vLLM has already weighted the input. One buffer of ones saves a fill in every call."""
        if self._ones is None:
            shape = most_rows(self.moe_config), self.moe_config.experts_per_token
            self._ones = topk_weights.new_ones(shape, dtype=torch.float32)
        return self._ones[: len(topk_weights)]
