"""The layers and backends that the tests in tests/backends run on.

Each pair of a shape and a backend compiles its own kernels, so one shape has several oddities.
"""

from functools import partial
from typing import NamedTuple

import pytest

from moe_backends import MoEConfig, Routing
from moe_backends.formats import FORMATS


def _shape(experts, top_k, hidden, intermediate, routing=None, **options):
    return MoEConfig(
        num_experts=experts,
        top_k=top_k,
        hidden_size=hidden,
        intermediate_size=intermediate,
        routing=Routing(**routing or {}),
        **options,
    )


_RAW_SIGMOID = {"scoring": "sigmoid", "renormalize": False}
_BIASED_SIGMOID = {"scoring": "sigmoid", "correction_bias": True}
_BIASED_SOFTPLUS = {"scoring": "sqrtsoftplus", "correction_bias": True, "scale": 1.5}
_GROUPED_SOFTMAX = {"renormalize": False, "num_groups": 8, "top_groups": 3, "scale": 16}
_GROUPED_SIGMOID = _BIASED_SIGMOID | {"num_groups": 8, "top_groups": 4, "scale": 2.5}

SHAPES = {
    "common": _shape(60, 6, 512, 192),
    "one_expert": _shape(1, 1, 2880, 2880),
    "top_one": _shape(16, 1, 144, 256, _RAW_SIGMOID),
    "all_of_8": _shape(8, 8, 2688, 1856, _RAW_SIGMOID, dtype="float16", scale_block=64),
    "all_of_32": _shape(32, 32, 2880, 96, {"scoring": "sigmoid"}, scale_block=32),
    "experts_160": _shape(160, 10, 272, 176, _GROUPED_SOFTMAX),
    "experts_384": _shape(384, 22, 256, 704, _BIASED_SOFTPLUS, scale_block=64),
    "experts_1024": _shape(1024, 8, 128, 128, _GROUPED_SIGMOID),
    "one_rank": _shape(5, 4, 256, 384, {"correction_bias": True}, num_global_experts=16),
    "narrow": _shape(48, 9, 2560, 128),
    "vast_weights": _shape(1024, 4, 2048, 640, _BIASED_SIGMOID),
}
ORDINARY_SHAPES = [name for name in SHAPES if name != "vast_weights"]

OPTIONS = {
    "gpt_oss": _shape(
        12, 4, 288, 224, bias=True, swiglu_limit=1.5, swiglu_alpha=1.702, swiglu_beta=1
    ),
    "situ": _shape(
        12, 4, 384, 128, dtype="float16", activation="situ", situ_beta=2, situ_linear_beta=3
    ),
    "geglu": _shape(12, 1, 256, 160, _RAW_SIGMOID, activation="geglu", router_weight_on_input=True),
    "geglu_tanh": _shape(12, 4, 256, 128, activation="geglu_tanh", swiglu_limit=2),
    "relu2": _shape(12, 4, 256, 416, activation="relu2", bias=True),
    "weighted_input": _shape(12, 3, 2560, 128, bias=True, router_weight_on_input=True),
}
_int4 = partial(_shape, 12, 4, quant="int4")
INT4_OPTIONS = {
    "awq": _int4(1360, 1104, zero_points=True, scale_dtype="float16"),
    "groups_of_64": _int4(2880, 192, group_size=64, zero_points=True, dtype="float16"),
    "groups_of_128": _int4(2688, 704, group_size=128, scale_dtype="float32"),
}
ROTATED = {"rotated": _shape(12, 4, 272, 176, quant="nvfp4", hadamard=True)}
INVARIANT = {
    "invariant": _shape(60, 6, 1024, 256, batch_invariant=True),
    "invariant_narrow": _shape(48, 9, 2560, 128, batch_invariant=True, scale_block=64),
}
SHAPES |= OPTIONS | INT4_OPTIONS


class Target(NamedTuple):
    backend: str
    quant: str
    device: str = "cuda"


GROUPED = [
    Target("cutlass", "none"),
    Target("cutlass", "fp8_block"),
    Target("deepgemm", "fp8_block"),
]
DENSE = [Target("densegemm", "none"), Target("densegemm", "fp8_block")]
CPU = [Target("reference", quant, "cpu") for quant in FORMATS]
GPU_REFERENCE = [Target("reference", "fp8_block")]
TARGETS = GROUPED + DENSE + CPU
"""Enough for what does not depend on the format."""

_FP8, _FOUR_BITS = ("fp8_channel", "fp8_tensor"), ("mxfp4", "nvfp4", "int4")
MORE_GROUPED = [Target("cutlass", quant) for quant in _FP8 + _FOUR_BITS]
MORE_GROUPED += [Target("deepgemm", quant) for quant in _FP8]
MORE_DENSE = [Target("densegemm", quant) for quant in _FP8 + _FOUR_BITS]
EVERY_KERNEL = GROUPED + MORE_GROUPED + DENSE + MORE_DENSE
EVERY_FORMAT = EVERY_KERNEL + CPU


def config_of(shape, target):
    """The shape in the target's format, and narrow on the CPU."""
    config = (SHAPES | ROTATED | INVARIANT)[shape]
    changes = {"quant": target.quant}
    if target.quant != "fp8_block":
        changes["scale_block"] = 128
    if target.device == "cpu":
        changes |= {"hidden_size": 48, "intermediate_size": 16, "scale_block": 32}
    return config.model_copy(update=changes)


def on(*shapes, targets=TARGETS, worker=""):
    """Gives a test the `case` and `new_case` of each shape and target.

    The tests of one pair go to one xdist worker, which alone compiles its kernels. `worker`
    sends a test that compiles others elsewhere.
    """
    params = []
    for shape in shapes:
        for target in targets:
            name = "-".join([shape, *target])
            # All of the largest weights at once would not fit one GPU.
            group = f"{shape}-{len(params) % 4}" if shape == "vast_weights" else name + worker
            marks = [pytest.mark.xdist_group(group)]
            marks += [pytest.mark.gpu] if target.device == "cuda" else []
            params.append(pytest.param((shape, target), id=name, marks=marks))
    return pytest.mark.parametrize("shape_and_target", params)
