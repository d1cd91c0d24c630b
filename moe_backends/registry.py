"""Finds the installed backends, ours included, by their entry points."""

import inspect
import warnings
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from moe_backends.backends.base import Backend
from moe_backends.errors import BrokenBackendWarning

ENTRY_POINT_GROUP = "moe_backends.backends"
AUTO = "auto"


def available_backends() -> dict[str, type[Backend]]:
    """Every installed backend by name, whether or not this machine can run it."""
    return {backend.name: backend for backend in _discover().values()}


def find_backend(name: str) -> type[Backend] | None:
    """The backend of this name, or None for "auto". Case, `_` and `-` are ignored."""
    if _key(name) == AUTO:
        return None
    if _key(name) not in _discover():
        valid = ", ".join([AUTO, *available_backends()])
        raise ValueError(f"unknown backend {name!r}; choose from {valid}")
    return _discover()[_key(name)]


def _key(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


@cache
def _discover() -> dict[str, type[Backend]]:
    found: dict[str, type[Backend]] = {}
    # Ours load first, so that another package cannot take their names.
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=_ours_first):
        try:
            backend = _load(entry)
            if _key(backend.name) in (AUTO, *found):
                raise ValueError(f"the name {backend.name!r} is taken")
        except Exception as error:  # Another package's import may raise anything.
            message = f"MoE backend {entry.name} ({entry.value}) is left out: {error!r}"
            warnings.warn(message, BrokenBackendWarning, stacklevel=2)
        else:
            found[_key(backend.name)] = backend
    return found


def _ours_first(entry: EntryPoint) -> tuple[bool, str]:
    return not entry.value.startswith("moe_backends."), entry.name


def _load(entry: EntryPoint) -> type[Backend]:
    backend = entry.load()
    if not (inspect.isclass(backend) and issubclass(backend, Backend)):
        raise TypeError("it is not a subclass of moe_backends.Backend")
    for attribute in ("name", "SUPPORTED_SMS", "SUPPORTED_QUANT_MODES"):
        if not hasattr(backend, attribute):
            raise TypeError(f"it does not set {attribute}")
    return backend
