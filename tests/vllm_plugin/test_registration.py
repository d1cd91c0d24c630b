"""The flag, the version guard, and the private parts of vLLM that the plugin leans on."""

import inspect
import subprocess
import sys
from importlib.metadata import EntryPoint, EntryPoints

import pytest
import vllm
from vllm.config import KernelConfig, kernel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.argparse_utils import FlexibleArgumentParser

from moe_backends import available_backends
from moe_backends.vllm_plugin import flag, register, version
from moe_backends.vllm_plugin.experts import Experts
from moe_backends.vllm_plugin.methods.base import ServedMethod
from tests.vllm_plugin.checkpoints import FAMILIES


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_every_backend_has_a_value_of_the_flag():
    for name in ["moeb", *(f"moeb_{backend}" for backend in available_backends())]:
        assert KernelConfig(moe_backend=name).moe_backend == name


def test_the_command_line_takes_the_flag(monkeypatch):
    from vllm.platforms import current_platform

    # The parser builds a default of every config, and one of them wants a device.
    monkeypatch.setattr(current_platform, "device_type", current_platform.device_type or "cpu")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    value = parser.parse_args(["--moe-backend", "MOEB-DeepGEMM"]).moe_backend
    assert flag.requested_backend(KernelConfig(moe_backend=value).moe_backend) == "deepgemm"


def test_a_misspelt_value_lists_ours():
    with pytest.raises(ValueError, match="moeb_cutlass"):
        KernelConfig(moe_backend="moeb_cutlas")


def test_a_third_party_is_listed_without_being_imported(monkeypatch):
    entries = EntryPoints([EntryPoint("My-Kernel", "not_installed:Backend", "any")])
    monkeypatch.setattr(flag, "entry_points", lambda group: entries)
    assert flag.flag_values() == ("moeb", "moeb_my_kernel")
    assert flag.requested_backend("moeb_my_kernel") == "my_kernel"


def test_registering_again_changes_nothing():
    before = kernel.InTreeMoEBackend, RoutedExperts.__init__
    register()
    assert (kernel.InTreeMoEBackend, RoutedExperts.__init__) == before


def test_loading_the_plugin_is_cheap():
    script = """
import sys, torch
from vllm import LLM
from moe_backends.vllm_plugin import register
before = set(sys.modules)
register()
assert not torch.cuda.is_initialized()
print("new:", *sorted(set(sys.modules) - before))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    new = run.stdout.partition("new:")[2].split()
    heavy = ("vllm", "cutlass", "tvm_ffi", "moe_backends.kernels", "moe_backends.runner")
    assert "moe_backends.vllm_plugin.hooks" in new
    assert not [module for module in new if module.startswith(heavy)]


class TestUntestedVersion:
    @pytest.fixture(autouse=True)
    def future(self, monkeypatch):
        monkeypatch.setattr(vllm, "__version__", "0.360.0")
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "moeb", "--moe-backend", "triton"])
        monkeypatch.setattr(EngineArgs, "create_engine_config", lambda self: "configured")

    def test_it_works_without_the_flag(self, monkeypatch):
        monkeypatch.setattr(RoutedExperts, "__init__", None)
        monkeypatch.delattr(kernel, "InTreeMoEBackend")
        register()
        assert EngineArgs().create_engine_config() == "configured"
        assert RoutedExperts.__init__ is None

    @pytest.mark.parametrize("words", [["--moe-backend", "moeb"], ["--moe_backend=moeb_cutlass"]])
    def test_the_command_line_explains(self, monkeypatch, words):
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *words])
        with pytest.raises(RuntimeError, match=r"needs vLLM 0\.36, and this is vLLM 0\.360\.0"):
            register()

    def test_the_python_argument_explains(self):
        register()
        with pytest.raises(RuntimeError, match=r"needs vLLM 0\.36"):
            EngineArgs(moe_backend="moeb").create_engine_config()


class TestVllmIsAsWeExpect:
    """A failure here means that vLLM has changed something private, and the plugin must follow."""

    def test_version(self):
        assert version.is_tested()

    def test_the_patched_names(self):
        assert "InTreeMoEBackend" in kernel.validate_moe_backend.__code__.co_names
        stock = RoutedExperts.__init__.__wrapped__
        assert parameters(stock)[1:4] == ["layer_name", "params_dtype", "moe_config"]
        assert "_get_quant_method" in stock.__code__.co_names

    @pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
    def test_the_overridden_methods(self, family):
        method = type(family.build().method)
        stock = method.__bases__[1]
        assert method.__name__ == stock.__name__
        assert parameters(ServedMethod.apply) == parameters(stock.apply)
        ours = parameters(ServedMethod.apply_monolithic)
        assert parameters(stock.apply_monolithic)[: len(ours)] == ours

    def test_the_experts_interface(self):
        assert not inspect.isabstract(Experts)
        questions = [name for name in vars(Experts) if name.startswith("_supports")]
        assert all(hasattr(FusedMoEExpertsModular, name) for name in questions)
        assert parameters(FusedMoEExpertsModular.workspace_shapes)[1:4] == ["M", "N", "K"]
        assert set(parameters(Experts.apply)[:-1]) <= set(parameters(FusedMoEExpertsModular.apply))
