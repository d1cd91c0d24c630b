"""What all formats share. A format itself only says how one projection is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.formats.projection import Grid, Projection, projections
from moe_backends.formats.spec import TensorSpec

FP8_ACTIVATIONS_ERROR_LIMIT = 0.055
_CHUNK_ELEMENTS = 1 << 26


def activation_dtype(config: MoEConfig) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}[config.dtype]


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The norm of the difference over the norm of `exact`, and infinity where there is a NaN."""
    difference = (result - exact.float()).norm()
    error = torch.where(difference == 0, 0, difference / exact.float().norm())
    return error.nan_to_num(nan=torch.inf, posinf=torch.inf).item()


class Format(ABC):
    """Subclasses key a projection's tensors by suffix: "" for w2, "_scale" for w2_scale."""

    name: ClassVar[str]
    ERROR_LIMIT: ClassVar[float] = 0.012
    """The `relative_error` allowed to a backend that keeps activations in 16 bits."""

    @abstractmethod
    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        """The blocks of weights that share a scale."""

    @abstractmethod
    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        """The tensors that store a projection of all experts."""

    @abstractmethod
    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        """The stored form of some experts' dense matrices."""

    @abstractmethod
    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        """The float32 matrix that one expert's stored tensors stand for."""

    def specs_with_bias(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        bias = TensorSpec(projection.stack_shape(config.num_experts)[:2], activation_dtype(config))
        return self.specs(config, projection) | ({"_bias": bias} if config.bias else {})

    def tensors(self, config: MoEConfig) -> dict[str, TensorSpec]:
        """Every tensor that the layer stores, by its name in `Weights`."""
        specs = {
            name + end: spec
            for name, projection in projections(config).items()
            for end, spec in self.specs_with_bias(config, projection).items()
        }
        if config.routing.correction_bias:
            specs["correction_bias"] = TensorSpec((config.routed_experts,), torch.float32)
        if config.num_global_experts is not None:
            specs["expert_map"] = TensorSpec((config.routed_experts,), torch.int32)
        return specs

    def check(
        self, config: MoEConfig, weights: Weights, device: torch.device | None = None
    ) -> None:
        """Raise if a tensor is missing, does not fit, or would be ignored."""
        specs = self.tensors(config)
        for name, tensor in weights._asdict().items():
            if name in specs:
                specs[name].check(name, tensor, device)
            elif tensor is not None:
                raise ValueError(f"{name} is given, but this config takes only {', '.join(specs)}")

    def error_limit(self, quantizes_activations: bool = False) -> float:
        """The largest right `relative_error`; pass a backend's `QUANTIZES_ACTIVATIONS`."""
        return FP8_ACTIVATIONS_ERROR_LIMIT if quantizes_activations else self.ERROR_LIMIT

    def check_dense(self, config: MoEConfig, w13: Tensor, w2: Tensor) -> None:
        """Raise unless these are the layer's weights in a floating type of 16 bits or more."""
        for (name, projection), dense in zip(projections(config).items(), (w13, w2), strict=True):
            wide = isinstance(dense, Tensor) and dense.is_floating_point() and dense.itemsize > 1
            dtype = dense.dtype if wide else activation_dtype(config)
            TensorSpec(projection.stack_shape(config.num_experts), dtype).check(name, dense)

    def quantize(self, config: MoEConfig, w13: Tensor, w2: Tensor) -> dict[str, Tensor]:
        """The stored form of dense weights."""
        self.check_dense(config, w13, w2)
        dense = {"w13": w13, "w2": w2}
        return self._build(
            config, w13.device, lambda name, part: dense[name][part.start : part.stop]
        )

    def random(
        self,
        config: MoEConfig,
        device: torch.device | str,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """All of `tensors`, with values that keep a layer's output near its input in size."""

        def dense(name: str, experts: range) -> Tensor:
            parts, rows, columns = projection = projections(config)[name]
            values = torch.empty(len(experts), parts, rows, columns, device=device)
            values.normal_(std=columns**-0.5, generator=generator)
            # Unequal gains make a kernel that takes a neighbouring block's scale visibly wrong.
            grid = self.grid(config, projection)
            down, across = rows // grid.height + 1, columns // grid.width + 1
            gains = values.new_empty(len(experts), parts * down, across)
            gains.uniform_(0.5, 1.5, generator=generator)
            return values.flatten(1, 2).mul_(grid.spread(gains))

        tensors = self._build(config, device, dense)
        for name, spec in self.tensors(config).items():
            if name == "expert_map":
                slots = torch.randperm(spec.shape[0], device=device, generator=generator)
                tensors[name] = slots.where(slots < config.num_experts, -1).to(spec.dtype)
            elif name not in tensors:
                tensors[name] = spec.empty(device).normal_(std=0.1, generator=generator)
        return tensors

    def dequantize(
        self, config: MoEConfig, weights: Weights | Mapping[str, Tensor], expert: int
    ) -> tuple[Tensor, Tensor]:
        """One expert's w13 and w2 in float32."""
        stored = weights._asdict() if isinstance(weights, Weights) else weights
        w13, w2 = (
            self.decode(
                config,
                projection,
                {end: stored[name + end][expert] for end in self.specs(config, projection)},
            )
            for name, projection in projections(config).items()
        )
        return w13, w2

    def _build(
        self, config: MoEConfig, device: torch.device | str, dense: Callable[[str, range], Tensor]
    ) -> dict[str, Tensor]:
        """Encode a few experts at a time, since all of them in float32 may not fit in memory."""
        tensors = {}
        for name, projection in projections(config).items():
            for end, spec in self.specs(config, projection).items():
                tensors[name + end] = spec.empty(device)
            parts, rows, columns = projection
            step = max(1, _CHUNK_ELEMENTS // (parts * rows * columns))
            for start in range(0, config.num_experts, step):
                chunk = dense(name, range(config.num_experts)[start : start + step]).detach()
                for end, values in self.encode(config, projection, chunk).items():
                    tensors[name + end][start : start + step] = values
        return tensors
