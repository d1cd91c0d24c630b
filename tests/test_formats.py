import math

import pytest
import torch

from moe_backends import Routing, UnsupportedError, Weights
from moe_backends.formats import FORMATS, base, get_format, relative_error
from tests.support.fakes import small

FP8 = get_format("fp8_block")
RAGGED = small(quant="fp8_block", hidden_size=80, intermediate_size=48, scale_block=32)


def test_gate_and_up_each_start_a_row_of_blocks():
    shapes = {name: spec.shape for name, spec in FP8.tensors(RAGGED).items()}
    assert shapes == {
        "w13": (4, 96, 80),
        "w13_scale": (4, 4, 3),
        "w2": (4, 80, 48),
        "w2_scale": (4, 3, 2),
    }
    stored = FP8.random(RAGGED, "cpu")
    w13, w2 = FP8.dequantize(RAGGED, stored, 2)
    for row, block in {0: 0, 31: 0, 32: 1, 47: 1, 48: 2, 79: 2, 80: 3, 95: 3}.items():
        scales = stored["w13_scale"][2, block, torch.arange(80) // 32]
        assert torch.equal(w13[row], stored["w13"][2, row].float() * scales)
    assert w2[79, 47] == stored["w2"][2, 79, 47].float() * stored["w2_scale"][2, 2, 1]


@pytest.mark.parametrize(("quant", "rounding"), [("none", 2**-9), ("fp8_block", 2**-5)])
def test_quantize_round_trip_in_several_chunks(quant, rounding, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_ELEMENTS", 3 * 96 * 80)
    config, weight_format = RAGGED.model_copy(update={"quant": quant}), get_format(quant)
    torch.manual_seed(0)
    w13, w2 = torch.randn(4, 96, 80), torch.randn(4, 80, 48)
    w13[:, 48:] *= 1e-6
    w2[1] = 0
    weights = Weights(**weight_format.quantize(config, w13, w2))
    weight_format.check(config, weights)
    for expert in range(4):
        back13, back2 = weight_format.dequantize(config, weights, expert)
        pairs = [*zip(back13.chunk(2), w13[expert].chunk(2), strict=True), (back2, w2[expert])]
        assert max(relative_error(*pair) for pair in pairs) < rounding


def test_quantize_refuses_a_transposed_weight():
    with pytest.raises(ValueError, match=r"w2 is float32 \[4, 48, 80\].*\[4, 80, 48\]"):
        FP8.quantize(RAGGED, torch.zeros(4, 96, 80), torch.zeros(4, 48, 80))


@pytest.mark.parametrize("quant", FORMATS)
def test_random_weights_fill_every_tensor_and_follow_the_seed(quant):
    routing = Routing(correction_bias=True)
    config = small(quant=quant, hidden_size=256, bias=True, num_global_experts=7, routing=routing)
    weight_format = get_format(quant)
    first, again = (
        weight_format.random(config, "cpu", torch.Generator().manual_seed(1)) for _ in range(2)
    )
    weight_format.check(config, Weights(**first))
    assert all(torch.equal(first[name].float(), again[name].float()) for name in first)
    assert sorted(first["expert_map"].tolist()) == [-1, -1, -1, 0, 1, 2, 3]
    w13, _ = weight_format.dequantize(config, first, 0)
    assert 0.5 < w13.std() * math.sqrt(256) < 1.5


def test_random_scales_differ_and_are_no_powers_of_two():
    scales = FP8.random(RAGGED, "cpu", torch.Generator().manual_seed(0))["w13_scale"]
    assert len(scales.unique()) == scales.numel()
    assert (scales.frexp().mantissa != 0.5).all()


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(UnsupportedError, match="none, fp8_block"):
        get_format("fp8")


def test_error_limits():
    assert [get_format("none").error_limit(), FP8.error_limit()] == [0.006, 0.012]
    assert FP8.error_limit(quantizes_activations=True) == 0.055


def test_relative_error_never_hides_a_nan():
    ones, zeros = torch.ones(4), torch.zeros(4)
    assert relative_error(1.5 * ones, ones) == 0.5
    assert relative_error(zeros, zeros) == 0
    assert relative_error(ones, zeros) == relative_error(ones * math.nan, ones) == math.inf
