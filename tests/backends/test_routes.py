"""Unusual expert ids, and routing from logits."""

import pytest
import torch

from moe_backends.formats import relative_error
from tests.support.case import fill_with_nan
from tests.support.shapes import EVERY_FORMAT, ORDINARY_SHAPES, on

TOKENS = (1, 7, 32, 150, 1100)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@on("common", "one_rank", targets=EVERY_FORMAT)
def test_ids_out_of_range_add_nothing(case, dtype):
    limits = torch.iinfo(dtype)
    strays = [-1, -2, case.config.routed_experts, 1 << 20, limits.max, limits.min]
    # These look like expert 1 to a kernel that drops the upper half of an id.
    strays += [(1 << 32) + 1, 1 - (1 << 32)] if dtype == torch.int64 else []
    strays = torch.tensor(strays, dtype=dtype, device=case.device)

    def with_strays(tokens):
        x, ids, shares = case.inputs(tokens)
        lost = (case.randn(*ids.shape) > 0.3) | (case.randn(tokens, 1) > 0.8)
        stray = strays[case.randn(*ids.shape, len(strays)).argmax(dim=2)]
        return x, torch.where(lost, stray, ids), shares.masked_fill(lost, torch.nan)

    case.check(with_strays, *TOKENS)


@on("common", targets=EVERY_FORMAT)
def test_a_batch_with_no_slot_left_gives_zeros(case):
    for tokens in case.sizes(*TOKENS):
        x, ids, shares = case.inputs(tokens)
        case.layer(x, ids, shares)  # Leaves other values in the memory that the next call gets.
        assert not case.layer(x, torch.full_like(ids, -1), shares).any()


@on("common", targets=EVERY_FORMAT)
def test_an_expert_twice_in_a_row_counts_twice(case):
    def with_repeats(tokens):
        x, ids, shares = case.inputs(tokens)
        ids[:, -1] = ids[:, 0]
        return x, ids, shares

    case.check(with_repeats, *TOKENS)


@on("common", "all_of_32", "experts_160", targets=EVERY_FORMAT)
def test_every_slot_on_one_expert_beside_nan_experts(case):
    expert = case.config.num_experts - 3
    for others in slice(expert), slice(expert + 1, None):
        fill_with_nan(case.weights, others)

    def one_slot(tokens):
        x, ids, shares = case.inputs(tokens)
        ids.fill_(-1)[:, 1] = expert
        return x, ids, shares

    def every_slot(tokens):
        x, ids, shares = case.inputs(tokens)
        return x, ids.fill_(expert), shares

    case.check(one_slot, *TOKENS)
    case.check(every_slot, *TOKENS)


@on("common")
def test_16_bit_router_weights(case):
    def narrow_shares(tokens):
        x, ids, shares = case.inputs(tokens)
        return x, ids, shares.bfloat16()

    case.check(narrow_shares, 20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on(*ORDINARY_SHAPES)
def test_routing_from_logits(case, dtype):
    case.check_logits(lambda tokens: (case.x(tokens), case.logits(tokens, dtype)), 1, 32, 600)


@on("common", "top_one", "experts_160", "experts_384", "experts_1024", targets=EVERY_FORMAT)
def test_tied_scores_go_to_the_lower_id(case):
    if case.config.routing.correction_bias:
        case.layer.correction_bias.zero_()

    def three_levels(tokens):
        levels = case.randn(tokens, case.config.routed_experts).round().clamp(0, 2).abs()
        return case.x(tokens), levels * (case.randn(tokens, 1) > -1)

    case.check_logits(three_levels, 1, 32, 300)


@on("common", "experts_1024", "one_rank", targets=EVERY_FORMAT)
def test_padding_rows_give_zeros_whatever_they_hold(case):
    def with_padding(tokens):
        x, logits = case.logit_inputs(tokens)
        padding = case.randn(tokens) > 0.5
        x[padding], logits[padding] = torch.nan, torch.inf
        return x, logits, padding

    case.check_logits(with_padding, 1, 7, 32, 600)


@on("common", "experts_160", "experts_384", "experts_1024", "one_rank", targets=EVERY_FORMAT)
def test_nan_and_infinity_stay_in_their_rows(case):
    # torch's own matmul sums in an order that depends on how many rows an expert has.
    allowed = 1e-3 if case.backend.name == "reference" else 0
    for tokens in case.sizes(8, 32, 600):
        x, logits = case.logit_inputs(tokens)
        clean = case.layer.forward_logits(x, logits)
        for poison in (torch.nan, torch.inf, -torch.inf):
            x[1::4], logits[1::4] = poison, poison
            x[3::4, 5], logits[3::4, ::3] = poison, poison
            change = relative_error(case.layer.forward_logits(x, logits)[::2], clean[::2])
            assert change <= allowed, (tokens, poison)
