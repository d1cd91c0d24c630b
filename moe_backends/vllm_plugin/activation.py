"""What vLLM's activations are in a `MoEConfig`."""

from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moe_backends.models.families import FAMILY_DEFAULTS

ACTIVATIONS: dict[MoEActivation, dict[str, object]] = {
    MoEActivation.SILU: {"activation": "swiglu"},
    # vLLM's kernels have gpt-oss's constants built in, so the layer need not state them.
    MoEActivation.SWIGLUOAI: {"activation": "swiglu"} | FAMILY_DEFAULTS["gpt_oss"],
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: {"activation": "swiglu"},
    MoEActivation.SITU: {"activation": "situ"},
    MoEActivation.GELU: {"activation": "geglu"},
    MoEActivation.GELU_TANH: {"activation": "geglu_tanh"},
    MoEActivation.RELU2_NO_MUL: {"activation": "relu2"},
}


def activation_fields(moe: FusedMoEConfig) -> dict[str, object]:
    stated = {
        "swiglu_limit": moe.swiglu_limit,
        "swiglu_alpha": moe.swiglu_alpha,
        "swiglu_beta": moe.swiglu_beta,
        "situ_beta": moe.activation_situ_beta,
        "situ_linear_beta": moe.activation_situ_linear_beta,
    }
    return ACTIVATIONS[moe.activation] | {k: v for k, v in stated.items() if v is not None}


def is_interleaved(moe: FusedMoEConfig) -> bool:
    """Whether gate and up rows alternate in w13, which vLLM says through the activation."""
    return moe.activation is MoEActivation.SWIGLUOAI
