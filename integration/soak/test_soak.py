"""GRANITE_CHECKPOINT, GRANITE_LOGS and GRANITE_TIMEOUT mean what they do in the Granite check.

SOAK_SECONDS is the length of the load.
"""

import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from integration.granite import checkpoint
from integration.soak.server import serving
from integration.soak.traffic import KINDS, Traffic

pytest.importorskip("vllm")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.xdist_group("soak"),
]

MIB = 2**20


class Soak(NamedTuple):
    requests: Counter
    finished: float
    """As the server counts them."""
    readings: list[dict[str, int]]
    """When the server is ready, after a third of the load, and at the end."""
    answers: list[list[int]]
    startup_log: str
    serving_log: str


def wait_until_idle(server):
    deadline = time.monotonic() + 30
    while sum(server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")):
        assert time.monotonic() < deadline, "requests are still running"
        time.sleep(0.2)


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    named = os.environ.get("GRANITE_CHECKPOINT")
    source = checkpoint.Checkpoint.read(Path(named)) if named else checkpoint.download()
    # Block FP8 is the format that all three backends serve.
    model = checkpoint.to_fp8(source)[0].write(tmp_path_factory.mktemp("fp8"))
    log = Path(os.environ.get("GRANITE_LOGS") or tmp_path_factory.mktemp("logs"), "soak.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    seconds = float(os.environ.get("SOAK_SECONDS", 180))

    with serving(model, log, float(os.environ.get("GRANITE_TIMEOUT", 900))) as server:
        startup_log = log.read_text()
        traffic = Traffic(server.port, source.config["vocab_size"])
        requests, readings, answers = Counter(), [server.call_worker("read_gauges")], []
        for seed, share in enumerate((1 / 3, 2 / 3)):
            requests += traffic.run(share * seconds, seed)
            wait_until_idle(server)
            # The same last step each time, so that vLLM holds on to the same tensors.
            answers.append(traffic.complete(list(range(100, 140)), 64))
            readings.append(server.call_worker("read_gauges"))
        finished = server.metric("vllm:request_success_total", 'finished_reason="length"')
        print(f"\n{dict(requests)}, {finished:.0f} finished", *readings, sep="\n")
        serving_log = log.read_text().removeprefix(startup_log)
        return Soak(requests, finished, readings, answers, startup_log, serving_log)


def test_the_load_was_mixed_and_cancelling_stopped_requests(soak):
    assert all(soak.requests[kind] >= 50 for kind in KINDS)
    assert soak.finished < soak.requests.total() - soak.requests["cancelled"] / 2


def test_no_error(soak):
    assert "moe-backends serves" in soak.startup_log
    assert not re.findall(r".*\b(?:ERROR|Traceback)\b.*", soak.serving_log)


def test_the_same_prompt_gets_the_same_answer(soak):
    assert soak.answers[0] == soak.answers[1]


def test_memory_does_not_grow(soak):
    _, warm, last = soak.readings
    assert last["gpu_bytes"] - warm["gpu_bytes"] < MIB
    assert last["host_bytes"] - warm["host_bytes"] < 64 * MIB


def test_nothing_is_compiled_or_loaded_once_the_server_is_ready(soak):
    ready, _, last = soak.readings
    assert last["kernels_loaded"] == ready["kernels_loaded"] > 0
    assert "JIT monitor activated" in soak.startup_log
    assert not re.findall(r"CuTeDSL JIT compilation during inference.*", soak.serving_log)
