"""Our part of vLLM's modular kernel where rows come in a padded batch for each expert."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    ExpertTokensMetadata,
    FusedMoEActivationFormat,
    TopKWeightAndReduce,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

from moe_backends.vllm_plugin.experts import Experts, Shapes


class MaskedExperts(Experts):
    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        # The all-to-all applies the router's weights as it brings the rows home.
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, room: int, w13_rows: int, hidden: int, *others: object) -> Shapes:
        runner = self.served.masked_runner
        return self._shapes(runner.scratch_bytes(room), (runner.config.num_experts, room, hidden))

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: ExpertTokensMetadata,
        **others: Any,
    ) -> None:
        served, counts = self.served, expert_tokens_meta.expert_num_tokens
        assert counts is not None
        rows, scratch = self._expected_rows(len(topk_ids)), workspace2.view(torch.uint8)
        served.masked_runner.run(
            hidden_states, served.weights, counts, rows, output, scratch, a1q_scale
        )

    def _expected_rows(self, own_tokens: int) -> int:
        """An expert's mean count, from what the host knows: the true counts are on the GPU."""
        moe, ranks = self.moe_config, get_forward_context().dp_metadata
        tokens = int(ranks.num_tokens_across_dp_cpu.sum()) if ranks else own_tokens * moe.ep_size
        return -(-tokens * moe.experts_per_token // moe.num_experts)
