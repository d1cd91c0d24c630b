import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from moe_backends import MoEConfig, Routing, resolve
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.kernels import build, cache
from moe_backends.runner import Runner
from tests.cli.calling import error_of, invoke, report
from tests.support.fakes import fake

SHAPE = "4,2,64,32,bf16"

pytestmark = pytest.mark.usefixtures("no_override", "no_gpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, set_env, monkeypatch):
    set_env(MOEB_CACHE_DIR=str(tmp_path / "[cache]"))
    # Every load goes to the disk, as in a new process.
    monkeypatch.setattr("moe_backends.backends.compiled.compiled", cache.compiled.__wrapped__)
    return tmp_path / "[cache]"


def test_nothing_compiles_afterwards(folder, monkeypatch):
    first = report("warmup", SHAPE, "--sm", 90, "--backend", "cutlass")
    assert first["written"] == len(list(folder.glob("sm90-*.o"))) > 0

    monkeypatch.setattr(build, "build", lambda *_: pytest.fail("compiled"))
    config = MoEConfig(num_experts=4, top_k=2, hidden_size=64, intermediate_size=32)
    Runner(config, resolve(config, "cutlass", 90), 90).prepare()
    again = invoke("warmup", SHAPE, "--gpu", "h200", "--backend", "cutlass")
    assert f"New entries in {folder}: 0," in again.stdout


def test_every_share_is_prepared_in_every_form(install):
    prepared = []
    record = {"prepare": lambda self, tokens: prepared.append(self.config)}
    install(fake("kernel", 10, **record), ReferenceMoE)
    report("warmup", "deepseek-v3", "--sm", 90, "--ep", 3)
    as_read = MoEConfig.from_pretrained("deepseek-v3").routing
    routings = as_read, as_read.model_copy(update={"scale": 1.0}), Routing()
    assert [(c.num_experts, c.routed_experts, c.routing) for c in prepared] == [
        (experts, 256, routing) for experts in (86, 85) for routing in routings
    ]


def test_the_largest_share_chooses_for_all(install):
    best = classmethod(lambda cls, config: range(1, config.num_experts + 1))
    install(fake("first", 20, best_tokens=best), fake("rest", 10, best_tokens=best), fake("z", 5))
    layers = report("warmup", SHAPE, "--sm", 90, "--ep", 3)["layers"]
    assert [each["config"]["num_experts"] for each in layers] == [2, 1]
    assert {each["backends"] for each in layers} == {"first up to 2 tokens, then z"}


@pytest.mark.parametrize(("options", "variable"), [(["--batch-invariant"], "0"), ([], "1")])
def test_invariance_by_option_or_by_vllms_variable(install, monkeypatch, options, variable):
    install(fake("quick", 20), fake("steady", 10, BATCH_INVARIANT=True))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    (layer,) = report("warmup", SHAPE, "--sm", 90, *options)["layers"]
    assert layer["config"]["batch_invariant"] and layer["backends"] == "steady"


def test_a_fallback_is_warmed_and_named(install):
    install(fake("kernel", 10), fake("other", 20, SUPPORTED_SMS=frozenset({80})))
    result = invoke("warmup", SHAPE, "--sm", 90, "--backend", "other")
    assert "warning: other cannot run this layer" in result.stderr
    assert "on SM 90: kernel" in result.stdout


def test_a_cache_that_cannot_be_written_is_an_error(folder):
    folder.write_text("a file")
    assert "set MOEB_CACHE_DIR" in error_of("warmup", SHAPE, "--sm", 90)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SHAPE], "as in --sm 90"),
        ([SHAPE, "--sm", 75], "no kernel for this layer on SM 75"),
        ([SHAPE, "--sm", 90, "--low-latency"], "needs an --ep"),
        ([SHAPE, "--sm", 90, "--low-latency", "--ep", 3], "that divides 4 experts"),
        (["4,2,250,32,bf16", "--sm", 90], "hidden_size 250"),
        (["8,2,1600000,1600000,bf16", "--sm", 90], "no GPU holds"),
    ],
)
def test_an_error_leaves_no_cache(folder, arguments, message):
    assert message in error_of("warmup", *arguments)
    assert not folder.exists()


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_the_plugin_agrees():
    checks = Path(__file__).with_name("against_plugin.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
