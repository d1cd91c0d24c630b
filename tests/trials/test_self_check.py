"""On an SM that the project has never run on, wrong kernels are found before they serve."""

import pytest
import torch

from moe_backends import FallbackWarning, UnsupportedError, create_moe, factory
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.trials import self_check
from tests.support.fakes import small
from tests.support.shapes import SHAPES


class Right(ReferenceMoE):
    name, PRIORITY = "right", 1
    calls = 0

    def run(self, call):
        type(self).calls += 1
        super().run(call)


class WrongWhenLarge(Right):
    name, PRIORITY = "wrong", 2

    def kernel_ranges(self, tokens):
        return [range(tokens.start, 500), range(500, tokens.stop)]

    def run(self, call):
        super().run(call)
        if len(call.x) >= 500:
            call.out[-1] = torch.nan


@pytest.fixture(autouse=True)
def unchecked(monkeypatch, no_override):
    monkeypatch.setattr(self_check, "_checked", {})


@pytest.fixture
def some_gpu(install, monkeypatch):
    install(Right, WrongWhenLarge, ReferenceMoE)
    monkeypatch.setattr(factory, "gpu_name", lambda sm: "Some GPU")


@pytest.mark.parametrize("request_", ["auto", "wrong"])
def test_a_backend_that_differs_from_the_reference_is_replaced(some_gpu, request_):
    with pytest.warns(FallbackWarning, match="failed its check on SM 80: at 800 tokens") as caught:
        assert factory.select(small(), request_, 80).describe() == "right"
    assert len(caught) == 1
    with pytest.raises(UnsupportedError, match="failed its check"):
        factory.select(small(), request_, 80, strict=True)


def test_like_layers_share_a_check_and_tested_sms_need_none(some_gpu):
    before = Right.calls
    factory.select(small(), "right", 90)
    assert Right.calls == before
    factory.select(small(), "right", 120)
    checked = Right.calls
    factory.select(small(), "right", 120)
    assert before < checked == Right.calls


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["none", "fp8_block", "mxfp4"])
def test_our_kernels_pass(quant, monkeypatch):
    monkeypatch.setattr(factory, "RUN_SMS", frozenset())
    layer = create_moe(SHAPES["common"].model_copy(update={"quant": quant}), strict=True)
    assert list(self_check._checked.values()) == [{}]
    assert "reference" not in layer.resolution.describe()
