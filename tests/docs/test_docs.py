"""The docs' examples run as they are written, on the CPU, and their tables are current."""

import ast
import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
import torch
from typer.main import get_command

from moe_backends import Backend, MoEConfig, Routing
from moe_backends.cli import app
from moe_backends.settings import FastPath, Settings
from moe_backends.tuning.table import Table
from tests.cli.calling import invoke
from tests.docs import support_table

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
COMMAND = re.compile(r"^(?:    |RUN )?(?:uv run )?moe-backends ((?!serves )\w.*)", re.MULTILINE)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, no_override):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


# The first needs a model and a GPU, and the second holds tests.
SCRIPTS = sorted({page for page in PAGES if blocks(page, "python")} - {"serving.md", "testing.md"})


@pytest.mark.parametrize("page", SCRIPTS)
def test_python_runs_and_gives_the_values_in_its_comments(page):
    source, names = "\n".join(blocks(page, "python")), {}
    for statement in ast.parse(source).body:
        code = ast.unparse(statement)
        comment = source.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        if isinstance(statement, ast.Expr) and comment.startswith(('"', "{", "(")):
            assert eval(code, names) == ast.literal_eval(comment), code
        else:
            exec(code, names)
    results = [each for each in names.values() if isinstance(each, torch.Tensor)]
    assert all(each.float().isfinite().all() for each in results)


def test_the_example_tests_pass(pytester):
    pytester.makepyfile("\n".join(blocks("testing.md", "python")))
    pytester.runpytest("--strict-markers").assert_outcomes(passed=2)


def test_every_command_line_parses():
    lines = [line for text in PAGES.values() for line in COMMAND.findall(text)]
    assert len(lines) > 10
    for line in lines:
        name, *arguments = shlex.split(line.rstrip("\\"), comments=True)
        assert get_command(app).commands[name].make_context(name, arguments).params, line


def test_the_output_shown_is_what_the_command_prints():
    (shown,) = blocks("cli.md", "console")
    command, _, output = shown.removeprefix("$ moe-backends ").partition("\n")
    assert invoke(*shlex.split(command)).stdout == output


def test_the_example_of_a_tuned_table_is_one():
    (example,) = blocks("tuning.md", "json")
    assert len(Table.model_validate_json(example).ranges) == 2


def test_the_support_table_is_current():
    assert PAGES["support.md"] == support_table.current_page(), support_table.__doc__


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", [f"MOEB_{name.upper()}" for name in Settings.model_fields]),
        ("settings.md", get_args(FastPath)),
        ("python-api.md", [*MoEConfig.model_fields, *Routing.model_fields]),
        ("writing-a-backend.md", list(Backend.__annotations__)),
        ("cli.md", list(get_command(app).commands)),
    ],
)
def test_nothing_is_left_out(page, names):
    assert [name for name in names if f"`{name}`" not in PAGES[page]] == []
