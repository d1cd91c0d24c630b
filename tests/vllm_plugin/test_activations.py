"""Each activation means to us what it means in vLLM's own torch code."""

from types import SimpleNamespace

import pytest
from vllm.model_executor.layers import activation as theirs

from moe_backends.formats import get_format, relative_error
from tests.vllm_plugin.checkpoints import BF16_FAMILY, FAMILIES, SIZES, Checkpoint
from tests.vllm_plugin.engine import batch, engine_config, top_k_then_sigmoid

UNGATED = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}


def native(operator, **attributes):
    """Without its constructor, which looks for CUDA operators."""
    return lambda both: operator.forward_native(SimpleNamespace(**attributes), both)


def clamped(limit, alpha=1.0, beta=0.0):
    return native(theirs.SiluAndMulWithClamp, swiglu_limit=limit, alpha=alpha, beta=beta)


RELU2 = native(theirs.ReLUSquaredActivation)
OTHER_CONSTANTS = {"swiglu_limit": 2.0, "swiglu_alpha": 3.0, "swiglu_beta": 0.5}
ACTIVATIONS = {
    "clamp": ({"swiglu_limit": 1.5}, clamped(1.5)),
    "alpha_beta": (OTHER_CONSTANTS, clamped(2.0, 3.0, 0.5)),
    "gpt_oss": ({"activation": "swigluoai"}, native(theirs.SwigluOAIAndMul, alpha=1.702, limit=7)),
    "gpt_oss_other_alpha": (
        {"activation": "swigluoai", "swiglu_alpha": 0.5},
        native(theirs.SwigluOAIAndMul, alpha=0.5, limit=7),
    ),
    "gpt_oss_in_halves": (
        {"activation": "swigluoai_uninterleave"} | OTHER_CONSTANTS,
        clamped(2.0, 3.0, 0.5),
    ),
    "situ": (
        {"activation": "situ", "activation_situ_beta": 1.5},
        native(theirs.SituAndMul, beta=1.5, linear_beta=None),
    ),
    "situ_bounded": (
        {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 2.0},
        native(theirs.SituAndMul, beta=4.0, linear_beta=2.0),
    ),
    "geglu": ({"activation": "gelu"}, native(theirs.GeluAndMul, approximate="none")),
    "geglu_tanh": ({"activation": "gelu_tanh"}, native(theirs.GeluAndMul, approximate="tanh")),
}


def assert_right(family, options, activation):
    checkpoint = Checkpoint(family, gated=options is not UNGATED)
    layer = checkpoint.served_by(family.build(**options))
    x, logits = batch(24, SIZES)
    shares, ids = top_k_then_sigmoid(x, logits, SIZES.top_k, False)
    expected = checkpoint.exact(x, ids, shares, activation)
    assert relative_error(layer(x, logits), expected) < get_format("none").ERROR_LIMIT


@pytest.mark.parametrize(("options", "activation"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gated(options, activation):
    assert_right(BF16_FAMILY, options, activation)


@pytest.mark.parametrize("name", ["compressed_fp8_channel", "compressed_int4_zeros", "awq", "gptq"])
def test_rows_that_alternate_take_their_scales_with_them(name):
    assert_right(FAMILIES[name], *ACTIVATIONS["gpt_oss"])


@pytest.mark.parametrize(
    "name", ["bf16", "modelopt_fp8", "modelopt_nvfp4", "compressed_int4_zeros", "compressed_mxfp4"]
)
def test_ungated(cuda_platform, name):
    assert_right(FAMILIES.get(name, BF16_FAMILY), UNGATED, RELU2)


def test_a_sharded_state_is_refused_only_where_rows_alternate():
    def build(**options):
        vllm_config = engine_config("moeb_reference")
        vllm_config.load_config.load_format = "sharded_state"
        return BF16_FAMILY.build(vllm_config, **options)

    assert build().is_ours
    with pytest.raises(ValueError, match="load the original checkpoint"):
        build(activation="swigluoai")
