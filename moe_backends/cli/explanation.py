"""What `explain` finds out about a layer, and how it reads."""

from dataclasses import dataclass
from typing import Self

import typer

from moe_backends.arch import caveat, gpu_name, sm_name
from moe_backends.backends.base import UNLIMITED
from moe_backends.cli import report
from moe_backends.cli.serving import Serving
from moe_backends.cli.subject import Subject
from moe_backends.cli.workload import stored_bytes
from moe_backends.config import MoEConfig
from moe_backends.factory import resolve
from moe_backends.registry import AUTO, available_backends
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner

_SIZES = {"num_experts", "num_global_experts", "top_k", "hidden_size", "intermediate_size"}


@dataclass(frozen=True)
class TokenRange:
    backend: str
    first: int
    last: int | None

    def __str__(self) -> str:
        return f"{self.first} and up" if self.last is None else f"{self.first} to {self.last}"


@dataclass(frozen=True)
class Explanation:
    model: str
    sm: int
    config: MoEConfig
    ranges: list[TokenRange]
    unused: dict[str, str]
    """Why each other backend does not run."""
    weight_bytes: int
    scratch_bytes: dict[int, int]
    """By the most tokens in a call."""
    vllm: Serving
    tuned: bool
    """Whether a table for this machine's GPU made the choices."""
    caveat: str | None

    @classmethod
    def of(cls, subject: Subject, backend: str, sm: int, token_counts: list[int]) -> Self:
        config = subject.config
        resolution = resolve(config, backend, sm, gpu_name(sm))
        runner = Runner(config, resolution, sm)
        return cls(
            model=subject.name,
            sm=sm,
            config=config,
            ranges=[
                TokenRange(each.name, counts[0], counts[-1] if counts[-1] < UNLIMITED else None)
                for each, counts in resolution.spans
            ],
            unused=_unused(config, resolution, sm),
            weight_bytes=stored_bytes(config),
            scratch_bytes={count: runner.max_scratch_bytes(count) for count in token_counts},
            vllm=Serving.foretell(subject, backend, sm),
            tuned=bool(resolution.tuned),
            caveat=caveat(sm),
        )

    def print(self) -> None:
        config, vllm = self.config, self.vllm
        layer = [("shape", report.describe(config))]
        if config.num_global_experts:
            layer.append(("on this rank", f"{config.num_experts} experts"))
        options = config.model_dump(exclude_defaults=True, exclude={*_SIZES, "quant", "routing"})
        layer.append(("experts", _pairs({"activation": config.activation} | options)))
        routing = config.routing.model_dump(include={"scoring", "renormalize"})
        layer.append(
            ("routing", _pairs(routing | config.routing.model_dump(exclude_defaults=True)))
        )
        scratch = [
            ("scratch", f"{_size(size)} for up to {count} tokens")
            for count, size in self.scratch_bytes.items()
        ]
        report.print_section(f"{self.model} on {sm_name(self.sm)}", layer)
        title = "Backends by tokens" + ", from a tuned table" * self.tuned
        report.print_section(title, [(str(r), r.backend) for r in self.ranges])
        report.print_section("Not used", self.unused.items())
        report.print_section(
            "Memory of one layer on one rank", [("weights", _size(self.weight_bytes)), *scratch]
        )
        if self.caveat:
            typer.echo(self.caveat)
        if vllm.left_to_vllm:
            typer.echo(f"This layer is left to vLLM's own kernels ({vllm.left_to_vllm}):")
        else:
            typer.echo(f"In vLLM this layer runs on {vllm.backends}:")
        typer.echo(f"  {vllm.command}")


def _unused(config: MoEConfig, resolution: Resolution, sm: int) -> dict[str, str]:
    used = [backend for backend, _ in resolution.spans]
    # A resolution for a named backend holds that one's reason alone.
    rejections = resolve(config, AUTO, sm).rejections
    return {
        name: rejections.get(name)
        or backend.rejection(config, sm)
        or "it could run this layer, but "
        + ("only when asked for by name" if backend.PRIORITY is None else "others come first")
        for name, backend in available_backends().items()
        if backend not in used
    }


def _pairs(fields: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"
