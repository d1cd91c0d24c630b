import pytest
import torch

from moe_backends import registry
from moe_backends.settings import OVERRIDE_VARIABLE, settings

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def set_env(monkeypatch):
    """Sets MOEB_* variables for one test, although they are normally read once."""

    def set_env(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        settings.cache_clear()

    yield set_env
    settings.cache_clear()


@pytest.fixture
def no_override(monkeypatch):
    """For tests of selection itself, which --moe-backend must not reach."""
    monkeypatch.delenv(OVERRIDE_VARIABLE, raising=False)


@pytest.fixture
def install(monkeypatch, no_override):
    """Makes these classes the only installed backends."""

    def install(*backends):
        monkeypatch.setattr(registry, "_discover", lambda: {b.name: b for b in backends})

    return install
