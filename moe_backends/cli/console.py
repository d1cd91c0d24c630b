"""Results go to stdout; notes, warnings and errors go to stderr, one line each."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress


class CommandError(Exception):
    """Something that the user can put right."""


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    # Paths and names may hold brackets and colons, which are not styles or emoji.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def progress_bar() -> "Progress":
    """On a terminal only, and gone once it is done."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    stderr = console(stderr=True)
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal)


def note(message: object) -> None:
    console(stderr=True).print(" ".join(str(message).splitlines()), soft_wrap=True)


@contextmanager
def as_command_error() -> Iterator[None]:
    """Around a call whose `ValueError` is about the user's input."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError:
        raise  # `one_line_messages` shortens it.
    except ValueError as error:
        raise CommandError(error) from error


@contextmanager
def one_line_messages() -> Iterator[None]:
    """Show warnings and expected errors with no traceback, and exit with 1 after an error."""
    from pydantic import ValidationError

    from moe_backends.errors import UnsupportedError
    from moe_backends.models.errors import ModelError, one_line
    from moe_backends.settings import settings

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            with as_command_error():
                settings()
            yield
    except BrokenPipeError:
        raise  # The reader has gone, as after `| head`, and typer exits quietly.
    except (CommandError, ModelError, OSError, UnsupportedError, ValidationError) as error:
        note(f"error: {one_line(error) if isinstance(error, ValidationError) else error}")
        raise typer.Exit(1) from error
