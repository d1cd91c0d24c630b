"""Granite's experts in each quantized format, served by our kernels and by vLLM's Triton.

It takes the variables of test_granite.py. With `-k`, only the chosen formats start engines.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from integration.granite import checkpoint
from integration.granite.engine import Engine, Setup
from integration.granite.workload import WORKLOADS
from moe_backends import MoEConfig, resolve
from moe_backends.arch import device_sm, pick_device

pytest.importorskip("vllm")

from integration.granite.reference import exact_logprobs, mean_error
from integration.granite.test_granite import COMPILE, MARGIN, our_lines

QUANTS = ("fp8_channel", "fp8_tensor", "mxfp4", "int4", "nvfp4")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.xdist_group("granite"),
    pytest.mark.parametrize("quant", QUANTS),
]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """By format: our engine, the baseline and the oracle, or why no kernel of ours takes it."""
    items = [item for item in request.session.items if item.module is request.module]
    named = os.environ.get("GRANITE_CHECKPOINT")
    source = checkpoint.Checkpoint.read(Path(named)) if named else checkpoint.download()
    deadline = time.monotonic() + float(os.environ.get("GRANITE_TIMEOUT", 900))
    logs = Path(os.environ.get("GRANITE_LOGS") or tmp_path_factory.mktemp("logs"))
    logs.mkdir(parents=True, exist_ok=True)

    runs, started = {}, {}
    with ExitStack() as running:
        for quant in dict.fromkeys(item.callspec.params["quant"] for item in items):
            quantized, values = checkpoint.to_compressed(source, quant)
            model = quantized.write(tmp_path_factory.mktemp(quant))
            config = MoEConfig.from_pretrained(model)
            if problem := resolve(config, sm=device_sm(pick_device())).fallback_message:
                runs[quant] = problem
                continue
            engines = []
            # Triton has no kernel for most 4-bit formats, so it gets their values in BF16.
            plain = model if "fp8" in quant else values.write(tmp_path_factory.mktemp("values"))
            for backend, weights in (("moeb", model), ("triton", plain)):
                name, setup = f"{quant}_{backend}", Setup(quant, backend, way="uncompiled")
                folder = tmp_path_factory.mktemp(name)
                engines.append(Engine(setup, weights, folder, logs / f"{name}.log"))
                running.callback(engines[-1].stop)
            # Fills the kernel cache while the engines are still importing vLLM.
            command = [sys.executable, "-c", COMPILE, config.model_dump_json()]
            running.callback(running.enter_context(subprocess.Popen(command)).kill)
            started[quant] = engines, values
        for quant, (engines, values) in started.items():
            runs[quant] = *engines, exact_logprobs(values, "cuda")
        for engines, _ in started.values():
            for engine in engines:
                engine.finish(deadline)
    return runs


@pytest.fixture
def run(runs, quant):
    if isinstance(runs[quant], str):
        pytest.skip(runs[quant])
    return runs[quant]


def errors(engine, exact):
    logprobs = engine.result("logprobs")
    return {workload: mean_error(logprobs[workload], exact[workload]) for workload in WORKLOADS}


def test_as_close_to_float32_as_vllms_own_kernels(run, quant):
    engine, baseline, exact = run
    ours = errors(engine, exact)
    print(f"\n{quant}, ready after {engine.result('startup'):.0f} s:", ours)
    theirs = errors(baseline, exact)
    print("triton:", theirs)
    # A checkpoint that vLLM misread would put both engines equally far from the oracle.
    assert all(error < 2 for error in theirs.values())
    assert not our_lines(baseline)
    assert not [each for each in WORKLOADS if not ours[each] <= MARGIN * theirs[each]]


def test_our_kernels_ran_in_graphs_and_outside(run, quant):
    engine = run[0]
    (line,) = our_lines(engine)
    assert f"(quant {quant}, fused routing)" in line
    for kernels in engine.result("kernels").values():
        assert any("moeb_" in kernel for kernel in kernels)
