"""GRANITE_CHECKPOINT names a BF16 folder; without it the whole model is downloaded.

GRANITE_LOGS names a folder for the engines' logs, and GRANITE_TIMEOUT the seconds they all get.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from integration.granite import checkpoint
from integration.granite.engine import Engine, Setup
from integration.granite.workload import WORKLOADS
from moe_backends import available_backends, resolve
from moe_backends.arch import caveat, device_sm, pick_device

pytest.importorskip("vllm")

from integration.granite.reference import exact_logprobs, mean_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.xdist_group("granite"),
]

MARGIN = 1.1
SETUPS = {
    "bf16_serve": Setup("bf16", "moeb", way="serve"),
    "bf16_ids": Setup("bf16", "moeb", disable="fused_routing"),
    "bf16_swapped": Setup("swapped", "moeb", way="sleeping"),
    "bf16_triton": Setup("bf16", "triton"),
    "fp8": Setup("fp8", "moeb"),
    "fp8_deepgemm": Setup("fp8", "moeb_deepgemm"),
    "fp8_triton": Setup("fp8", "triton"),
}
OURS = ["bf16_serve", "bf16_ids", "fp8", "fp8_deepgemm"]
COMPILE = (
    "import sys, moe_backends as m; m.create_moe(m.MoEConfig.model_validate_json(sys.argv[1]))"
)


class Run(NamedTuple):
    engines: dict[str, Engine]
    exact: dict[str, dict[str, torch.Tensor]]

    def errors(self, name, result="logprobs"):
        exact = self.exact[name.partition("_")[0]]
        logprobs = self.engines[name].result(result)
        return {workload: mean_error(logprobs[workload], exact[workload]) for workload in WORKLOADS}

    def too_far(self, name, result="logprobs"):
        """The workloads on which this engine's error passes Triton's by more than the margin."""
        ours, triton = self.errors(name, result), self.errors(name.partition("_")[0] + "_triton")
        print(f"\n{name}, ready after {self.engines[name].result('startup'):.0f} s")
        for each in WORKLOADS:
            ratio = ours[each] / triton[each]
            print(f"  {each:<11} error {ours[each]:.5f}  triton {triton[each]:.5f}  {ratio:.3f}x")
        # Written so that a NaN counts as too far.
        return [each for each in WORKLOADS if not ours[each] <= MARGIN * triton[each]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs every engine at once, since each takes minutes to start."""
    named = os.environ.get("GRANITE_CHECKPOINT")
    source = checkpoint.Checkpoint.read(Path(named)) if named else checkpoint.download()
    if problem := resolve(source.layer(), sm=device_sm(pick_device())).fallback_message:
        pytest.skip(problem)
    deadline = time.monotonic() + float(os.environ.get("GRANITE_TIMEOUT", 900))
    logs = Path(os.environ.get("GRANITE_LOGS") or tmp_path_factory.mktemp("logs"))
    logs.mkdir(parents=True, exist_ok=True)
    fp8, fp8_values = checkpoint.to_fp8(source)
    variants = {"bf16": source, "fp8": fp8, "swapped": checkpoint.with_swapped_experts(source)}
    models = {name: each.write(tmp_path_factory.mktemp(name)) for name, each in variants.items()}

    engines = {}
    with ExitStack() as running:
        for name, setup in SETUPS.items():
            folder = tmp_path_factory.mktemp(name)
            engines[name] = Engine(setup, models[setup.checkpoint], folder, logs / f"{name}.log")
            running.callback(engines[name].stop)
        # Fills the kernel cache while the engines are still importing vLLM.
        for quant in ("none", "fp8_block"):
            command = [sys.executable, "-c", COMPILE, source.layer(quant).model_dump_json()]
            running.callback(running.enter_context(subprocess.Popen(command)).kill)
        exact = {"bf16": exact_logprobs(source, "cuda"), "fp8": exact_logprobs(fp8_values, "cuda")}
        for engine in engines.values():
            engine.finish(deadline)
        engines["bf16_swapped"].sleep_and_reload(models["bf16"], deadline)
    return Run(engines, exact)


@pytest.mark.parametrize("name", OURS)
def test_as_close_to_float32_as_triton(run, name):
    assert not run.too_far(name)


def test_swapping_two_experts_fails_that_check(run):
    assert run.too_far("bf16_swapped") == list(WORKLOADS)


def test_sleep_at_level_1_changes_no_answer(run):
    engine = run.engines["bf16_swapped"]
    # One request at a time, so both runs have the same batches.
    assert engine.result("after_level_1") == engine.result("logprobs")["decode_1"]


def test_sleep_at_level_2_and_a_reload_mend_the_swapped_experts(run):
    assert not run.too_far("bf16_swapped", "after_level_2")


@pytest.mark.parametrize("name", ["bf16_triton", "fp8_triton"])
def test_the_baseline_is_sound(run, name):
    """A checkpoint that vLLM misread would put every engine equally far from the oracle."""
    # With gate and up exchanged, the one-layer model's error is 16.
    assert all(error < 2 for error in run.errors(name).values())
    kernels = " ".join(run.engines[name].result("kernels")["graph"])
    assert "fused_moe_kernel" in kernels and "moeb_" not in kernels
    assert not our_lines(run.engines[name])


@pytest.mark.parametrize("name", OURS)
def test_our_kernels_ran_in_graphs_and_outside(run, name):
    for launch, kernels in run.engines[name].result("kernels").items():
        ours = [kernel for kernel in kernels if "moeb_" in kernel]
        print(f"\n{name}, {launch}:", *(kernel[:48] for kernel in ours), end="")
        assert ours
        assert not [kernel for kernel in kernels if "fused_moe_kernel" in kernel]


@pytest.mark.parametrize("name", OURS)
def test_one_log_line_says_what_serves(run, name):
    flag, sm = SETUPS[name].moe_backend, device_sm(pick_device())
    if flag == "moeb_deepgemm" and sm not in available_backends()["deepgemm"].SUPPORTED_SMS:
        pytest.skip(f"deepgemm has no kernels for SM {sm}")
    (line,) = our_lines(run.engines[name])
    print(f"\n{name}: {line}", end="")
    assert line.startswith("moe-backends serves model.layers.")
    assert ("fused routing" in line) == (not SETUPS[name].disable)
    assert (" on deepgemm (" in line) == (flag == "moeb_deepgemm")


def our_lines(engine):
    """Without the warning that every engine gives on some GPUs."""
    lines = re.findall(r"moe-backends(?::| serves) .*", engine.log.read_text())
    usual = caveat(device_sm(pick_device()))
    return [line for line in lines if not (usual and usual in line)]
