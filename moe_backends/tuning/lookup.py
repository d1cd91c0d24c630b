"""Finds a layer's table, and turns it into plans. It never tunes."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import Path

from pydantic import ValidationError

from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.tiles import merged
from moe_backends.config import MoEConfig
from moe_backends.errors import TableWarning
from moe_backends.kernels.plan import Plan
from moe_backends.models.errors import one_line
from moe_backends.models.files import CONFIGS
from moe_backends.registry import available_backends
from moe_backends.resolution import Tuning
from moe_backends.settings import settings
from moe_backends.tuning.table import Choice, Key, Table


def find_tuning(config: MoEConfig, sm: int, gpu: str) -> Tuning:
    # A table was timed with every fast path on.
    if settings().disable:
        return Tuning()
    key = Key.of(config, sm, gpu)
    # `Path.exists` would raise in a folder that this user may not enter, such as another's home.
    path = next(filter(os.path.exists, (folder / key.file_name for folder in _folders())), None)
    if path is None:
        return Tuning()
    try:
        return _tuning(Table.read(path), key, config)
    except (OSError, ValueError) as error:
        reason = one_line(error) if isinstance(error, ValidationError) else error
        message = f"{path} is not used, and the cost model chooses: {reason}"
        warnings.warn(message, TableWarning, stacklevel=2)
        return Tuning()


def tuned_gpus(config: MoEConfig, sm: int) -> list[str]:
    """The GPUs of this SM that have a table for this layer."""
    pattern, names = "*" + Key.of(config, sm, "").file_name, set()
    for path in (folder / name for folder in _folders() for name in glob(pattern, root_dir=folder)):
        # Whoever would use a damaged table gets the warning.
        with suppress(OSError, ValueError):
            names.add(Table.read(path).key.gpu)
    return sorted(names)


def _folders() -> tuple[Path, Path]:
    return settings().table_dir, CONFIGS / "tables"


@cache
def _tuning(table: Table, key: Key, config: MoEConfig) -> Tuning:
    if table.key != key:
        what = "layer" if table.key.layer != key.layer else "GPU"
        raise ValueError(f"it was tuned for another {what}")
    tuned: dict[type[CompiledBackend], dict[int, Plan]] = {}
    winners, first = [], 1
    for each in table.ranges:
        for choice in each.choices:
            backend, plan = _plan(choice, config, key.sm, each.limit)
            tuned.setdefault(backend, {})[each.limit] = plan
        winners.append(
            (available_backends()[each.choices[0].backend], range(first, each.limit + 1))
        )
        first = each.limit + 1
    # Where all of a backend's candidates were dropped, a request by name gets its usual plan.
    for backend, plans in tuned.items():
        usual = backend.plans(config, key.sm)
        for limit in {min(each.limit, backend.MAX_TOKENS) for each in table.ranges} - set(plans):
            plans[limit] = plan_for(usual, limit)
    return Tuning(
        tuple(winners),
        {backend: merged(dict(sorted(plans.items()))) for backend, plans in tuned.items()},
    )


def plan_for(plans: Mapping[int, Plan], tokens: int) -> Plan:
    return next(plan for limit, plan in plans.items() if tokens <= limit)


def _plan(
    choice: Choice, config: MoEConfig, sm: int, limit: int
) -> tuple[type[CompiledBackend], Plan]:
    backend = available_backends().get(choice.backend)
    if backend and issubclass(backend, CompiledBackend) and not backend.rejection(config, sm):
        for plan in backend.candidates(config, sm, limit):
            if plan.label == choice.plan:
                return backend, plan
    raise ValueError(f"it is stale, since {choice.backend} has no plan {choice.plan!r} here")
