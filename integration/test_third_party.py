"""Installs the package in third_party/, and uses its backend as its users would."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from moe_backends.settings import OVERRIDE_VARIABLE

USERS_TESTS = """
import pytest, torch
from moe_backends import FallbackWarning, MoEConfig, Weights
from moe_backends import available_backends, create_moe, resolve
from moe_backends.backends.reference import exact
from moe_backends.formats import get_format, relative_error

SIZES = dict(num_experts=4, top_k=2, hidden_size=64, intermediate_size=32)
CONFIG = MoEConfig(**SIZES)

def test_it_is_found_but_runs_only_when_asked_for():
    assert "gather" in available_backends()
    assert resolve(CONFIG).describe() == "reference"
    assert resolve(CONFIG, "Gather").describe() == "gather up to 4 tokens, then reference"

def test_it_falls_back_like_any_other():
    with pytest.warns(FallbackWarning, match="gather.*fp8_block.*reference"):
        create_moe(MoEConfig(**SIZES, quant="fp8_block"), "gather", "cpu")

@pytest.mark.moe_backend("gather")
@pytest.mark.parametrize("tokens", [4, 5])
def test_it_is_right(tokens):
    weights = get_format("none").random(CONFIG, "cpu")
    moe = create_moe(CONFIG, device="cpu")
    moe.load_weights(**weights)
    ids = torch.arange(2 * tokens).view(tokens, 2) - 1
    inputs = torch.randn(tokens, 64).bfloat16(), ids, torch.rand(tokens, 2)
    error = relative_error(moe(*inputs), exact(CONFIG, Weights(**weights), *inputs))
    assert error <= get_format("none").error_limit()
    assert moe.resolution.backend_for(tokens).name == "gather"
"""


def test_an_installed_backend_is_used_like_ours(
    pytester: pytest.Pytester, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(build, cwd=Path(__file__).parent / "third_party", check=True)
    (wheel,) = tmp_path.glob("*.whl")
    # Unpacking is all that installing a pure wheel does.
    with ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    monkeypatch.delenv(OVERRIDE_VARIABLE, raising=False)

    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest_subprocess("-rs")
    result.assert_outcomes(passed=3, skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*gather takes at most 4 tokens, not 5"])
