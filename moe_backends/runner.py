"""Checks the tensors of a call and hands them to the backend for its token count.

An eager call has a few microseconds to spend here, so the usual path is kept flat: whatever
builds a message or a copy runs only after a check has failed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_backends.arch import device_sm, sm_name
from moe_backends.backends.base import Backend
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.precompile import Job, precompile
from moe_backends.call import Call, Weights
from moe_backends.config import MoEConfig
from moe_backends.formats import activation_dtype, get_format
from moe_backends.formats.fp8 import E4M3
from moe_backends.formats.spec import mismatch
from moe_backends.kernels.layout import ceil_div
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.resolution import Resolution
from moe_backends.routing import route
from moe_backends.settings import settings

ALIGNMENT = 16
_ID_TYPES = (torch.int32, torch.int64)
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FLAG_TYPES = (torch.bool,)
_MAX_PLANS = 1024

_Plan = tuple[Backend, int, bool]
"""A backend, its scratch bytes, and whether it is given logits."""


class Runner:
    """Runs one layer on tensors that the caller owns."""

    def __init__(self, config: MoEConfig, resolution: Resolution, sm: int | None) -> None:
        self.config = config
        self.resolution = resolution
        self.sm = sm
        classes = dict.fromkeys(backend for backend, _ in resolution.spans)
        self.backends = {backend: resolution.build(backend, config, sm) for backend in classes}
        self._dtypes = (activation_dtype(config),)
        self._hidden_size = config.hidden_size
        self._top_k = config.top_k
        self._routed_experts = config.routed_experts
        self._plans: dict[int, _Plan] = {}
        self._checked_weights: Weights | None = None
        self._device = torch.device("cpu")
        self._empty = _allocator(self._device)
        self._has_other_gpus = False

    @property
    def jobs(self) -> list[Job]:
        """The plans of our own backends that a call may need."""
        spans = [(self.backends[kind], tokens) for kind, tokens in self.resolution.spans]
        return [
            job for b, tokens in spans if isinstance(b, CompiledBackend) for job in b.jobs(tokens)
        ]

    def prepare(self) -> None:
        """Compile or load every kernel that a call may need."""
        precompile(self.jobs)
        for backend, tokens in self.resolution.spans:
            self.backends[backend].prepare(tokens)

    def scratch_bytes(self, tokens: int) -> int:
        """The least size of `scratch` for a call with this many tokens."""
        return (self._plans.get(tokens) or self._plan(tokens))[1] if tokens else 0

    def max_scratch_bytes(self, up_to_tokens: int) -> int:
        """A size of `scratch` that is enough for every call up to this many tokens."""
        spans = self.resolution.spans
        return max(self.scratch_bytes(min(tokens[-1], up_to_tokens)) for _, tokens in spans)

    def run(
        self,
        x: Tensor,
        weights: Weights,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        logits: Tensor | None = None,
        padding: Tensor | None = None,
        out: Tensor | None = None,
        scratch: Tensor | None = None,
        x_scale: Tensor | None = None,
    ) -> Tensor:
        """The layer's output, from `logits` or from `topk_ids` and `topk_weights`.

        Pass the same `weights` tuple each time: only a new one is checked. With `x_scale`, `x` is
        E4M3 with a scale for every 128 values.
        """
        if weights is not self._checked_weights:
            self.check_weights(weights)
        device, hidden = self._device, self._hidden_size
        if self._has_other_gpus and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                routes = topk_ids, topk_weights, logits, padding
                return self.run(x, weights, *routes, out, scratch, x_scale)
        shape = x.shape if isinstance(x, Tensor) else ()
        if len(shape) != 2 or shape[1] != hidden:
            raise mismatch("x", x, ("tokens", hidden), self._dtypes, device)
        tokens = shape[0]
        if x_scale is None:
            x = checked_input("x", x, shape, self._dtypes, device)
        else:
            if logits is not None:
                raise ValueError("x_scale goes with topk_ids, and not with logits")
            groups = self.scale_groups(tokens)
            x_scale = checked_input("x_scale", x_scale, (tokens, groups), (torch.float32,), device)
            x = checked_input("x", x, shape, (E4M3,), device)
        if logits is None:
            slots = (tokens, self._top_k)
            topk_ids = checked_input("topk_ids", topk_ids, slots, _ID_TYPES, device)
            topk_weights = checked_input("topk_weights", topk_weights, slots, _FLOAT_TYPES, device)
            if topk_weights.dtype is not torch.float32:
                topk_weights = topk_weights.float()
            if padding is not None:
                raise ValueError(
                    "padding goes with logits; with topk_ids, give such rows ids of -1"
                )
        else:
            if topk_ids is not None or topk_weights is not None:
                raise ValueError("give either logits, or topk_ids and topk_weights, but not both")
            scores = (tokens, self._routed_experts)
            logits = checked_input("router_logits", logits, scores, _FLOAT_TYPES, device)
            if padding is not None:
                padding = checked_input("padding", padding, (tokens,), _FLAG_TYPES, device)
        if out is None:
            out = self._empty((tokens, hidden), (hidden, 1), self._dtypes[0])
        else:
            self.check_out(out, x)
        if not tokens:
            return out

        backend, scratch_bytes, takes_logits = self._plans.get(tokens) or self._plan(tokens)
        if scratch is None:
            # The caching allocator keeps this safe across streams and in captured graphs.
            scratch = self._empty((scratch_bytes,), (1,), torch.uint8)
        else:
            self.check_scratch(scratch, scratch_bytes, x, out)
        if logits is not None and not takes_logits:
            topk_ids, topk_weights = route(self.config, logits, weights.correction_bias, padding)
            logits = padding = None
        call = x, out, weights, scratch, topk_ids, topk_weights, logits, padding, x_scale
        backend.run(tuple.__new__(Call, call))
        return out

    def scale_groups(self, tokens: int) -> int:
        """The scales of one FP8 row, if a batch of this size may come in FP8."""
        if not (backend := self.resolution.backend_for(tokens)).TAKES_FP8_ROWS:
            raise ValueError(f"x_scale is given, but {backend.name} takes no FP8 rows")
        return ceil_div(self._hidden_size, ACTIVATION_GROUP)

    def _plan(self, tokens: int) -> _Plan:
        backend = self.backends[self.resolution.backend_for(tokens)]
        takes_logits = backend.ROUTES_LOGITS and "fused_routing" not in settings().disable
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[tokens] = backend, backend.scratch_bytes(tokens), takes_logits
        return plan

    def check_weights(self, weights: Weights) -> None:
        device = getattr(weights.w13, "device", None)
        get_format(self.config.quant).check(self.config, weights, device)
        device = weights.w13.device
        for name, tensor in weights._asdict().items():
            if tensor is not None:
                _check_packed(name, tensor)
        has_kernels = any(backend.SUPPORTED_SMS is not None for backend in self.backends)
        if has_kernels and device_sm(device) != self.sm:
            raise ValueError(f"w13 is on {device}, expected a GPU of {sm_name(self.sm)}")
        self._device, self._empty = device, _allocator(device)
        self._has_other_gpus = device.type == "cuda" and torch.cuda.device_count() > 1
        self._checked_weights = weights

    def check_out(self, out: Tensor, x: Tensor) -> None:
        if not (
            isinstance(out, Tensor)
            and out.shape == x.shape
            and out.dtype is self._dtypes[0]
            and out.device == self._device
        ):
            raise mismatch("out", out, x.shape, self._dtypes, self._device)
        _check_packed("out", out)
        if _overlaps(out.data_ptr(), out.nbytes, x):
            raise ValueError("out overlaps x, expected memory of its own")

    def check_scratch(self, scratch: Tensor, needed: int, x: Tensor, out: Tensor) -> None:
        if not (
            isinstance(scratch, Tensor)
            and scratch.dtype is torch.uint8
            and scratch.dim() == 1
            and scratch.nbytes >= needed
            and scratch.device == self._device
        ):
            raise mismatch("scratch", scratch, (f"{needed} or more",), (torch.uint8,), self._device)
        _check_packed("scratch", scratch)
        start = scratch.data_ptr()
        if _overlaps(start, needed, x) or _overlaps(start, needed, out):
            raise ValueError("scratch overlaps x or out, expected memory of its own")


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    """A function of (shape, strides, dtype). On a GPU it is torch.compile's, the quickest."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device=device)


def checked_input(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> Tensor:
    """The checked tensor, or a copy where kernels could not read it as it lies."""
    if not (
        isinstance(tensor, Tensor)
        and tensor.shape == shape
        and tensor.dtype in dtypes
        and tensor.device == device
    ):
        raise mismatch(name, tensor, shape, dtypes, device)
    if tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.requires_grad):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _check_packed(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}, expected a contiguous tensor")
    if offset := tensor.data_ptr() % ALIGNMENT:
        raise ValueError(f"{name} is {offset} bytes off, expected {ALIGNMENT}-byte alignment")


def _overlaps(start: int, size: int, tensor: Tensor) -> bool:
    return size > 0 and -tensor.nbytes < tensor.data_ptr() - start < size
