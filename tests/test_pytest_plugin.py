import subprocess
import sys

import pytest

from moe_backends.backends.reference import ReferenceMoE
from moe_backends.factory import current_override
from tests.support.fakes import fake

PRELUDE = """
import pytest, torch
from moe_backends import create_moe, use_backend
from moe_backends.factory import current_override
from moe_backends.formats import get_format
from tests.support.fakes import SMALL

def served_by(tokens=1, **options):
    moe = create_moe(SMALL, device="cpu", **options)
    moe.load_weights(**get_format("none").random(SMALL, "cpu"))
    moe.forward_logits(torch.zeros(tokens, 32).bfloat16(), torch.zeros(tokens, 4))
    return moe.resolution.backend_for(tokens).name
"""


@pytest.fixture
def run(pytester, install):
    hopper = fake("hopper", 20, SUPPORTED_SMS=frozenset({90}))
    install(ReferenceMoE, hopper, fake("short", None, MAX_TOKENS=4), fake("long", None))

    def run(source, *options):
        pytester.makepyfile(PRELUDE + source)
        result = pytester.runpytest("-rs", "--strict-markers", *options)
        assert current_override() is None
        return result

    return run


def test_the_marker_covers_one_test_and_its_fixtures(run):
    source = """
@pytest.fixture(scope="module")
def built():
    return served_by()

@pytest.mark.moe_backend("SHORT")
def test_marked(built):
    assert built == served_by() == "short"

def test_unmarked():
    assert served_by() == "reference"
"""
    run(source).assert_outcomes(passed=2)


def test_the_marker_beats_the_option_and_use_backend_beats_both(run):
    source = """
@pytest.mark.moe_backend(name="short")
def test_marked():
    assert served_by() == "short"
    with use_backend("reference"):
        assert served_by() == "reference"

def test_unmarked():
    assert served_by() == "long"
"""
    run(source, "--moe-backend=long").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("@pytest.mark.moe_backend('hopper')\ndef test(): served_by()", "the CPU is not in {90}"),
        ("@pytest.mark.moe_backend('short')\ndef test(): served_by(5)", "at most 4 tokens, not 5"),
        ("def test():\n with use_backend('hopper'): served_by()", "the CPU is not in {90}"),
        (
            "@pytest.fixture\ndef built(): served_by()\n"
            "@pytest.mark.moe_backend('hopper')\ndef test(built): pass",
            "the CPU is not in {90}",
        ),
        (
            "@pytest.mark.moe_backend('hopper')\ndef test(): served_by(strict=True)",
            "the CPU is not in {90}",
        ),
    ],
    ids=["marker", "large_batch", "use_backend", "fixture", "strict"],
)
def test_a_test_that_would_fall_back_is_skipped_with_the_reason(run, body, reason):
    result = run(body)
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines([f"SKIPPED*test_a_test_that*{reason}*"])


def test_the_option_skips_too(run):
    run("def test(): served_by()", "--moe-backend=hopper").assert_outcomes(skipped=1)


def test_a_refusal_without_an_override_still_fails(run):
    run("def test(): served_by(backend='hopper', strict=True)").assert_outcomes(failed=1)


def test_a_misspelt_option_is_a_usage_error(run):
    result = run("def test(): pass", "--moe-backend=hoper")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*'hoper'; choose from auto, reference, hopper*"])


@pytest.mark.parametrize(("name", "message"), [("'hoper'", "choose from"), ("", "takes one")])
def test_a_bad_marker_is_an_error_and_not_a_skip(run, name, message):
    result = run(f"@pytest.mark.moe_backend({name})\ndef test(): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"*{message}*"])


def test_loading_the_plugin_imports_nothing_heavy():
    script = "import sys, moe_backends.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "pydantic", "cutlass", "vllm"} & set(loaded)
