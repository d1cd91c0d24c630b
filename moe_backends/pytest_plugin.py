"""Runs tests on a chosen backend: the `moe_backend` marker and the `--moe-backend` option.

pytest loads this in every project, so the rest of the package is imported only on use.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

import pytest

from moe_backends.errors import OverrideError

_MARKER_SCOPE = pytest.StashKey[ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("moe-backends").addoption(
        "--moe-backend",
        metavar="NAME",
        help="build MoE layers on this backend, and skip the tests that it cannot run",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "moe_backend(name): build MoE layers on this backend, or skip with the reason"
    )
    if (name := config.getoption("--moe-backend")) is not None:
        scope = ExitStack()
        config.add_cleanup(scope.close)
        try:
            _override(scope, name)
        except ValueError as error:
            raise pytest.UsageError(f"--moe-backend: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    # A hook and not a fixture, so that it also covers fixtures of wider scope.
    if marker := item.get_closest_marker("moe_backend"):
        names = [*marker.args, *marker.kwargs.values()]
        if len(names) != 1 or not isinstance(names[0], str):
            pytest.fail(f"moe_backend takes one backend name, not {names}", pytrace=False)
        _override(item.stash.setdefault(_MARKER_SCOPE, ExitStack()), names[0])
    with _skip_if_refused():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    with _skip_if_refused():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    with item.stash.get(_MARKER_SCOPE, ExitStack()):
        yield


def _override(scope: ExitStack, name: str) -> None:
    from moe_backends.factory import use_backend

    scope.enter_context(use_backend(name))


@contextmanager
def _skip_if_refused() -> Iterator[None]:
    try:
        yield
    except OverrideError as error:
        # Points the report at the test, as pytest's own `skip` marker does.
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
