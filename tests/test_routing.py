import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_backends import Routing
from moe_backends.routing import route
from tests.support.fakes import small

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def configs(draw):
    groups, size = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    routing = Routing(
        scoring=draw(st.sampled_from(["softmax", "sigmoid", "sqrtsoftplus"])),
        renormalize=draw(st.booleans()),
        correction_bias=draw(st.booleans()),
        num_groups=groups,
        top_groups=draw(st.integers(1, groups)),
        scale=draw(st.sampled_from([1, 2.5])),
    )
    top_k = draw(st.integers(1, size * routing.top_groups))
    return small(num_experts=groups * size, top_k=top_k, routing=routing)


def route_one_row(config, logits, bias):
    routing, experts = config.routing, range(config.num_experts)
    score = {
        "softmax": lambda value: math.exp(value) / sum(map(math.exp, logits)),
        "sigmoid": lambda value: 1 / (1 + math.exp(-value)),
        "sqrtsoftplus": lambda value: math.sqrt(math.log1p(math.exp(value))),
    }[routing.scoring]
    merit = [score(logits[e]) + (bias[e] if bias else 0) for e in experts]
    size = len(experts) // routing.num_groups
    groups = [experts[start : start + size] for start in experts[::size]]
    groups.sort(key=lambda group: sum(sorted(-merit[e] for e in group)[: 2 if bias else 1]))
    allowed = sorted(e for group in groups[: routing.top_groups] for e in group)
    ids = sorted(allowed, key=lambda e: -merit[e])[: config.top_k]
    total = sum(score(logits[e]) for e in ids) if routing.renormalize else 1
    return ids, [routing.scale * score(logits[e]) / total for e in ids]


@quick
@given(configs(), st.integers(0, 1000))
def test_against_plain_python_with_many_ties(config, seed):
    torch.manual_seed(seed)
    logits = torch.randint(-2, 3, (4, config.num_experts)).bfloat16()
    bias = torch.randn(config.num_experts) if config.routing.correction_bias else None
    ids, weights = route(config, logits, bias)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.is_contiguous() and weights.is_contiguous()
    for row, values in enumerate(logits.tolist()):
        expected = route_one_row(config, values, None if bias is None else bias.tolist())
        assert ids[row].tolist() == expected[0]
        assert weights[row].tolist() == pytest.approx(expected[1], rel=1e-5)


@quick
@given(configs(), st.data())
def test_any_logits_give_distinct_ids_in_range(config, data):
    count = config.num_experts
    values = st.sampled_from([math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0])
    logits = torch.tensor([data.draw(st.lists(values, min_size=count, max_size=count))])
    ids, _ = route(config, logits, torch.zeros(count) if config.routing.correction_bias else None)
    assert len(set(ids[0].tolist()) & set(range(count))) == config.top_k


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_keep_an_order_that_their_scores_lose(scoring):
    config = small(top_k=4, routing=Routing(scoring=scoring))
    ids, _ = route(config, torch.tensor([[-300.0, -200.0, 30.0, 40.0]]))
    assert ids.tolist() == [[3, 2, 1, 0]]


def test_scores_that_all_underflow_give_weights_of_zero():
    _, weights = route(small(routing=Routing(scoring="sigmoid")), torch.full((1, 4), -500.0))
    assert weights.tolist() == [[0, 0]]


def test_padding_rows_name_no_expert():
    logits = torch.tensor([[0.0, 1, 1, 0], [math.nan] * 4])
    ids, weights = route(small(), logits, padding=torch.tensor([False, True]))
    assert (ids.tolist(), weights.tolist()) == ([[1, 2], [-1, -1]], [[0.5, 0.5], [0, 0]])


def test_the_correction_bias_must_match_the_config():
    with pytest.raises(ValueError, match="correction_bias is given"):
        route(small(), torch.zeros(1, 4), torch.zeros(4))
    with pytest.raises(ValueError, match="correction_bias is missing"):
        route(small(routing=Routing(correction_bias=True)), torch.zeros(1, 4))
