"""The least time that a layer can take on the GPU at hand."""

from dataclasses import dataclass
from typing import Self

import torch

from moe_backends.config import MoEConfig
from moe_backends.trials.timing import Graph

_READ_BYTES, _MATMUL_SIDE, _LAUNCHES = 2**32, 8192, 128
_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Rates:
    read_bytes_per_us: float
    flops_16bit_per_us: float
    flops_fp8_per_us: float | None
    launch_us: float

    @classmethod
    def measure(cls) -> Self:
        has_fp8 = torch.cuda.get_device_capability() >= _FIRST_WITH_FP8
        return cls(
            _read_rate(),
            _matmul_rate(torch.bfloat16),
            _matmul_rate(torch.float8_e4m3fn) if has_fp8 else None,
            _launch_time(),
        )

    def __str__(self) -> str:
        fp8 = f", {self.flops_fp8_per_us / 1e6:,.0f} in FP8" if self.flops_fp8_per_us else ""
        return (
            f"Measured: {self.read_bytes_per_us / 1e6:.2f} TB/s read, {self.launch_us:.1f} us a "
            f"launch, {self.flops_16bit_per_us / 1e6:,.0f} TFLOPS in 16 bits{fp8}"
        )

    def floor_us(self, config: MoEConfig, tokens: int, weight_bytes: float) -> float:
        """One launch, then reading the routed experts or the arithmetic, whichever is slower."""
        matrices = 3 if config.gated else 2
        flops = 2 * matrices * tokens * config.top_k * config.hidden_size * config.intermediate_size
        fp8_rate = self.flops_fp8_per_us if config.quant.startswith("fp8") else None
        input_and_output = 2 * tokens * config.hidden_size * torch.bfloat16.itemsize
        return self.launch_us + max(
            (weight_bytes + input_and_output) / self.read_bytes_per_us,
            flops / (fp8_rate or self.flops_16bit_per_us),
        )


def _read_rate() -> float:
    free, _ = torch.cuda.mem_get_info()
    values = torch.ones(min(_READ_BYTES, free // 2) // 4, dtype=torch.float32, device="cuda")
    return values.nbytes / Graph(values.sum).microseconds()


def _matmul_rate(dtype: torch.dtype) -> float:
    # Zeros draw the least power, so the clock stays at its highest and the floor is a true bound.
    a, b = torch.zeros(2, _MATMUL_SIDE, _MATMUL_SIDE, device="cuda").to(dtype)
    one = torch.ones((), device="cuda")

    def multiply() -> torch.Tensor:
        if dtype.itemsize == 2:
            return a @ b.T
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    return 2 * _MATMUL_SIDE**3 / Graph(multiply).microseconds()


def _launch_time() -> float:
    counter = torch.zeros(1, device="cuda")
    return Graph(lambda: [counter.add_(1) for _ in range(_LAUNCHES)][-1]).microseconds() / _LAUNCHES
