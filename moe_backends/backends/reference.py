"""The layer in plain torch and float32: the last resort, the CPU path and the oracle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from moe_backends.backends.base import LAST_RESORT, Backend
from moe_backends.call import Call, Weights
from moe_backends.config import MoEConfig, QuantMode

# torch is imported where it is used, so that listing and resolving backends stay quick.
if TYPE_CHECKING:
    from torch import Tensor

_ROWS_AT_ONCE = 8192


class ReferenceMoE(Backend):
    name = "reference"
    SUPPORTED_SMS = None
    SUPPORTED_QUANT_MODES = frozenset(get_args(QuantMode))
    PRIORITY = LAST_RESORT
    BATCH_INVARIANT = True

    @classmethod
    def unsupported(cls, config: MoEConfig, sm: int | None) -> str | None:
        return None

    def run(self, call: Call) -> None:
        assert call.topk_ids is not None and call.topk_weights is not None
        # A matrix product's order of summation depends on its shape.
        rows = 1 if self.config.batch_invariant else len(call.x)
        tensors = call.out, call.x, call.topk_ids, call.topk_weights
        for out, *inputs in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            out.copy_(exact(self.config, call.weights, *inputs))


def exact(
    config: MoEConfig, weights: Weights, x: Tensor, ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """The layer's output in float32, from the exact values of the stored weights."""
    import torch

    if not len(x):
        return x.float()
    ids = _local_ids(config, weights, ids)
    topk_weights = topk_weights.float()
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        if not config.router_weight_on_input:
            return _mix(config, weights, x, ids, topk_weights)
        # Each slot has an input of its own, so it runs as a token with one expert.
        slots = (x[:, None] * topk_weights[:, :, None]).flatten(0, 1)
        outputs = _mix(config, weights, slots, ids.reshape(-1, 1), slots.new_ones(len(slots), 1))
        return outputs.unflatten(0, ids.shape).sum(dim=1)


def _local_ids(config: MoEConfig, weights: Weights, ids: Tensor) -> Tensor:
    """Indices into the stored experts, and -1 for slots that add nothing."""
    valid = (ids >= 0) & (ids < config.routed_experts)
    if weights.expert_map is not None:
        ids = weights.expert_map[ids.where(valid, 0)]
    return ids.where(valid, -1)


def _mix(config: MoEConfig, weights: Weights, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    out = shares.new_zeros(x.shape)
    for expert, rows in _visits(config, ids):
        chosen = ids[rows] == expert
        share = shares[rows].where(chosen, 0).sum(dim=1, keepdim=True)
        output = _expert(config, weights, expert, x[rows].float()) * share
        # Selected and not multiplied by zero, which would let an unrouted expert's NaN through.
        out[rows] += output.where(chosen.any(dim=1, keepdim=True), 0)
    return out


def _visits(config: MoEConfig, ids: Tensor) -> Iterator[tuple[int, Tensor | slice]]:
    """Experts, each with rows that include all those routed to it."""
    import torch

    if _is_capturing(ids):
        # A graph is replayed with other ids, so every expert must see every row.
        yield from ((expert, slice(None)) for expert in range(config.num_experts))
        return
    # Sorted in one go, since waiting for the GPU once an expert would take longer than the sums.
    tokens = len(ids)
    pairs = (ids.long() * tokens + torch.arange(tokens, device=ids.device)[:, None]).unique()
    experts, counts = (pairs // tokens).unique_consecutive(return_counts=True)
    for expert, rows in zip(experts.tolist(), (pairs % tokens).split(counts.tolist()), strict=True):
        if 0 <= expert < config.num_experts:
            yield from ((expert, chunk) for chunk in rows.split(_ROWS_AT_ONCE))


def _is_capturing(tensor: Tensor) -> bool:
    import torch

    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _expert(config: MoEConfig, weights: Weights, expert: int, x: Tensor) -> Tensor:
    from moe_backends.formats import get_format

    w13, w2 = get_format(config.quant).dequantize(config, weights, expert)
    hidden = x @ w13.T
    if weights.w13_bias is not None:
        hidden += weights.w13_bias[expert]
    output = _activate(config, hidden) @ w2.T
    if weights.w2_bias is not None:
        output += weights.w2_bias[expert]
    return output


def _activate(config: MoEConfig, hidden: Tensor) -> Tensor:
    from torch.nn.functional import gelu

    if config.activation == "relu2":
        return hidden.relu().square()
    gate, up = hidden.chunk(2, dim=1)
    if (limit := config.swiglu_limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if config.activation == "swiglu":
        return gate * (config.swiglu_alpha * gate).sigmoid() * (up + config.swiglu_beta)
    if config.activation == "situ":
        bounded_gate = _soft_limit(gate, config.situ_beta)
        return bounded_gate * gate.sigmoid() * _soft_limit(up, config.situ_linear_beta)
    return gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[config.activation]) * up


def _soft_limit(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else limit * (values / limit).tanh()
