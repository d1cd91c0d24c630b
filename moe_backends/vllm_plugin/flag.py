"""The values that we add to vLLM's `--moe-backend`."""

from importlib.metadata import entry_points

from moe_backends.registry import AUTO, ENTRY_POINT_GROUP

PREFIX = "moeb"


def flag_values() -> tuple[str, ...]:
    """`moeb`, and `moeb_<backend>` for each installed backend, spelt as vLLM normalizes them."""
    names = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return (PREFIX, *(f"{PREFIX}_{name.lower().replace('-', '_')}" for name in names))


def requested_backend(value: str) -> str | None:
    """The backend that a value of the flag asks for, or None if the value is not ours."""
    prefix, _, name = value.lower().replace("-", "_").partition("_")
    return (name or AUTO) if prefix == PREFIX else None
