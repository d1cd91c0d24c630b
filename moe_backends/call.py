"""The tensors of one call of a layer, as a backend receives them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Weights(NamedTuple):
    """A layer's stored tensors: contiguous, 16-byte aligned, and shaped as its format says."""

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    correction_bias: Tensor | None = None
    """float32 [routed_experts], where `routing.correction_bias` is set."""
    expert_map: Tensor | None = None
    """int32 [routed_experts]: each expert's index in `w13`, or -1 where another rank has it."""
    w13_zero: Tensor | None = None
    w2_zero: Tensor | None = None
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None


class Call(NamedTuple):
    """Checked tensors for at least one token, contiguous, 16-byte aligned and on one device.

    Either `logits` is given, or both `topk_ids` and `topk_weights`.
    """

    x: Tensor
    """[tokens, hidden] in the config's dtype."""
    out: Tensor
    """The same, apart from `x` and from `scratch`. The backend writes all of it."""
    weights: Weights
    scratch: Tensor
    """uint8, at least `scratch_bytes(tokens)` long. It may hold anything."""
    topk_ids: Tensor | None = None
    """int32 or int64 [tokens, top_k]. An id outside the routed experts adds nothing."""
    topk_weights: Tensor | None = None
    """float32 [tokens, top_k]."""
    logits: Tensor | None = None
    """float32, bfloat16 or float16 [tokens, routed_experts]."""
    padding: Tensor | None = None
    """bool [tokens], only beside `logits`. A flagged row reads no expert and gives zeros."""
    x_scale: Tensor | None = None
    """float32 [tokens, groups of 128 values], only beside ids. With these, `x` is E4M3."""
