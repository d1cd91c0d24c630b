"""Rows that an all-to-all has quantized already."""

import torch

from tests.support.case import in_fp8
from tests.support.shapes import GROUPED, Target, on


@on("common", "experts_160", "narrow", targets=[GROUPED[2], Target("deepgemm", "fp8_channel")])
def test_every_plan_reads_them_with_their_scales(case):
    weights = case.weights

    def inputs(tokens):
        x, ids, shares = case.inputs(tokens)
        # Unequal groups and rows, so that a neighbour's scale would show.
        x[:, :128] *= 0.1
        x[::2] *= 0.5
        return x, ids, shares

    def call(x, ids, shares):
        codes, scales = in_fp8(x)
        size = case.layer._runner.scratch_bytes(len(x))
        scratch = torch.full((size,), 255, dtype=torch.uint8, device=x.device)
        return case.layer._runner.run(codes, weights, ids, shares, scratch=scratch, x_scale=scales)

    limits = list(case.backend.plans(case.config, case.sm))[:-1]
    case.check(inputs, 1, *(limit + 1 for limit in limits), 25_000, call=call)
