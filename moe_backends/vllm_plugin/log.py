"""What the plugin writes to vLLM's log."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from vllm.logger import init_logger

# vLLM's handler shows only the loggers under its own.
logger = init_logger("vllm.moe_backends")


def warn_once(message: str) -> None:
    """Once in each worker: under pipeline parallelism they hold different layers."""
    logger.warning_once("moe-backends: %s", message, scope="process")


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
