import pytest
import torch

from moe_backends.arch import device_sm, pick_device
from moe_backends.factory import current_override
from moe_backends.registry import available_backends, find_backend
from tests.support.case import Case
from tests.support.shapes import config_of

_latest = {}


@pytest.fixture
def new_case(shape_and_target):
    """Builds the layer that `shapes.on` names. Only a missing SM skips; other refusals fail."""
    shape, target = shape_and_target
    backend = find_backend(target.backend)
    if (chosen := current_override()) and find_backend(chosen) is not backend:
        pytest.skip(f"--moe-backend is {chosen}")
    sm = device_sm(pick_device(target.device))
    sms = (backend or available_backends()["cutlass"]).SUPPORTED_SMS
    if sms is not None and sm not in sms:
        pytest.skip(f"{target.backend} has no kernels for SM {sm}")
    yield lambda: Case(config_of(shape, target), target.backend, target.device)
    # Workers share one GPU, so none may sit on what an earlier test used.
    torch.cuda.empty_cache()


@pytest.fixture
def case(request, shape_and_target, new_case):
    """The same, kept for the next test, which gets it with fresh weights."""
    if shape_and_target in _latest:
        _latest[shape_and_target].reset()
    else:
        _latest.clear()
        _latest[shape_and_target] = new_case()
    yield _latest[shape_and_target]
    if request.node.get_closest_marker("huge"):
        # pytest still holds the case, so its weights are freed by hand.
        del _latest.pop(shape_and_target).layer
