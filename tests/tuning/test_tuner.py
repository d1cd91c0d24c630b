"""The autotuner's way through its candidates, with trials that stand in for the GPU's."""

import json
import os
import time

import pytest
from typer.testing import CliRunner

from moe_backends import MoEConfig, UnsupportedError, create_moe, resolve
from moe_backends.arch import CHIPS, device_sm, pick_device
from moe_backends.cli import app
from moe_backends.tuning import trial, tuner
from moe_backends.tuning.worker import Failure, Worker
from tests.support.shapes import SHAPES

CONFIG = MoEConfig(num_experts=64, top_k=4, hidden_size=512, intermediate_size=256)
GPU = "Some GPU"


@pytest.fixture(autouse=True)
def folder(tmp_path, set_env, no_override):
    set_env(MOEB_TABLE_DIR=str(tmp_path))
    return tmp_path


@pytest.fixture
def tune(monkeypatch):
    """Runs a tuner whose candidates take as long as `microseconds` says."""

    def tune(microseconds, config=CONFIG, sm=90, **options):
        def call(worker, seconds, work, *arguments):
            return microseconds(*arguments) if work is trial.time_candidate else None

        monkeypatch.setattr(Worker, "call", call)
        run = tuner.Tuner(config, sm, GPU, **options)
        return run, run.run(lambda *progress: None)

    return tune


def test_a_worker_outlives_errors_crashes_and_hangs():
    with Worker(os.getpid) as worker:
        first = worker.call(60, os.getpid)
        assert worker.call(60, os.getpid) == first != os.getpid()
        for seconds, work, reason in [
            (60, (int, "x"), "ValueError: invalid literal"),
            (60, (os._exit, 1), "its process crashed"),
            (0.2, (time.sleep, 600), "it hung for 0.2 s"),
        ]:
            with pytest.raises(Failure, match=reason):
                worker.call(seconds, *work)
        assert worker.call(60, os.getpid) != first


@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("quant", ["none", "fp8_block", "int4"])
def test_the_cost_models_choice_is_a_candidate_and_wins_a_tie(tune, sm, quant):
    config = SHAPES["narrow"].model_copy(update={"quant": quant})
    run, _ = tune(lambda *_: 10.0, config, sm)
    for contest in run.contests:
        assert contest.usual in contest.candidates
        assert len({each.name for each in contest.candidates}) == len(contest.candidates)
        assert all(each.plan.features == CHIPS[sm].features for each in contest.candidates)
    usual, tuned = resolve(config, sm=sm), resolve(config, sm=sm, gpu=GPU)
    assert tuned.tuned and tuned.spans == usual.spans


def test_the_fastest_candidate_serves_its_range(tune):
    def microseconds(candidate, tokens):
        return 5.0 if "16 warps" in candidate.name and tokens[-1] == 16 else 10.0

    tune(microseconds)
    resolution = resolve(CONFIG, sm=90, gpu=GPU)
    dense = resolution.backend_for(16)
    assert (dense.name, resolution.backend_for(17).name) == ("densegemm", "cutlass")
    assert resolution.tuned[dense][16].warps == 16 and resolution.tuned[dense][8].warps == 8
    assert resolve(CONFIG, "cutlass", 90, GPU).backend_for(16).name == "cutlass"


def test_a_candidate_that_fails_once_is_dropped_everywhere(tune):
    def microseconds(candidate, tokens):
        if "16 warps" in candidate.name and tokens[-1] == 4:
            raise Failure("its process crashed")
        return 5.0 if "16 warps" in candidate.name else 10.0

    run, table = tune(microseconds)
    assert set(run.journal.dropped.values()) == {"its process crashed"}
    assert "16 warps" not in table.model_dump_json()


def test_no_table_is_written_where_nothing_works(tune, folder):
    def fail(*_):
        raise Failure("it hung")

    with pytest.raises(UnsupportedError, match=r"no candidate works at 1 tokens.*it hung"):
        tune(fail)
    assert not list(folder.glob("*.json"))


@pytest.mark.parametrize("resume", [True, False])
def test_an_interrupted_run_goes_on_where_it_stopped(tune, folder, resume):
    timed = []

    def microseconds(*trial):
        if len(timed) == 20 and stops:
            raise KeyboardInterrupt
        timed.append(trial)
        return 10.0

    stops = True
    with pytest.raises(KeyboardInterrupt):
        tune(microseconds)
    stops = False
    run, _ = tune(microseconds, resume=resume)
    assert len(timed) == sum(len(contest.candidates) for contest in run.contests) + 20 * (
        not resume
    )
    assert list(folder.iterdir()) == [run.path]


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["fp8_block", "nvfp4"])
def test_every_candidate_is_right_from_one_to_nine_tokens(quant):
    config = SHAPES["common"].model_copy(update={"quant": quant})
    run = tuner.Tuner(config, device_sm(pick_device()), GPU)
    small = [contest for contest in run.contests if contest.tokens[0] <= 9]
    for candidate in dict.fromkeys(each for contest in small for each in contest.candidates):
        assert trial.time_candidate(candidate, tuple(range(1, 10))) > 0


@pytest.mark.gpu
@pytest.mark.huge
def test_the_command_writes_a_table_that_a_layer_follows(folder):
    result = CliRunner().invoke(app, ["tune", "64,4,512,256,bf16", "--json"])
    assert result.exit_code == 0, result.output
    (report,) = json.loads(result.stdout)["layers"]
    assert report["dropped"] == {} and report["gain"] >= 1
    resolution = create_moe(CONFIG).resolution
    assert resolution.tuned
    for each in report["ranges"]:
        assert resolution.backend_for(each["first"]).name == each["backend"]
