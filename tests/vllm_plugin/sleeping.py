"""Sleep and wake in vLLM's allocator. test_updates.py runs this file in a process of its own."""

from functools import partial

import pytest
import torch
from vllm.device_allocator import get_mem_allocator_instance
from vllm.device_allocator.sleep_mode_backend import CuMemBackend
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from tests.vllm_plugin.checkpoints import SIZES, Checkpoint
from tests.vllm_plugin.engine import DEVICE
from tests.vllm_plugin.test_updates import (
    EVERY_FAMILY,
    ONE_A_FORMAT,
    assert_replays_give,
    in_graphs,
    ready_to_reload,
)

pytestmark = pytest.mark.gpu


def sleep_and_wake(layer, level):
    """As vLLM's worker does."""
    allocator, backend = get_mem_allocator_instance(), CuMemBackend()
    parameters = {each.untyped_storage().data_ptr() for each in layer.runner.parameters()}
    torch.cuda.synchronize()
    backend.suspend(parameters if level == 2 else ())
    try:
        asleep = {at: each for at, each in allocator.pointer_to_data.items() if each.is_asleep}
        assert {"weights", "workspace"} <= {each.tag for each in asleep.values()}
        w13 = layer.method.served.weights.w13.data_ptr()
        assert any(at <= w13 < at + each.handle[1] for at, each in asleep.items())
    finally:
        backend.resume()


@pytest.mark.parametrize("name", ONE_A_FORMAT)
def test_level_1_and_then_level_2_with_new_weights(name):
    pool, family = get_mem_allocator_instance().use_memory_pool, EVERY_FAMILY[name]
    reset_workspace_manager()
    init_workspace_manager(torch.device(DEVICE), alloc_context=partial(pool, "workspace"))
    first, second = Checkpoint(family), Checkpoint(family)
    with pool("weights"):
        layer = ready_to_reload(family.build("moeb"), first, "direct")
    replays = in_graphs(layer, SIZES)
    sleep_and_wake(layer, level=1)
    assert_replays_give(layer, replays, first)
    sleep_and_wake(layer, level=2)
    layer.reload(second.load_into)
    assert_replays_give(layer, replays, second)
