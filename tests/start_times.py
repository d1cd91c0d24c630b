"""What starting costs. It needs a quiet machine, so pytest collects this file only when named."""

import resource
from importlib.util import find_spec

import pytest

from tests.test_package import COMMANDS, python

COST = """
import time
{before}
start = time.thread_time()
{work}
print(time.thread_time() - start)
"""


def cost(work, before=""):
    return float(python("-c", COST.format(before=before, work=work)).stdout.splitlines()[-1])


def test_importing_the_package_is_quick():
    assert cost("import moe_backends") < 0.2


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_loading_the_plugin_is_quick():
    work = "from moe_backends.vllm_plugin import register; register()"
    assert cost(work, before="from vllm import LLM") < 0.2


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_takes_under_half_a_second(command):
    def seconds():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = python("-c", "from moe_backends.cli import app; app()", *command, "--help")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert "Usage:" in done.stdout
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    # The first start may have to compile the modules.
    assert min(seconds(), seconds()) < 0.5
