"""`bench` against vLLM, with results that stand in for those of vLLM's process."""

import json
import re
from dataclasses import replace

import pytest

from moe_backends.cli import peers
from moe_backends.cli.measure import Measurement
from moe_backends.tuning.worker import Failure, Worker
from tests.cli.calling import invoke, report

SHAPE = "4,2,64,32,bf16"
BENCH = "bench", SHAPE, "--tokens", "1,8"
RIGHT = Measurement(1, "", "Experts", 0.003, 0.006, True, 10.0, None, None)

pytestmark = pytest.mark.usefixtures("no_gpu", "no_override")


@pytest.fixture
def changes(monkeypatch):
    """How each flag's results differ from `RIGHT`. Any other flag crashes."""
    changes = {
        "moeb": {},
        "slow": {"time_us": 40.0},
        "coarse": {"time_us": 25.0, "error": 0.008, "passed": False},
        "wrong": {"time_us": 1.0, "error": 1.0, "passed": False},
    }

    def call(worker, seconds, work, folder, config, flag, token_counts, *_):
        if flag not in changes:
            raise Failure("its process crashed")
        results = [replace(RIGHT, tokens=n, requested=flag, **changes[flag]) for n in token_counts]
        return flag == "moeb", results

    monkeypatch.setattr(Worker, "call", call)
    return changes


def test_the_speedup_is_over_the_fastest_peer_that_is_right(changes):
    result = invoke(*BENCH, "--peers", "broken,slow,coarse,wrong")
    assert result.exit_code == 0
    ours = [line.split() for line in result.stdout.splitlines() if "moeb: " in line]
    assert [(row[0], row[-1]) for row in ours] == [("1", "2.50"), ("8", "2.50")]
    assert "--moe-backend broken did not run: its process crashed" in result.stdout


def test_vllms_results_stand_apart_in_json(changes):
    (layer,) = report(*BENCH, "--peers", "slow,broken")["layers"]
    assert {each["requested"] for each in layer["results"]} == {"auto"}
    assert [each["time_us"] for each in layer["vllm"]["peers"]] == [40, 40]
    assert layer["vllm"]["not_run"] == {"broken": "its process crashed"}


def test_a_wrong_result_of_ours_in_vllm_fails(changes):
    changes["moeb"] = changes["wrong"]
    result = invoke(*BENCH, "--peers", "slow", "--json")
    assert result.exit_code == 1 and "has an error of 1" in result.stderr
    assert json.loads(result.stdout)["layers"][0]["vllm"]["ours"]


@pytest.mark.parametrize("options", [[], ["--peers", "none"]])
def test_no_peers_start_no_process(monkeypatch, options):
    monkeypatch.delattr(peers.VllmTimer, "add")
    assert report(*BENCH, *options)["layers"][0]["vllm"] == {"ours": [], "peers": [], "not_run": {}}


def chart_of(path, *arguments):
    """An SVG holds each of its texts in a comment."""
    pytest.importorskip("matplotlib")
    report(*arguments, "--plot", path / "chart.svg")
    return re.findall("<!-- (.*) -->", (path / "chart.svg").read_text())


@pytest.mark.parametrize(("peer", "title"), [("slow", "best vLLM"), ("broken", "Microseconds")])
def test_the_chart_shows_speedups_or_else_times(changes, tmp_path, peer, title):
    texts = chart_of(tmp_path, *BENCH, "--peers", peer)
    assert SHAPE in texts and any(title in text for text in texts)
    assert texts.count("4.00x") == (2 if peer == "slow" else 0)


def test_the_chart_tells_many_layers_apart_by_format(changes, tmp_path):
    texts = chart_of(tmp_path, *BENCH, *["4,2,64,32,nvfp4"] * 6, "--peers", "slow")
    assert (texts.count("bfloat16"), texts.count("nvfp4"), texts.count(SHAPE)) == (1, 1, 0)
