"""The module that users call: a `Runner`, and weights of its own."""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks as _GLOBAL_HOOKS
from torch.nn.modules.module import _global_forward_pre_hooks as _GLOBAL_PRE_HOOKS

from moe_backends.arch import device_sm, made_current
from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.formats import get_format
from moe_backends.quantize import quantize_weights
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner

__all__ = ["MoE", "Runner"]

_NOT_LOADED = "w13 and w2 hold no values yet: call load_weights before the layer"


class MoE(torch.nn.Module):
    """A mixture-of-experts layer for inference. `create_moe` builds it."""

    w13: Tensor

    def __init__(self, config: MoEConfig, resolution: Resolution, device: torch.device) -> None:
        super().__init__()
        self.config = config
        self.resolution = resolution
        self.device = device
        self._loaded = False
        # Tensors made in inference mode could not be loaded outside it.
        with torch.inference_mode(False):
            for name, spec in get_format(config.quant).tensors(config).items():
                self.register_buffer(name, spec.empty(device))
        self._start()

    def load_weights(
        self,
        w13: Tensor,
        w2: Tensor,
        w13_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        correction_bias: Tensor | None = None,
        expert_map: Tensor | None = None,
        w13_zero: Tensor | None = None,
        w2_zero: Tensor | None = None,
        w13_global_scale: Tensor | None = None,
        w2_global_scale: Tensor | None = None,
        *,
        quantize: bool = False,
    ) -> None:
        """Copy weights from any device, in place, so that captured graphs see the new values.

        With `quantize`, w13 and w2 are dense and come without scales. If a tensor is refused, the
        layer stays as it was.
        """
        given = Weights(
            w13,
            w2,
            w13_scale,
            w2_scale,
            w13_bias,
            w2_bias,
            correction_bias,
            expert_map,
            w13_zero,
            w2_zero,
            w13_global_scale,
            w2_global_scale,
        )
        if quantize:
            given = self._quantized(given)
        self._check(given)
        for name, stored in self.named_buffers():
            stored.copy_(getattr(given, name).detach())
        self._loaded = True

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        # Module's way to `forward` costs a microsecond, and does nothing unless there are hooks.
        if self._forward_hooks or self._forward_pre_hooks or _GLOBAL_HOOKS or _GLOBAL_PRE_HOOKS:
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """[tokens, hidden] to the same, through the experts in `topk_ids` [tokens, top_k]."""
        if not self._loaded:
            raise RuntimeError(_NOT_LOADED)
        if is_compiling():
            return _opaque_call(x, self.w13, topk_ids, topk_weights, None, None)
        return self._runner.run(x, self._weights, topk_ids, topk_weights)

    def forward_logits(
        self, x: Tensor, router_logits: Tensor, padding: Tensor | None = None
    ) -> Tensor:
        """Route as `config.routing` says, then run. Rows flagged in `padding` give zeros."""
        if not self._loaded:
            raise RuntimeError(_NOT_LOADED)
        if is_compiling():
            return _opaque_call(x, self.w13, None, None, router_logits, padding)
        return self._runner.run(x, self._weights, None, None, router_logits, padding)

    def extra_repr(self) -> str:
        config = self.config
        sizes = f"{config.hidden_size} x {config.intermediate_size}"
        return (
            f"top {config.top_k} of {config.routed_experts} experts, {sizes}, "
            f"quant {config.quant}, {self.resolution.describe()}"
        )

    def _start(self) -> None:
        self._runner = Runner(self.config, self.resolution, device_sm(self.device))
        with made_current(self.device):
            self._runner.prepare()
        self._gather_buffers()

    def _gather_buffers(self) -> None:
        # A plain tuple, since looking buffers up on a Module costs a microsecond each.
        self._weights = Weights(**dict(self.named_buffers(remove_duplicate=False)))
        _LAYERS[self.w13.data_ptr()] = self

    def _quantized(self, given: Weights) -> Weights:
        for name, tensor in given._asdict().items():
            if name.endswith("_scale") and tensor is not None:
                raise ValueError(f"{name} is given, but quantize=True computes it")
        return given._replace(**quantize_weights(self.config, given.w13, given.w2, self.device))

    def _check(self, weights: Weights) -> None:
        get_format(self.config.quant).check(self.config, weights)
        if weights.expert_map is not None:
            last = self.config.num_experts - 1
            for slot in weights.expert_map.tolist():
                if not -1 <= slot <= last:
                    raise ValueError(f"expert_map holds {slot}, expected -1 to {last}")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in Weights._fields:
            self._gather_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, stored in self.named_buffers():
            moved = fn(stored.new_empty(0))
            if (moved.device, moved.dtype) != (stored.device, stored.dtype):
                raise RuntimeError(
                    f"{name} is {stored.dtype} on {stored.device} and cannot become {moved.dtype} "
                    f"on {moved.device}: the kernels were chosen for it. Use create_moe again"
                )
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        stored = dict(self.named_buffers())
        given = {name: state_dict[prefix + name] for name in stored if prefix + name in state_dict}
        # Checked first, since torch would cast a wrong type without a word.
        if given:
            self._check(Weights(**(stored if self._loaded else dict.fromkeys(stored)) | given))
            self._loaded = True
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Compiled kernels cannot be copied; `__setstate__` loads them again.
        return {name: value for name, value in super().__getstate__().items() if name != "_runner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()


# Keyed by the address of w13 and not by a constant in the graph, so that layers of one shape
# share their compiled code.
_LAYERS: WeakValueDictionary[int, MoE] = WeakValueDictionary()


@torch.library.custom_op("moe_backends::moe", mutates_args=())
def _opaque_call(
    x: Tensor,
    w13: Tensor,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    logits: Tensor | None,
    padding: Tensor | None,
) -> Tensor:
    layer = _LAYERS.get(w13.data_ptr())
    if layer is None:
        raise RuntimeError("w13 belongs to no live layer: a compiled graph needs its MoE module")
    return layer._runner.run(x, layer._weights, topk_ids, topk_weights, logits, padding)


@_opaque_call.register_fake
def _(x: Tensor, *others: Tensor | None) -> Tensor:
    return x.new_empty(x.shape)
