"""vLLM reads the files in configs/serve. Each is named after its model's bundled shape."""

import shlex

import pytest
from vllm.config import KernelConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from moe_backends.models.files import CONFIGS
from moe_backends.vllm_plugin.flag import requested_backend
from tests.cli.calling import report

FILES = sorted((CONFIGS / "serve").glob("*.yaml"))
assert FILES


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    with pytest.MonkeyPatch.context() as patch:
        # Building the parser needs a device.
        patch.setattr(current_platform, "device_type", current_platform.device_type or "cpu")
        ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_means_what_explain_recommends(parser, path):
    given = parser.parse_args(["serve", "--config", str(path)])
    assert f"model: {given.model}\n" in path.read_text()
    backend = requested_backend(KernelConfig(moe_backend=given.moe_backend).moe_backend)
    ranks = "--ep" if given.enable_expert_parallel else "--tp", given.tensor_parallel_size
    found = report("explain", path.stem, "--sm", 90, "--backend", backend, *ranks)["vllm"]
    recommended = parser.parse_args(shlex.split(found["command"])[1:])
    for option in "moe_backend", "tensor_parallel_size", "enable_expert_parallel":
        assert getattr(given, option) == getattr(recommended, option)
