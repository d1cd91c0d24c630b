"""Any token count and any routes, however lopsided or broken, give the reference's result."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.shapes import CPU, EVERY_KERNEL, on

SHAPES = ("common", "top_one", "all_of_8", "all_of_32", "one_rank", "narrow")
batches = given(
    tokens=st.integers(1, 40) | st.integers(1, 600) | st.integers(1, 6000),
    skew=st.floats(0, 8),
    dropped=st.sampled_from([0, 0, 0.1, 0.9]),
    repeated=st.booleans(),
    id_type=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 2**31),
)


def examples(count):
    checks = [HealthCheck.function_scoped_fixture]
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks
    )


def check(case, tokens, skew, dropped, repeated, id_type, seed):
    config = case.config
    case.generator.manual_seed(seed)
    popularity = skew * case.randn(config.routed_experts)

    def inputs(tokens):
        x, _, shares = case.inputs(tokens)
        ids = (case.randn(tokens, config.routed_experts) + popularity).topk(config.top_k).indices
        if repeated:
            ids[::2, -1] = ids[::2, 0]
        draws = torch.special.ndtr(case.randn(*ids.shape))
        ids = ids.where(
            draws >= dropped, torch.where(draws < dropped / 2, -1, config.routed_experts)
        )
        return x, ids.to(id_type), shares

    case.check(inputs, tokens)


@on(*SHAPES, targets=EVERY_KERNEL)
@examples(20)
@batches
def test_kernels(case, tokens, skew, dropped, repeated, id_type, seed):
    check(case, tokens, skew, dropped, repeated, id_type, seed)


@on("one_rank", targets=CPU)
@examples(4)
@batches
def test_the_reference(case, tokens, skew, dropped, repeated, id_type, seed):
    check(case, tokens, skew, dropped, repeated, id_type, seed)
