"""The package as it is installed: what the wheel holds, and what starting it costs."""

import json
import resource
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[1]

WITHOUT_VLLM = """
import sys
sys.modules["vllm"] = sys.modules["matplotlib"] = None
import moe_backends
from moe_backends.cli import app
from moe_backends.models.files import CONFIGS

assert moe_backends.__file__.startswith(sys.argv[1]) and CONFIGS.is_relative_to(sys.argv[1])
for name in moe_backends.__all__:
    getattr(moe_backends, name)
for line in "list", "explain qwen3-30b --sm 80", "run 4,2,64,32,nvfp4", "bench 4,2,64,32,bf16":
    assert not app(line.split(), standalone_mode=False), line
assert app("bench 4,2,64,32,bf16 --plot chart.png".split(), standalone_mode=False) == 1
"""

# These tests count CPU time, which other processes on the machine do not stretch.
COST = """
import json, sys, time
{before}
start = time.thread_time()
{work}
seconds, torch = time.thread_time() - start, sys.modules.get("torch")
print(json.dumps([seconds, bool(torch), bool(torch and torch.cuda.is_initialized())]))
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def cost(work, before=""):
    return json.loads(python("-c", COST.format(before=before, work=work)).stdout.splitlines()[-1])


def test_the_wheel_works_away_from_the_checkout_and_without_vllm(
    tmp_path, monkeypatch, no_override
):
    pytest.importorskip("hatchling")
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    site = tmp_path / "site"
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for path in (ROOT / "configs").rglob("*.*"):
        assert (site / "moe_backends" / path.relative_to(ROOT)).is_file()
    (installed,) = distributions(path=[str(site)])
    assert installed.entry_points.select(group="vllm.general_plugins").names == {"moe_backends"}
    assert all("extra ==" in each for each in installed.requires if each.startswith("vllm"))

    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = python("-c", WITHOUT_VLLM, site, cwd=tmp_path)
    assert "qwen3-30b on SM 80" in done.stdout and "--plot needs matplotlib" in done.stderr


def test_importing_the_package_is_quick_and_leaves_torch_alone():
    seconds, has_torch, _ = cost("import moe_backends")
    assert seconds < 0.2 and not has_torch


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_loading_the_plugin_is_quick_and_starts_no_cuda_context():
    work = "from moe_backends.vllm_plugin import register; register()"
    seconds, _, has_context = cost(work, before="from vllm import LLM")
    assert seconds < 0.2 and not has_context


@pytest.mark.parametrize("command", [[], ["bench"]])
def test_help_takes_under_half_a_second(command):
    def seconds():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = python("-c", "from moe_backends.cli import app; app()", *command, "--help")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert "Usage:" in done.stdout
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    # The first start may have to compile the modules.
    assert min(seconds(), seconds()) < 0.5
