"""The package as it is installed: what the wheel holds, and what starting it loads."""

import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import pytest

from moe_backends.cli import app

ROOT = Path(__file__).parents[1]
COMMANDS = [[], *([each.name or each.callback.__name__] for each in app.registered_commands)]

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


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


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


def loaded(script, *arguments):
    """Which of the slow libraries a script imports."""
    slow = "{'torch', 'cutlass', 'vllm', 'matplotlib', 'pydantic', 'rich'}"
    report = f"import atexit, sys; atexit.register(lambda: print('|', *{slow} & set(sys.modules)))"
    return python("-c", f"{report}; {script}", *arguments).stdout.rpartition("|")[2].split()


def test_importing_the_package_loads_nothing_slow():
    assert loaded("import moe_backends") == []
    assert sorted(loaded("import moe_backends.runner")) == ["pydantic", "torch"]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_loads_nothing_slow(command):
    assert loaded("from moe_backends.cli import app; app()", *command, "--help") == []


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_loading_the_plugin_starts_no_cuda_context_and_loads_no_kernel_or_settings():
    script = (
        "import sys, torch; from moe_backends.vllm_plugin import register; register();"
        " slow = {'moe_backends.kernels', 'moe_backends.settings'};"
        " print(torch.cuda.is_initialized(), bool(slow & set(sys.modules)))"
    )
    assert python("-c", script).stdout.split()[-2:] == ["False", "False"]
