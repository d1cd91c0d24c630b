"""The `moe-backends` command. Commands import torch when they run, so that `--help` is quick."""

import typer

from moe_backends.cli.bench import bench
from moe_backends.cli.explain import explain
from moe_backends.cli.listing import list_backends
from moe_backends.cli.run import run
from moe_backends.cli.tune import tune
from moe_backends.cli.warmup import warmup

app = typer.Typer(
    help="Explain, check, time, tune and compile mixture-of-experts layers.",
    add_completion=False,
    # Without a value for this level's `--help`, typer loads pydantic before a command's help.
    context_settings={"default_map": {"help": False}},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(explain)
app.command("list")(list_backends)
app.command()(run)
app.command()(bench)
app.command()(tune)
app.command()(warmup)
