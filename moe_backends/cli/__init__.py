"""The `moe-backends` command. Commands import torch when they run, so that `--help` is quick."""

import typer

from moe_backends.cli.bench import bench
from moe_backends.cli.run import run

app = typer.Typer(
    help="Check and time mixture-of-experts layers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command()(bench)
