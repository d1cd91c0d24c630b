from importlib.metadata import EntryPoint

import pytest

import moe_backends
from moe_backends import Backend, available_backends, registry
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.errors import BrokenBackendWarning


class Nameless(Backend):
    pass


class Impostor(ReferenceMoE):
    name = "Re_ference"


def test_our_backends_come_from_entry_points():
    assert {"cutlass", "deepgemm", "densegemm", "reference"} <= set(available_backends())


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("no_such_module:Backend", "ModuleNotFoundError"),
        ("json:loads", "not a subclass"),
        (f"{__name__}:Nameless", "does not set name"),
        (f"{__name__}:Impostor", "is taken"),
    ],
)
def test_a_broken_entry_point_gives_one_warning_and_the_others_work(
    monkeypatch, request, target, reason
):
    before = available_backends()
    group = registry.ENTRY_POINT_GROUP
    entries = [EntryPoint("a_broken_one", target, group), *registry.entry_points(group=group)]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    request.addfinalizer(registry._discover.cache_clear)
    registry._discover.cache_clear()
    with pytest.warns(BrokenBackendWarning, match=f"a_broken_one.*{reason}") as caught:
        assert available_backends() == available_backends() == before
    assert len(caught) == 1


def test_every_public_name_loads():
    assert [getattr(moe_backends, name).__name__ for name in dir(moe_backends)] == dir(moe_backends)
