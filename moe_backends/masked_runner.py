"""Runs experts on rows that come in a padded batch for each, as from a low-latency all-to-all."""

from bisect import bisect_left

import torch
from torch import Tensor

from moe_backends.arch import made_current
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.grouped import GroupedBackend
from moe_backends.call import Call, Weights
from moe_backends.config import MoEConfig, Routing
from moe_backends.formats import activation_dtype
from moe_backends.formats.fp8 import E4M3
from moe_backends.kernels.layout import ceil_div
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner, checked_input

_UNROUTED = {"top_k": 1, "routing": Routing(), "num_global_experts": None}


class MaskedRunner:
    """It uses the resolution's backend for large batches. Router weights are the caller's."""

    def __init__(self, config: MoEConfig, resolution: Resolution, sm: int | None) -> None:
        self.config = config = config.model_copy(
            update=_UNROUTED | {"router_weight_on_input": False}
        )
        self.backend = backend = resolution.spans[-1][0]
        spans = ((backend, range(1, UNLIMITED + 1)),)
        # Any other backend takes the rows as tokens with one id each, and its time follows all.
        self.masks = issubclass(backend, GroupedBackend)
        resolutions = {UNLIMITED: Resolution(spans, {})}
        if issubclass(backend, GroupedBackend) and sm is not None:
            resolutions = {
                limit: Resolution(spans, {}, tuned={backend: {UNLIMITED: plan}})
                for limit, plan in backend.masked_plans(config, sm).items()
            }
        self._limits = list(resolutions)
        self._runners = [Runner(config, each, sm) for each in resolutions.values()]

    @property
    def takes_fp8(self) -> bool:
        """Whether `x` may come quantized, with a scale for every 128 values."""
        return self.masks and self.backend.QUANTIZES_ACTIVATIONS

    @property
    def rows_of_each_plan(self) -> list[int]:
        """Values of `expected_rows` that between them choose every kernel."""
        return [limit // self.config.num_experts for limit in self._limits]

    def prepare(self) -> None:
        for runner in self._runners:
            runner.prepare()

    def scratch_bytes(self, room: int) -> int:
        """For batches that are padded to this many rows."""
        return max(each.scratch_bytes(self.config.num_experts * room) for each in self._runners)

    def run(
        self,
        x: Tensor,
        weights: Weights,
        counts: Tensor,
        expected_rows: int,
        out: Tensor,
        scratch: Tensor,
        x_scale: Tensor | None = None,
    ) -> None:
        """From [experts, room, hidden] to the same. An expert's first `counts` rows are valid.

        The others may hold anything, in `x` before and in `out` afterwards. `expected_rows` is a
        guess at the mean count, which only chooses the kernels.
        """
        config = self.config
        experts, hidden = config.num_experts, config.hidden_size
        runner = self._runners[bisect_left(self._limits, expected_rows * experts)]
        weights = weights._replace(correction_bias=None, expert_map=None)
        runner.check_weights(weights)
        device, dtypes = weights.w13.device, (activation_dtype(config),)
        shape = (experts, x.shape[1] if isinstance(x, Tensor) and x.dim() == 3 else 0, hidden)
        if x_scale is not None:
            if not self.takes_fp8:
                raise ValueError(f"x_scale is given, but {self.backend.name} takes no FP8 rows")
            groups = (*shape[:2], ceil_div(hidden, ACTIVATION_GROUP))
            x_scale = checked_input("x_scale", x_scale, groups, (torch.float32,), device)
            x_scale = x_scale.flatten(0, 1)
        x = checked_input("x", x, shape, dtypes if x_scale is None else (E4M3,), device)
        counts = checked_input("counts", counts, (experts,), (torch.int32,), device)
        runner.check_out(out, x)
        if not x.numel():
            return
        x, out = x.flatten(0, 1), out.flatten(0, 1)
        if not self.masks:
            valid = torch.arange(shape[1], device=device) < counts[:, None]
            ids = torch.arange(experts, device=device)[:, None].where(valid, -1).view(-1, 1)
            runner.run(x, weights, ids, torch.ones_like(ids).float(), out=out, scratch=scratch)
            return
        runner.check_scratch(scratch, runner.scratch_bytes(len(x)), x, out)
        with made_current(device):
            runner.backends[self.backend].run(Call(x, out, weights, scratch, counts, x_scale))
