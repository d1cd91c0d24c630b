"""The options that commands share."""

from typing import Annotated

import typer

from moe_backends.cli.console import CommandError

MODEL_HELP = (
    "A bundled shape, a model folder, a config.json, a hub name, or "
    "experts,top_k,hidden,intermediate,format. Append :tp8 for one of 8 ranks."
)
_MOST_TOKENS = 2**20

Tokens = Annotated[list[str], typer.Option(metavar="N,...", help="Batch sizes.")]
TensorParallel = Annotated[
    int, typer.Option("--tp", help="Take one rank's share of a layer split this many ways.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def listed(values: list[str]) -> list[str]:
    """The items of an option that is repeated, holds commas, or both."""
    items = ",".join(values).replace(",", " ").split()
    if not items:
        raise CommandError("an option is empty; expected one or more values, separated by commas")
    return items


def token_counts(values: list[str]) -> list[int]:
    items = listed(values)
    for item in items:
        if not (item.isdecimal() and 1 <= int(item) <= _MOST_TOKENS):
            raise CommandError(f"--tokens is {item!r}, expected a number from 1 to {_MOST_TOKENS}")
    return [int(item) for item in items]


def backend_name(name: str) -> str:
    """The name as the backend spells it."""
    from moe_backends.registry import AUTO, find_backend

    try:
        backend = find_backend(name)
    except ValueError as error:
        raise CommandError(error) from error
    return backend.name if backend else AUTO
