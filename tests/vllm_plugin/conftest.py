import logging
from importlib.util import find_spec

import pytest
import torch

from moe_backends.arch import caveat, device_sm, pick_device
from moe_backends.backends.base import Backend
from moe_backends.backends.reference import ReferenceMoE, exact
from moe_backends.routing import route
from moe_backends.trials import self_check

collect_ignore_glob = [] if find_spec("vllm") else ["*"]


@pytest.fixture(scope="session", autouse=True)
def vllm_process(tmp_path_factory):
    """What a vLLM worker sets up before it builds a model."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.logger import configure_logging
    from vllm.plugins import load_general_plugins

    from tests.vllm_plugin.engine import engine_config

    load_general_plugins()
    store = tmp_path_factory.mktemp("vllm") / "store"
    vllm_config = engine_config("auto")
    configure_logging(vllm_config.logging_config)
    with set_current_vllm_config(vllm_config):
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    yield
    # It writes to a stream that pytest is about to close.
    logging.getLogger("vllm").handlers.clear()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def workspace(no_override):
    from vllm.v1.worker import workspace

    from tests.vllm_plugin.engine import DEVICE

    torch.manual_seed(0)
    workspace.init_workspace_manager(torch.device(DEVICE))
    yield workspace.current_workspace_manager()
    workspace.reset_workspace_manager()


@pytest.fixture(autouse=True)
def only_real_kernels_are_checked(request, monkeypatch):
    """Under `MOEB_PROFILE`, the check at load would compile for, or call, a test's stand-ins."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(self_check, "wrong_backends", lambda *_: {})


@pytest.fixture
def cuda_platform(monkeypatch):
    """vLLM chooses a kernel for unquantized weights only on a platform that it knows."""
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    if not current_platform.is_cuda():
        hopper = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
        monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
        monkeypatch.setattr(type(current_platform), "get_device_capability", hopper)


@pytest.fixture
def logged():
    """Our messages of one level, as they reach the logger whose handler prints vLLM's log."""
    from vllm.logger import _print_warning_once

    _print_warning_once.cache_clear()
    records = []
    handler = logging.Handler()
    handler.addFilter(logging.Filter("vllm.moe_backends"))
    # Every layer on some GPUs gets this one, whatever the test is about.
    if expected := caveat(device_sm(pick_device())):
        handler.addFilter(lambda record: expected not in record.getMessage())
    handler.emit = records.append
    logging.getLogger("vllm").addHandler(handler)
    yield lambda level: [each.getMessage() for each in records if each.levelname == level]
    logging.getLogger("vllm").removeHandler(handler)


@pytest.fixture
def kernels(install):
    """Backends that keep the kernels' contract on any device. Gives the calls they receive."""
    calls = []

    class Grouped(Backend):
        name = "grouped"
        SUPPORTED_SMS = None
        SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})
        PRIORITY = 10
        ROUTES_LOGITS = True
        BATCH_INVARIANT = True
        prepared = range(0)

        def prepare(self, tokens):
            self.prepared = tokens

        def scratch_bytes(self, tokens):
            return 1001 * tokens

        def run(self, call):
            assert len(call.x) in self.prepared
            calls.append((self.name, call))
            ids, shares = call.topk_ids, call.topk_weights
            if call.logits is not None:
                bias = call.weights.correction_bias
                ids, shares = route(self.config, call.logits, bias, call.padding)
            x = call.x
            if call.x_scale is not None:
                x = x.float() * call.x_scale.repeat_interleave(128, dim=1)
            call.out.copy_(exact(self.config, call.weights, x, ids, shares))
            call.scratch.fill_(255)

    class Small(Grouped):
        name = "small"
        PRIORITY = 20
        MAX_TOKENS = 4
        BATCH_INVARIANT = False

        def scratch_bytes(self, tokens):
            return 1 << 20

    class Elsewhere(Grouped):
        name = "elsewhere"
        SUPPORTED_SMS = frozenset({75})
        PRIORITY = 30

    install(Grouped, Small, Elsewhere, ReferenceMoE)
    return calls
