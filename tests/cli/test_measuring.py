import pytest
import torch

from moe_backends import MoEConfig
from moe_backends.backends.reference import exact
from moe_backends.cli.floor import Rates
from moe_backends.cli.workload import routed_bytes
from moe_backends.routing import route
from moe_backends.trials.inputs import random_calls, random_weights
from moe_backends.trials.probe import Expected
from moe_backends.trials.timing import Inputs, time_in_graph

CONFIG = MoEConfig(num_experts=32, top_k=2, hidden_size=256, intermediate_size=128)
EXPERT_WEIGHTS = 3 * 256 * 128
CPU = torch.device("cpu")


def test_the_floor_is_the_slower_of_reading_and_arithmetic():
    rates = Rates(read_bytes_per_us=1e3, flops_16bit_per_us=1e6, flops_fp8_per_us=2e6, launch_us=1)
    assert rates.floor_us(CONFIG, 1, 500_000) == pytest.approx(1 + (500_000 + 4 * 256) / 1e3)

    rates = Rates(read_bytes_per_us=1e9, flops_16bit_per_us=1e6, flops_fp8_per_us=2e6, launch_us=1)
    flops = 2 * 1000 * CONFIG.top_k * EXPERT_WEIGHTS
    fp8 = CONFIG.model_copy(update={"quant": "fp8_block"})
    assert rates.floor_us(CONFIG, 1000, 500_000) == pytest.approx(1 + flops / 1e6)
    assert rates.floor_us(fp8, 1000, 500_000) == pytest.approx(1 + flops / 2e6)


@pytest.mark.parametrize(("tokens", "skew", "experts"), [(1, 0, 2), (1000, 0, 32), (50, 1e4, 2)])
def test_only_routed_experts_count_as_read(tokens, skew, experts):
    calls = random_calls(CONFIG, tokens, skew, CPU)
    assert routed_bytes(CONFIG, random_weights(CONFIG, CPU), calls) == experts * 2 * EXPERT_WEIGHTS


def expected_and_right(tokens, tied_rows=()):
    weights, ((x, logits),) = random_weights(CONFIG, CPU), random_calls(CONFIG, tokens, 0, CPU)
    logits[list(tied_rows)] = 0
    right = exact(CONFIG, weights, x, *route(CONFIG, logits, None))
    return Expected(CONFIG, weights, x, logits), right


@pytest.mark.parametrize(("row", "value"), [(0, 1e3), (-1, 1e3), (1, torch.nan)])
def test_the_end_rows_are_checked_and_every_row_must_be_finite(row, value):
    expected, result = expected_and_right(1000)
    assert expected.error(result) < 1e-5
    result[row] = value
    assert expected.error(result) > 1


@pytest.mark.parametrize(("tokens", "error"), [(2, 0), (1, 1)])
def test_a_row_whose_routing_ties_counts_only_if_no_other_does(tokens, error):
    expected, result = expected_and_right(tokens, tied_rows=[0])
    result[0] = 0
    assert expected.error(result) == pytest.approx(error, abs=1e-5)


@pytest.mark.gpu
def test_a_graph_gives_the_output_of_the_last_inputs():
    calls = [Inputs(*torch.randn(2, 2048, 2048, device="cuda")) for _ in range(4)]
    timing = time_in_graph(torch.mul, calls)
    assert torch.equal(timing.output, calls[-1].x * calls[-1].logits)
    assert timing.microseconds > 0
