"""A stored table is followed, or set aside with a warning."""

from pathlib import Path

import pytest

from moe_backends import MoEConfig, Routing, resolve
from moe_backends.errors import TableWarning
from moe_backends.tuning import lookup
from moe_backends.tuning.table import Table

CONFIG = MoEConfig(num_experts=64, top_k=4, hidden_size=512, intermediate_size=256)
GPU = "Some GPU"
# Users have files like this one, under this name. Neither may change.
(VERSION_1,) = (Path(__file__).parent / "version_1").iterdir()


@pytest.fixture
def path(tmp_path, set_env, no_override):
    set_env(MOEB_TABLE_DIR=str(tmp_path))
    (tmp_path / VERSION_1.name).write_bytes(VERSION_1.read_bytes())
    return tmp_path / VERSION_1.name


def tuned(config=CONFIG, gpu=GPU):
    return resolve(config, sm=90, gpu=gpu)


@pytest.mark.filterwarnings("error")
def test_a_table_of_version_1_opens_whole(path):
    resolution = tuned()
    assert resolution.describe() == "densegemm up to 16 tokens, then cutlass"
    for each in Table.read(path).ranges:
        for choice in each.choices:
            plans = next(p for b, p in resolution.tuned.items() if b.name == choice.backend)
            assert lookup.plan_for(plans, each.limit).label == choice.plan


def test_a_table_is_for_one_gpu_and_shape_whatever_the_routing(path):
    assert tuned(CONFIG.model_copy(update={"routing": Routing(scoring="sigmoid")})).tuned
    assert not tuned(gpu="Other GPU").tuned and not tuned(gpu=None).tuned
    assert not tuned(CONFIG.model_copy(update={"top_k": 2})).tuned
    assert lookup.tuned_gpus(CONFIG, 90) == [GPU] and lookup.tuned_gpus(CONFIG, 80) == []


def test_a_table_as_an_editor_saves_it(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert tuned().tuned


def test_the_users_table_comes_before_a_shipped_one(path, monkeypatch):
    monkeypatch.setattr(lookup, "CONFIGS", path.parent)
    shipped = path.parent / "tables" / path.name
    shipped.parent.mkdir()
    shipped.write_text(path.read_text().replace("16 warps", "8 warps"))
    dense = tuned().backend_for(16)
    assert lookup.plan_for(tuned().tuned[dense], 16).warps == 16
    path.unlink()
    assert lookup.plan_for(tuned().tuned[dense], 16).warps == 8


def test_a_backend_has_a_plan_up_to_its_limit_whatever_the_ranges(path):
    table = Table.read(path)
    last = table.ranges[-1]
    table.model_copy(update={"ranges": (table.ranges[0], last)}).write(path)
    dense = tuned().backend_for(1)
    assert max(tuned().tuned[dense]) == dense.MAX_TOKENS


def test_a_folder_that_cannot_be_searched_holds_no_table(tmp_path, set_env):
    # As with a lack of permission, which would not stop root, the error is not "no such file".
    set_env(MOEB_TABLE_DIR=str(tmp_path / ("long" * 100)))
    assert not tuned().tuned and lookup.tuned_gpus(CONFIG, 90) == []


def test_a_switch_sets_tables_aside(path, set_env):
    set_env(MOEB_DISABLE="tuned_tables")
    assert not tuned().tuned


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:200], "Invalid JSON"),
        (lambda text: "", "Invalid JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version is 2"),
        (lambda text: text.replace('"last": 16', '"last": 1'), "ranges must rise"),
        (lambda text: text.replace("16 warps", "64 warps"), "stale, since densegemm has no plan"),
        (lambda text: text.replace("cutlass", "deepgemm"), "stale, since deepgemm"),
        (lambda text: text.replace(GPU, "Other GPU"), "another GPU"),
        (lambda text: text.replace('"top_k": 4', '"top_k": 2'), "another layer"),
    ],
)
def test_an_unusable_table_gives_a_warning_and_the_cost_models_choice(path, change, reason):
    path.write_text(change(path.read_text()))
    with pytest.warns(TableWarning, match=reason) as caught:
        assert tuned() == resolve(CONFIG, sm=90)
    assert len(caught) == 1 and str(path) in str(caught[0].message)
