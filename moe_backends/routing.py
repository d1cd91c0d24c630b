"""The meaning of `Routing`, in plain torch. Kernels that route must choose the same experts."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moe_backends.config import MoEConfig, Routing

_SCORES = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": lambda logits: logits.sigmoid(),
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}
_FLOAT32 = torch.finfo(torch.float32)


def route(
    config: MoEConfig,
    logits: Tensor,
    correction_bias: Tensor | None = None,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first: int32 ids and float32 weights, both [tokens, top_k].

    NaN ranks last. A row flagged in `padding` gets ids of -1 and weights of 0.
    """
    routing = config.routing
    if routing.correction_bias != (correction_bias is not None):
        came = "missing" if correction_bias is None else "given"
        raise ValueError(
            f"correction_bias is {came}, but routing.correction_bias is {routing.correction_bias}"
        )
    logits = logits.float()
    scores = _SCORES[routing.scoring](logits)
    # Every score rises with its logit, and logits keep the order that rounded scores lose.
    merit = logits if correction_bias is None else scores + correction_bias
    merit = merit.nan_to_num(nan=_FLOAT32.min)
    if routing.top_groups < routing.num_groups:
        merit = _drop_lesser_groups(routing, merit)
    ids = _best(merit, config.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(dim=1, keepdim=True).clamp_min(_FLOAT32.tiny)
    ids, weights = ids.int().contiguous(), weights * routing.scale
    if padding is None:
        return ids, weights
    return ids.masked_fill(padding[:, None], -1), weights.masked_fill(padding[:, None], 0)


def _best(merit: Tensor, count: int) -> Tensor:
    # `topk` leaves the order of ties open.
    return merit.argsort(dim=1, descending=True, stable=True)[:, :count]


def _drop_lesser_groups(routing: Routing, merit: Tensor) -> Tensor:
    groups = merit.unflatten(1, (routing.num_groups, -1))
    counted = min(2 if routing.correction_bias else 1, groups.shape[2])
    group_merit = groups.topk(counted, dim=2).values.sum(dim=2)
    dropped = torch.ones_like(group_merit, dtype=torch.bool)
    dropped.scatter_(1, _best(group_merit, routing.top_groups), False)
    return groups.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
