"""Draws the results of `bench`."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from moe_backends.cli.console import CommandError
from moe_backends.cli.report import LayerReport

Lines = dict[str, dict[int, float]]
"""By label, a value for each token count."""

_SUFFIXES = (".png", ".svg", ".pdf")


def require_drawable(path: Path) -> None:
    """Fail before minutes of timing, and not after."""
    if path.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"--plot is {path}, expected a name ending in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise CommandError(f"--plot is {path}, but {path.parent} is not a folder")
    if not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib, which the extra moe-backends[plot] installs")


def draw(layers: list[LayerReport], device: str, path: Path) -> None:
    """The gain over vLLM's best backend or, where none ran, the times."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    if lines := _speedups(layers):
        axes.set_ylabel("Speed over the best vLLM backend")
        axes.yaxis.set_major_formatter("{x:.2f}x")
        axes.axhline(1, color="black", linewidth=1)
    else:
        lines = _times(layers)
        axes.set(ylabel="Microseconds a call", yscale="log")
    for index, (label, points) in enumerate(lines.items()):
        # Colours repeat after ten lines, and a dollar sign would start a formula.
        marker, label = "os^D"[index // 10 % 4], label.replace("$", r"\$")
        axes.plot(*zip(*sorted(points.items()), strict=True), marker=marker, label=label)
    counts = sorted({count for points in lines.values() for count in points})
    axes.set(title=device, xlabel="Tokens", xscale="log")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)


def _speedups(layers: list[LayerReport]) -> Lines:
    lines: Lines = defaultdict(dict)
    for layer in layers:
        for result in layer.vllm.ours:
            if result.passed and (speedup := layer.vllm.speedup(result)):
                lines[f"{layer.model}, {result.requested}"][result.tokens] = speedup
    return lines


def _times(layers: list[LayerReport]) -> Lines:
    lines: Lines = defaultdict(dict)
    for layer in layers:
        for result in layer.results:
            if result.passed:
                lines[f"{layer.model}, {result.requested}"][result.tokens] = result.time_us
    return lines
