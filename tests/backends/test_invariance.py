"""With `batch_invariant`, a token's bits do not depend on its batch."""

import pytest
import torch

from moe_backends import resolve
from tests.support.shapes import GROUPED, INVARIANT, Target, config_of, on

TARGETS = [*GROUPED, Target("deepgemm", "fp8_channel"), Target("cutlass", "mxfp4")]


@on(*INVARIANT, targets=[*TARGETS, Target("reference", "none", "cpu")])
def test_the_same_bits_alone_and_anywhere_in_any_batch(case):
    most = 9000 if case.sm else 40
    limits = case.layer._runner.backends[case.backend].kernel_ranges(range(1, most + 1))
    for call, inputs in case.both_calls(most):
        whole = call(*inputs)
        for tokens in {1, 3, 33, *(each[-1] for each in limits)}:
            rows = case.randn(most).argsort()[:tokens]
            assert torch.equal(call(*(each[rows] for each in inputs)), whole[rows]), tokens
    case.check(case.inputs, 20, most)


@pytest.mark.parametrize(
    ("quant", "request_", "sm", "serves"),
    [
        ("fp8_block", "auto", 90, "deepgemm"),
        ("fp8_block", "cutlass", 90, "cutlass"),
        ("fp8_block", "auto", 80, "cutlass"),
        ("int4", "densegemm", 90, "cutlass"),
    ],
)
def test_one_backend_serves_every_batch(quant, request_, sm, serves):
    resolution = resolve(config_of("invariant", Target("auto", quant)), request_, sm)
    assert resolution.describe() == serves
    assert bool(resolution.fallback_message) == (request_ == "densegemm")
