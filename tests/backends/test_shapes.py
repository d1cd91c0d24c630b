"""Sizes of layers and batches, and the ways a caller's tensors can lie in memory."""

import pytest
import torch

from tests.support.shapes import CPU, EVERY_FORMAT, GROUPED, MORE_GROUPED, ORDINARY_SHAPES, on


@on(*ORDINARY_SHAPES, targets=EVERY_FORMAT)
def test_every_shape(case):
    case.check(case.inputs, 1, 5, 32, 129, 700, 2500)


@on("common", targets=EVERY_FORMAT)
def test_token_counts_around_tile_edges(case):
    case.check(case.inputs, 2, 3, 4, 8, 9, 16, 17, 31, 33, 63, 64, 65, 256, 257, 512, 1025, 8191)


@on("common", targets=EVERY_FORMAT)
def test_no_tokens_give_an_empty_output_and_no_launch(case, monkeypatch):
    monkeypatch.setattr(case.backend, "run", lambda *_: pytest.fail("the backend ran"))
    empty = (0, case.config.hidden_size)
    assert case.layer(*case.inputs(0)).shape == empty
    assert case.layer.forward_logits(*case.logit_inputs(0)).shape == empty


@on("common", targets=GROUPED + MORE_GROUPED + CPU)
def test_70000_tokens(case):
    case.check(case.inputs, 70_000)
    case.check_logits(case.logit_inputs, 70_000)


@pytest.mark.huge
@on("all_of_32", targets=GROUPED + MORE_GROUPED + CPU)
def test_slots_times_hidden_size_past_int32(case):
    tokens = 2**31 // (32 * 2880) + 900
    case.check(case.inputs, tokens)


@pytest.mark.huge
@on("vast_weights", targets=EVERY_FORMAT)
def test_weights_past_int32(case):
    config = case.config
    before_the_last = (config.num_experts - 8) * 2 * config.intermediate_size * config.hidden_size
    assert case.device.type == "cpu" or before_the_last > 2**31

    def first_and_last_experts(tokens):
        x, _, shares = case.inputs(tokens)
        ids = case.randn(tokens, 16).topk(case.config.top_k).indices - 8
        return x, ids % case.config.num_experts, shares

    case.check(first_and_last_experts, 1, 32, 600)
    case.check_logits(case.logit_inputs, 32)


def every_other_column(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def padded_rows(tensor):
    return torch.cat([tensor, tensor], dim=-1)[..., : tensor.shape[-1]]


def column_major(tensor):
    return tensor.t().contiguous().t()


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@on("common", targets=EVERY_FORMAT)
def test_strided_and_misaligned_inputs(case):
    for tokens in case.sizes(1, 70):
        inputs = case.inputs(tokens)
        with_padding = (*case.logit_inputs(tokens), case.randn(tokens) > 1)
        for call, tensors in ((case.layer, inputs), (case.layer.forward_logits, with_padding)):
            for layout in (every_other_column, padded_rows, column_major, misaligned):
                assert torch.equal(call(*map(layout, tensors)), call(*tensors)), layout.__name__


@on("common")
def test_inputs_are_left_as_they_were(case):
    for tokens in case.sizes(3, 600):
        for call, inputs in case.both_calls(tokens):
            copies = [tensor.clone() for tensor in inputs]
            call(*inputs)
            assert all(map(torch.equal, inputs, copies))


@on("common", targets=EVERY_FORMAT)
def test_wrong_tensors_are_refused_before_a_launch(case):
    x, ids, shares = case.inputs(4)
    with pytest.raises(ValueError, match=r"x is float32 .* expected bfloat16"):
        case.layer(x.float(), ids, shares)
    with pytest.raises(ValueError, match=r"topk_ids is int32 \[3, 6\].* expected .* \[4, 6\]"):
        case.layer(x, ids[:3], shares)
    elsewhere = "meta" if case.device.type == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"topk_weights .* on {elsewhere}, .* on {case.device}"):
        case.layer(x, ids, shares.to(elsewhere))
