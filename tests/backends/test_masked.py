"""Rows that come in a padded batch for each expert."""

import pytest
import torch

from moe_backends.backends.reference import exact
from moe_backends.formats import activation_dtype
from moe_backends.masked_runner import MaskedRunner
from tests.support.case import captured, in_fp8
from tests.support.shapes import CPU, GROUPED, Target, on

TARGETS = [GROUPED[0], GROUPED[2], Target("cutlass", "mxfp4"), CPU[0]]
ROOM = 400


def prepared(case):
    runner = MaskedRunner(case.config, case.layer.resolution, case.sm)
    runner.prepare()
    return runner


def batches(case, mean):
    """Counts around the mean, with an empty and a full expert, and NaN in the padding."""
    experts = case.config.num_experts
    counts = (mean * (1 + case.randn(experts) / 3)).clamp(0, ROOM).int()
    counts[0], counts[-1] = 0, ROOM
    valid = torch.arange(ROOM, device=case.device) < counts[:, None]
    x = case.x(experts * ROOM).unflatten(0, (experts, ROOM))
    return x.where(valid[..., None], torch.nan), counts, valid


def call(case, runner, mean):
    weights = case.weights

    def run(x, counts, x_scale=None):
        out = torch.full_like(x, 7, dtype=activation_dtype(case.config))
        scratch = torch.full((runner.scratch_bytes(ROOM),), 255, dtype=torch.uint8, device=x.device)
        runner.run(x, weights, counts, mean, out, scratch, x_scale)
        return out

    return run


def assert_right(case, runner, out, x, valid):
    ids = valid.nonzero()[:, :1]
    weights = case.weights._replace(expert_map=None)
    expected = exact(runner.config, weights, x[valid], ids, torch.ones_like(ids))
    case.assert_right(out[valid], expected, len(ids))


@on("one_rank", "gpt_oss", targets=TARGETS, worker="-masked")
def test_valid_rows_are_right_whatever_was_expected(case):
    runner = prepared(case)
    for mean in (4, 40, 130, 270):
        x, counts, valid = batches(case, mean)
        replay = captured(call(case, runner, mean), torch.zeros_like(x), torch.zeros_like(counts))
        out = replay(x, counts)
        assert_right(case, runner, out, x, valid)
        assert case.sm is None or (out[~valid] == 7).all()


@on("one_rank", targets=GROUPED[2:], worker="-masked")
def test_rows_that_arrive_in_fp8(case):
    runner = prepared(case)
    for mean in (4, 130):
        x, counts, valid = batches(case, mean)
        # Unequal groups, so that a neighbour's scale would show.
        x[..., :128] *= 0.1
        codes, scales = in_fp8(x)
        for stored in scales, scales.mT.contiguous().mT:
            assert_right(case, runner, call(case, runner, mean)(codes, counts, stored), x, valid)


@on("one_rank", targets=TARGETS[::3], worker="-masked")
def test_counts_are_held_to_the_room_and_wrong_tensors_are_named(case):
    runner = prepared(case)
    run, (x, counts, valid) = call(case, runner, 4), batches(case, 4)
    counts[0], counts[-1] = -5, 2**31 - 1
    assert_right(case, runner, run(x, counts), x, valid)
    with pytest.raises(ValueError, match="counts is int64"):
        run(x, counts.long())
    with pytest.raises(ValueError, match="takes no FP8 rows"):
        run(x, counts, counts)
