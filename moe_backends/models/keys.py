"""The keys of config.json that describe a MoE layer, in every spelling."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeFloat,
)

from moe_backends.config import Activation, FloatType, Scoring

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "relu2": "relu2",
    "situ": "situ",
}


def _one_number(value: object) -> object:
    """Some families list a value for each layer."""
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def spelt(*keys: str, default: object = ...) -> Any:
    """A field read from the first of these keys that the file has."""
    return Field(default, validation_alias=AliasChoices(*keys))


# Far above any published model, so that a larger number is a mistake.
Count = Annotated[int, Field(gt=0, le=2**16), BeforeValidator(_one_number)]
Size = Annotated[int, Field(gt=0, le=2**18), BeforeValidator(_one_number)]


class LayerKeys(BaseModel):
    num_experts: Count = spelt(*EXPERT_COUNT_KEYS)
    top_k: Count = spelt(
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    )
    hidden_size: Size
    latent_size: Size | None = spelt("moe_latent_size", "routed_expert_hidden_size", default=None)
    """Where experts work on a projection of the hidden state."""
    intermediate_size: Size = spelt(
        "moe_intermediate_size", "expert_intermediate_size", "intermediate_size"
    )
    dtype: FloatType = spelt("dtype", "torch_dtype", default="bfloat16")
    activation: str = spelt("mlp_hidden_act", "hidden_activation", "hidden_act", default="silu")
    swiglu_limit: NonNegativeFloat = 0.0
    swiglu_alpha: FiniteFloat = 1.0
    swiglu_beta: FiniteFloat = 0.0
    situ_beta: NonNegativeFloat = spelt("activation_situ_beta", default=0.0)
    situ_linear_beta: NonNegativeFloat = spelt("activation_situ_linear_beta", default=0.0)
    router_weight_on_input: bool = spelt("moe_apply_router_weight_on_input", default=False)

    scoring: Scoring = spelt(
        "scoring_func",
        "score_func",
        "score_function",
        "moe_router_activation",
        "moe_router_activation_func",
        default="softmax",
    )
    renormalize: bool = spelt(
        "norm_topk_prob", "moe_renormalize", "norm_expert_weight", "route_norm", default=True
    )
    correction_bias: bool = spelt(
        "use_routing_bias",
        "use_expert_bias",
        "use_moe_router_bias",
        "moe_router_enable_expert_bias",
        default=False,
    )
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] | None = None
    num_groups: Count = spelt("n_group", "num_expert_group", default=1)
    top_groups: Count = spelt("topk_group", default=1)
    scale: FiniteFloat = spelt(
        "routed_scaling_factor",
        "router_scaling_factor",
        "moe_router_scaling_factor",
        "route_scale",
        default=1.0,
    )
