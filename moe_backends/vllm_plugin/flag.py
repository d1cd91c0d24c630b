"""The values that we add to vLLM's `--moe-backend`."""

from importlib.metadata import entry_points

from moe_backends.registry import AUTO, ENTRY_POINT_GROUP

PREFIX = "moeb"


def flag_value(backend: str) -> str:
    """`moeb` or `moeb_<backend>`, spelt as vLLM normalizes it."""
    return PREFIX if backend == AUTO else f"{PREFIX}_{backend.lower().replace('-', '_')}"


def flag_values() -> tuple[str, ...]:
    """One for `auto`, and one for each installed backend."""
    return tuple(map(flag_value, [AUTO, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def requested_backend(value: str) -> str | None:
    """The backend that a value of the flag asks for, or None if the value is not ours."""
    prefix, _, name = value.lower().replace("-", "_").partition("_")
    return (name or AUTO) if prefix == PREFIX else None
