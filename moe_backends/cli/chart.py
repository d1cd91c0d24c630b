"""Draws the results of `bench`."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, NamedTuple

from moe_backends.cli.console import CommandError
from moe_backends.cli.report import LayerReport, stored_as

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_NAMED = 6
"""More layers than this are told apart by their format alone."""
_BAR_WIDTH = 0.8


class Point(NamedTuple):
    label: str
    tokens: int
    value: float


Panels = dict[str, list[Point]]
"""By the backend that was asked for."""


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

    gains = _speedups(layers)
    if not (panels := gains or _times(layers)):
        return  # Every result is wrong, which `bench` reports.
    figure = Figure(figsize=(8, 0.5 + 3 * len(panels)), dpi=150, layout="constrained")
    title = "Speed-up over the best vLLM backend" if gains else "Microseconds a call"
    figure.suptitle(f"{title} on {device}", fontsize=11, wrap=True)
    grid = figure.subplots(len(panels), squeeze=False, sharey=True)
    for axes, (requested, points) in zip(grid.flat, panels.items(), strict=True):
        counts = sorted({point.tokens for point in points})
        if gains:
            _draw_means(axes, points, counts)
        else:
            axes.set_yscale("log")
        _draw_dots(axes, points, counts)
        axes.set(xlabel="Tokens in the batch", ylabel=requested if len(panels) > 1 else "")
        axes.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title="A dot is a layer", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path)


def _speedups(layers: list[LayerReport]) -> Panels:
    panels: Panels = defaultdict(list)
    for layer in layers:
        label = layer.model if len(layers) <= _MOST_NAMED else stored_as(layer.config)
        for result in layer.vllm.ours:
            if result.passed and (speedup := layer.vllm.speedup(result)):
                panels[result.requested].append(Point(label, result.tokens, speedup))
    return panels


def _times(layers: list[LayerReport]) -> Panels:
    panels: Panels = defaultdict(list)
    for layer in layers:
        for result in layer.results:
            if result.passed:
                panels[result.requested].append(Point(layer.model, result.tokens, result.time_us))
    return panels


def _draw_means(axes: "Axes", points: list[Point], counts: list[int]) -> None:
    """Bars stand on 1, so that their length is the gain, and a loss hangs below."""
    values = [[point.value for point in points if point.tokens == count] for count in counts]
    means = list(map(geometric_mean, values))
    lengths = [mean - 1 for mean in means]
    axes.bar(range(len(counts)), lengths, _BAR_WIDTH, 1, color="#c9dcee", label="geometric mean")
    # In a row above the plot, where no dot can hide one.
    above = axes.secondary_xaxis("top")
    figures = [f"{mean:.2f}x" for mean in means]
    above.set_xticks(range(len(counts)), figures, color="#1f4e79", fontsize=12, fontweight="bold")
    above.tick_params(length=0)
    above.spines["top"].set_visible(False)
    axes.axhline(1, color="black", linewidth=1)
    axes.yaxis.set_major_formatter("{x:.4g}x")
    axes.use_sticky_edges = False


def _draw_dots(axes: "Axes", points: list[Point], counts: list[int]) -> None:
    """Labels stand side by side within a token count, so that close values stay apart."""
    labels = list(dict.fromkeys(point.label for point in points))
    for index, label in enumerate(labels):
        own = [point for point in points if point.label == label]
        shift = _BAR_WIDTH * ((index + 1) / (len(labels) + 1) - 0.5)
        axes.plot(
            [counts.index(point.tokens) + shift for point in own],
            [point.value for point in own],
            # Six shapes and ten colours take 30 labels to repeat.
            "os^DvP"[index % 6],
            markersize=4,
            # A dollar sign would start a formula.
            label=label.replace("$", r"\$"),
        )
