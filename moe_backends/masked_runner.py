"""Runs experts on rows that come in a padded batch for each, as from a low-latency all-to-all."""

from bisect import bisect_left

import torch
from torch import Tensor

from moe_backends.arch import made_current
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.grouped import GroupedBackend
from moe_backends.backends.precompile import precompile
from moe_backends.call import Call, Weights
from moe_backends.config import MoEConfig, Routing
from moe_backends.formats import activation_dtype
from moe_backends.formats.fp8 import E4M3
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
        plans = backend.masked_plans(config, sm) if issubclass(backend, GroupedBackend) else {}
        # Any other backend takes the rows as tokens with one id each, and its time follows all.
        self.masks = bool(plans)
        resolutions = [Resolution.of(backend, plan) for plan in plans.values()]
        self._limits = list(plans) or [UNLIMITED]
        self._runners = [Runner(config, r, sm) for r in resolutions or [Resolution.of(backend)]]
        self._given: Weights | None = None

    @property
    def rows_of_each_plan(self) -> list[int]:
        """Values of `expected_rows` that between them choose every kernel."""
        return [limit // self.config.num_experts for limit in self._limits]

    def prepare(self) -> None:
        precompile(job for runner in self._runners for job in runner.jobs)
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
        guess at the mean count, which only chooses the kernels. `x_scale` is copied unless each
        expert's is stored by columns, as DeepEP's is.
        """
        config = self.config
        experts, hidden = config.num_experts, config.hidden_size
        runner = self._runners[bisect_left(self._limits, expected_rows * experts)]
        if weights is not self._given:
            self._take(weights)
        weights = self._weights
        device, dtypes = weights.w13.device, (activation_dtype(config),)
        shape = (experts, x.shape[1] if isinstance(x, Tensor) and x.dim() == 3 else 0, hidden)
        if x_scale is not None:
            by_columns = experts, runner.scale_groups(1), shape[1]
            x_scale = checked_input("x_scale.mT", x_scale.mT, by_columns, (torch.float32,), device)
        x = checked_input("x", x, shape, dtypes if x_scale is None else (E4M3,), device)
        counts = checked_input("counts", counts, (experts,), (torch.int32,), device)
        runner.check_out(out, x)
        if not x.numel():
            return
        x, out = x.flatten(0, 1), out.flatten(0, 1)
        if not self.masks:
            valid = torch.arange(shape[1], device=device) < counts[:, None]
            ids = torch.arange(experts, device=device)[:, None].where(valid, -1).view(-1, 1)
            ones, x_scale = (
                torch.ones_like(ids).float(),
                None if x_scale is None else x_scale.mT.flatten(0, 1),
            )
            runner.run(x, weights, ids, ones, out=out, scratch=scratch, x_scale=x_scale)
            return
        runner.check_scratch(scratch, runner.scratch_bytes(len(x)), x, out)
        with made_current(device):
            call = Call(x, out, weights, scratch, counts, x_scale=x_scale)
            runner.backends[self.backend].run(call)

    def _take(self, given: Weights) -> None:
        self._given, self._weights = None, given._replace(correction_bias=None, expert_map=None)
        for runner in self._runners:
            runner.check_weights(self._weights)
        self._given = given
