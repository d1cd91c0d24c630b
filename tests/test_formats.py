import math

import pytest
import torch

from moe_backends import Routing, UnsupportedError, Weights
from moe_backends.formats import FORMATS, base, get_format, layouts, nibbles, relative_error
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


@pytest.mark.parametrize(
    ("options", "rounding"),
    [
        ({"quant": "none"}, 2**-9),
        ({"quant": "fp8_block"}, 2**-5),
        ({"quant": "fp8_channel"}, 2**-5),
        ({"quant": "fp8_tensor"}, 2**-5),
        ({"quant": "mxfp4"}, 0.125),
        ({"quant": "nvfp4"}, 0.1),
        ({"quant": "int4"}, 0.1),
        ({"quant": "int4", "group_size": 64, "zero_points": True, "scale_dtype": "float32"}, 0.1),
    ],
    ids=str,
)
def test_quantize_round_trip_in_several_chunks(options, rounding, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_ELEMENTS", 3 * 96 * 80)
    config, weight_format = RAGGED.model_copy(update=options), get_format(options["quant"])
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


@pytest.mark.parametrize(
    ("options", "columns", "others"),
    [
        ({"quant": "fp8_channel"}, 80, {"w13_scale": (96, 1)}),
        ({"quant": "fp8_tensor"}, 80, {"w13_scale": (2, 1)}),
        ({"quant": "mxfp4"}, 40, {"w13_scale": (96, 3)}),
        ({"quant": "nvfp4"}, 40, {"w13_scale": (96, 5), "w13_global_scale": (2, 1)}),
        ({"quant": "int4", "group_size": 64}, 40, {"w13_scale": (96, 2)}),
        ({"quant": "int4", "zero_points": True}, 40, {"w13_scale": (96, 3), "w13_zero": (96, 3)}),
    ],
    ids=str,
)
def test_the_tensors_of_an_expert(options, columns, others):
    specs = get_format(options["quant"]).tensors(RAGGED.model_copy(update=options))
    shapes = {name: spec.shape[1:] for name, spec in specs.items() if name.startswith("w13")}
    assert shapes == {"w13": (96, columns)} | others


def test_fp4_rounds_to_the_nearest_value_and_ties_to_even():
    values = torch.tensor([0.2, 0.25, 0.3, 0.75, 1.25, 1.75, 2.4, 2.5, 3.5, 4.9, 5, 5.1, 99])
    nearest = torch.tensor([0, 0, 0.5, 1, 1, 2, 2, 2, 4, 4, 4, 6, 6])
    for sign in 1, -1:
        packed = nibbles.pack(nibbles.to_e2m1(sign * values))
        assert torch.equal(nibbles.from_e2m1(nibbles.unpack(packed, len(values))), sign * nearest)


@pytest.mark.parametrize(
    "convert",
    [
        layouts.gptq_codes,
        layouts.awq_codes,
        layouts.gptq_zero_points,
        layouts.awq_zero_points,
        layouts.compressed_zero_points,
    ],
)
@pytest.mark.parametrize("shape", [(3, 4, 6), (3, 2, 1)])
def test_a_stack_of_experts_converts_as_each_would_alone(convert, shape):
    stack = torch.randint(2**31, shape, dtype=torch.int32) & 0x77777777
    assert convert(stack).is_contiguous()
    assert torch.equal(convert(stack), torch.stack([convert(expert) for expert in stack]))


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
    assert {each.error_limit() for name, each in FORMATS.items() if name != "none"} == {0.012}
    assert FP8.error_limit(quantizes_activations=True) == 0.055


def test_relative_error_never_hides_a_nan():
    ones, zeros = torch.ones(4), torch.zeros(4)
    assert relative_error(1.5 * ones, ones) == 0.5
    assert relative_error(zeros, zeros) == 0
    assert relative_error(ones, zeros) == relative_error(ones * math.nan, ones) == math.inf
