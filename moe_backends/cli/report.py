"""Prints results as tables or as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
import typer
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table

from moe_backends.arch import device_sm, sm_name
from moe_backends.cli.console import CommandError, console
from moe_backends.cli.measure import Measurement
from moe_backends.cli.peers import Comparison
from moe_backends.config import MoEConfig

_WIDEST = 1000


@dataclass(frozen=True)
class LayerReport:
    model: str
    config: MoEConfig
    weights: str
    results: list[Measurement]
    vllm: Comparison = field(default_factory=Comparison)


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU"
    return f"{torch.cuda.get_device_name(device)} ({sm_name(device_sm(device))})"


def print_json(**content: object) -> None:
    typer.echo(to_json(content, indent=2, inf_nan_mode="null").decode())


def stored_as(config: MoEConfig) -> str:
    return config.dtype if config.quant == "none" else config.quant


def describe(config: MoEConfig) -> str:
    return (
        f"top {config.top_k} of {config.routed_experts} experts, "
        f"{config.hidden_size} x {config.intermediate_size}, {stored_as(config)}"
    )


def print_section(title: str, rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns of which the last may be long: it is never cut or broken."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if lines:
        typer.echo("\n".join([title, *lines, ""]))


def print_table(report: LayerReport) -> None:
    console().print(
        f"\n{report.model}: {describe(report.config)}, {report.weights} weights", soft_wrap=True
    )
    _print_results(report.results, [_cells(result) for result in report.results])
    vllm = report.vllm
    if results := sorted(vllm.ours + vllm.peers, key=lambda result: result.tokens):
        console().print("\nThrough vLLM's layer, by --moe-backend:")
        _print_results(results, [_compared_cells(result, vllm) for result in results])
    for flag, reason in vllm.not_run.items():
        console().print(f"--moe-backend {flag} did not run: {reason}", soft_wrap=True)


def _print_results(results: list[Measurement], rows: list[dict[str, str]]) -> None:
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="left" if header == "backend" else "right", no_wrap=True)
    for result, row in zip(results, rows, strict=True):
        table.add_row(*(row[header] for header in headers), style=None if result.passed else "red")
    # A narrow terminal may wrap lines, but must not cut figures.
    table.width = Console(width=_WIDEST).measure(table).maximum
    console().print(table, crop=False)


def require_right(reports: list[LayerReport]) -> None:
    wrong = [
        f"{result.backend} on {report.model} at {result.tokens} tokens has an error of "
        f"{result.error:.3g}, above {result.error_limit}"
        for report in reports
        for result in report.results + report.vllm.ours
        if not result.passed
    ]
    if wrong:
        raise CommandError(wrong[0] + (f" (and {len(wrong) - 1} more)" if wrong[1:] else ""))


def _compared_cells(result: Measurement, vllm: Comparison) -> dict[str, str]:
    speedup = vllm.speedup(result) if result in vllm.ours else None
    return _cells(result) | {"floor us": "", "speedup": f"{speedup:.2f}" if speedup else ""}


def _cells(result: Measurement) -> dict[str, str]:
    asked = "" if result.requested == result.backend else f"{result.requested}: "
    return {
        "tokens": str(result.tokens),
        "backend": asked + result.backend,
        "error": f"{result.error:.4f}",
        "limit": str(result.error_limit),
        "time us": f"{result.time_us:,.1f}",
        "floor us": f"{result.floor_us:,.1f}" if result.floor_us else "",
        "x floor": f"{result.time_us / result.floor_us:.2f}" if result.floor_us else "",
        "host us": f"{result.host_us:.1f}" if result.host_us else "",
    }
