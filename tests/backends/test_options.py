"""Activations, biases, the router weight on the input, and the kinds of INT4."""

import pytest
import torch

from moe_backends import resolve
from tests.support.shapes import (
    DENSE,
    GROUPED,
    INT4_OPTIONS,
    OPTIONS,
    SHAPES,
    Target,
    on,
)

# Each plan, and at 800 tokens experts that just outgrow two tiles.
TOKENS = (1, 4, 8, 40, 200, 800, 3000, 4500)
ACTIVATIONS = [name for name in OPTIONS if name != "weighted_input"]
MORE_WEIGHTED = [Target("cutlass", quant) for quant in ("fp8_tensor", "int4")]
MORE_WEIGHTED += [Target("deepgemm", quant) for quant in ("fp8_channel", "fp8_tensor")]


def both(quant):
    return [Target("cutlass", quant), Target("densegemm", quant)]


def check(case):
    case.check(case.inputs, *TOKENS)
    case.check_logits(case.logit_inputs, 3, 200, 800)


@on(*ACTIVATIONS, targets=GROUPED + DENSE)
def test_each_activation(case):
    check(case)


@on("gpt_oss", "geglu", "relu2", targets=[*both("mxfp4"), *both("nvfp4"), *both("fp8_channel")])
def test_biases_and_router_weights_come_after_a_formats_own_factors(case):
    check(case)


@on("gpt_oss", "geglu", targets=[Target("densegemm", "fp8_tensor"), Target("densegemm", "int4")])
def test_biases_and_router_weights_in_the_other_dense_formats(case):
    check(case)


@on("gpt_oss", targets=[*GROUPED, *DENSE, *both("mxfp4"), *both("nvfp4"), *both("fp8_channel")])
def test_a_slot_that_names_no_expert_adds_no_bias(case):
    def with_strays(tokens):
        x, ids, shares = case.inputs(tokens)
        lost = (case.randn(*ids.shape) > 0.3) | (case.randn(tokens, 1) > 0.8)
        return x, ids.masked_fill(lost, -1), shares

    case.check(with_strays, 1, 8, 200, 3000)


@on("weighted_input", targets=[*GROUPED, *MORE_WEIGHTED])
def test_each_slot_has_its_own_weighted_input(case):
    def with_repeats(tokens):
        x, ids, shares = case.inputs(tokens)
        ids[:, -1] = ids[:, 0]
        return x, ids, shares

    check(case)
    case.check(with_repeats, 5, 200)


def test_densegemm_leaves_weighted_inputs_of_several_slots_to_others(no_override):
    resolution = resolve(SHAPES["weighted_input"], "densegemm", sm=90)
    assert "top_k of 1" in resolution.rejections["densegemm"]
    assert resolution.backend_for(1).name == "cutlass"


@on(*INT4_OPTIONS, targets=both("int4"))
def test_kinds_of_int4(case):
    check(case)


@on("rotated", targets=[Target("cutlass", "nvfp4"), Target("reference", "nvfp4", "cpu")])
def test_activations_are_rotated_like_the_weights(case):
    check(case)


@pytest.mark.parametrize("shift", [-40, 40])
@on("common", targets=both("mxfp4"))
def test_mxfp4_scales_far_from_one(case, shift):
    scales = case.layer.w2_scale
    scales.copy_((scales.int() + shift).to(torch.uint8))
    case.check(case.inputs, 1, 32, 700)
