"""The autotuner's way through its candidates, with trials that stand in for the GPU's."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from threading import Timer, main_thread
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from moe_backends import MoEConfig, UnsupportedError, arch, create_moe, resolve
from moe_backends.arch import CHIPS, device_sm, pick_device
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.cli import app
from moe_backends.tuning import trial, tuner
from moe_backends.tuning.worker import Failure, Worker
from tests.support.fakes import SMALL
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


def test_ctrl_c_is_left_to_the_parent():
    with Worker(os.getpid) as worker:
        assert worker.call(60, signal.raise_signal, signal.SIGINT) is None


def test_a_worker_ends_when_its_parent_is_killed():
    script = (
        "import os, time; from moe_backends.tuning.worker import Worker\n"
        "worker = Worker(os.getpid)\n"
        "print(worker.call(60, os.getpid), flush=True)\n"
        "worker.call(60, time.sleep, 60)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        # The pipes close only when every process that inherited them has ended.
        parent.communicate(timeout=10)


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


@pytest.mark.parametrize(("time", "winner"), [(9.7, "cutlass"), (9.4, "deepgemm")])
def test_rounding_activations_must_gain_more_than_another_plan(tune, time, winner):
    config = CONFIG.model_copy(update={"quant": "fp8_block"})
    tune(lambda candidate, _: time if candidate.backend.name == "deepgemm" else 10.0, config)
    assert resolve(config, sm=90, gpu=GPU).backend_for(64).name == winner


def test_a_candidate_that_fails_once_is_dropped_everywhere(tune):
    def microseconds(candidate, tokens):
        if "16 warps" in candidate.name and tokens[-1] == 4:
            raise Failure("its process crashed")
        return 5.0 if "16 warps" in candidate.name else 10.0

    run, table = tune(microseconds)
    assert set(run.journal.dropped.values()) == {"its process crashed"}
    assert "16 warps" not in table.model_dump_json()


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_wrong_numbers_fail_a_trial_before_it_is_timed(monkeypatch, factor):
    class Wrong(ReferenceMoE):
        def __init__(self, config, sm, plans):
            super().__init__(config, sm)

        def run(self, call):
            super().run(call)
            call.out.mul_(factor)

    monkeypatch.setattr(trial, "time_in_graph", lambda *_: pytest.fail("it was timed"))
    with pytest.raises(trial.WrongResult, match=r"at 5 tokens its error is .* above the limit"):
        trial.time_candidate(trial.Candidate(Wrong, Mock(config=SMALL), 90), (5,))


def test_no_table_is_written_where_nothing_works(tune, folder):
    def fail(*_):
        raise Failure("it hung")

    with pytest.raises(UnsupportedError, match=r"no candidate works at 1 tokens.*it hung"):
        tune(fail)
    assert not list(folder.iterdir())
    assert tune(lambda *_: 10.0)[0].journal.dropped == {}


@pytest.mark.parametrize("setting", ["MOEB_TABLE_DIR", "MOEB_CACHE_DIR"])
def test_a_folder_that_cannot_be_written_stops_the_run_at_once(tune, folder, set_env, setting):
    # Permissions would not stop root.
    (folder / "file").touch()
    set_env(**{setting: str(folder / "file" / "below")})
    with pytest.raises(OSError, match=f"cannot write to .*below.*set {setting}"):
        tune(lambda *_: pytest.fail("a candidate was timed"))


def test_an_interrupted_write_leaves_the_old_table_and_no_draft(tune, folder, monkeypatch):
    run, table = tune(lambda *_: 10.0)
    monkeypatch.setattr(Path, "replace", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        table.model_copy(update={"ranges": table.ranges[-1:]}).write(run.path)
    assert list(folder.iterdir()) == [run.path] and table.read(run.path) == table


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interruption_ends_the_compilers_and_drops_nothing(monkeypatch, interruptible):
    def slow(worker, *_):
        call(worker, 60, os.getpid)
        Timer(0.2, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()
        call(worker, 60, time.sleep, 60)

    call, start = Worker.call, time.monotonic()
    monkeypatch.setattr(tuner, "_MOST_COMPILERS", 1)
    monkeypatch.setattr(trial, "start_compiling", os.getpid)
    monkeypatch.setattr(Worker, "call", slow)
    with pytest.raises(KeyboardInterrupt):
        tuner.Tuner(CONFIG, 90, GPU).run(lambda *progress: None)
    assert time.monotonic() - start < 30
    assert tuner.Tuner(CONFIG, 90, GPU).journal.dropped == {}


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


def test_the_command_reports_the_gain_and_what_it_dropped(monkeypatch):
    def call(worker, seconds, work, candidate, *_):
        if "16 warps" in candidate.name:
            raise Failure("it hung")
        return 10.06

    # Modules that it imports late must not keep the stand-ins below.
    import_module("moe_backends.cli.report")
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(arch, "device_sm", lambda device: 90)
    monkeypatch.setattr(arch, "gpu_name", lambda sm: GPU)
    result = CliRunner().invoke(app, ["tune", "64,4,512,256,bf16"], catch_exceptions=False)
    assert "take 1.000 times as long" in result.stdout and "Wrote " in result.stdout
    assert "warning: dropped densegemm" in result.stderr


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
