"""What the plugin writes to vLLM's log."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from vllm.logger import init_logger

from moe_backends.errors import TableWarning, UnsupportedError
from moe_backends.settings import settings

# vLLM's handler shows only the loggers under its own.
logger = init_logger("vllm.moe_backends")


def warn_once(message: str) -> None:
    """Once in each worker: under pipeline parallelism they hold different layers."""
    logger.warning_once("moe-backends: %s", message, scope="process")


def report_fallback(layer_name: str, reason: str, consequence: str = "") -> None:
    """One warning or, under `MOEB_STRICT`, an error."""
    if settings().strict:
        raise UnsupportedError(f"MOEB_STRICT forbids a fallback for {layer_name}: {reason}")
    warn_once(f"{consequence}: {reason}" if consequence else reason)


@contextmanager
def table_warnings_logged() -> Iterator[None]:
    """Python would print them past vLLM's handlers."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, TableWarning):
            warn_once(str(message))
        else:
            show_other(message, category, *args, **kwargs)

    with warnings.catch_warnings(action="always", category=TableWarning):
        warnings.showwarning = show
        yield


def announce(service_by_layer: dict[str, str]) -> None:
    """One line for a model, with the layers that are served alike named together."""
    layers = defaultdict(list)
    for name, service in service_by_layer.items():
        layers[service].append(name)
    parts = (f"{abbreviate(names)} on {service}" for service, names in layers.items())
    logger.info("moe-backends serves %s", " | ".join(parts))


def abbreviate(names: Iterable[str]) -> str:
    """Join names that differ in their first index, as in `layers.{0-2,5}.experts`."""
    indices = defaultdict(list)
    plain = []
    for name in names:
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            indices[match[1], match[3]].append(int(match[2]))
        else:
            plain.append(name)
    joined = [f"{head}{_ranges(numbers)}{tail}" for (head, tail), numbers in indices.items()]
    return ", ".join(joined + plain)


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    consecutive = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in consecutive]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"
