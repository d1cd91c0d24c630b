"""What a MoE layer is: its sizes, its weight format and how it routes."""

from os import PathLike
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from moe_backends.hadamard import ROTATED

QuantMode = Literal["none", "fp8_block", "fp8_channel", "fp8_tensor", "mxfp4", "nvfp4", "int4"]
Activation = Literal["swiglu", "geglu", "geglu_tanh", "relu2", "situ"]
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
FloatType = Literal["bfloat16", "float16", "float32"]
_SoftLimit = Annotated[FiniteFloat, Field(gt=0)]

FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
_OPTIONS_OF = {
    ("activation", "swiglu"): ("swiglu_alpha", "swiglu_beta"),
    ("activation", "situ"): ("situ_beta", "situ_linear_beta"),
    ("quant", "int4"): ("group_size", "zero_points", "scale_dtype"),
    ("quant", "nvfp4"): ("hadamard",),
}


class Routing(BaseModel):
    """How `forward_logits` turns router logits into expert ids and weights.

    Experts are ranked by score plus correction bias, and ties go to the lower id. The weights
    are the chosen scores without the bias, renormalized if asked, times `scale`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    scoring: Scoring = "softmax"
    renormalize: bool = True
    correction_bias: bool = False
    num_groups: PositiveInt = 1
    """A group's merit is its best score or, with a correction bias, its best two summed."""
    top_groups: PositiveInt = 1
    scale: float = 1.0


class MoEConfig(BaseModel):
    """One rank's share of a MoE layer."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    num_experts: PositiveInt
    """The experts whose weights this layer holds."""
    top_k: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    quant: QuantMode = "none"
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    """Of the input, the output and unquantized weights."""
    scale_block: Literal[32, 64, 128] = 128
    """The side of the square of `fp8_block` weights that one scale covers."""
    group_size: Literal[32, 64, 128] = 32
    """The `int4` weights of a row that one scale covers."""
    zero_points: bool = False
    """Whether each group of `int4` weights stores its zero point."""
    scale_dtype: FloatType | None = None
    """Of `int4` scales, where it is not `dtype`."""
    hadamard: bool = False
    """Whether every 16 `nvfp4` weights of a row are stored rotated. Activations then are too."""
    activation: Activation = "swiglu"
    swiglu_limit: PositiveFloat | None = None
    """Clamps the gate from above, and the up projection on both sides."""
    swiglu_alpha: FiniteFloat = 1.0
    swiglu_beta: FiniteFloat = 0.0
    """`swiglu` is gate * sigmoid(alpha * gate) * (up + beta). gpt-oss has 1.702 and 1."""
    situ_beta: _SoftLimit = 1.0
    """`situ` is beta * tanh(gate / beta) * sigmoid(gate) * up."""
    situ_linear_beta: _SoftLimit | None = None
    """With it, `situ` bounds the up projection by a tanh in the same way."""
    bias: bool = False
    router_weight_on_input: bool = False
    batch_invariant: bool = False
    """Whether a token's output must have the same bits, whatever else is in its batch."""
    routing: Routing = Routing()
    num_global_experts: PositiveInt | None = None
    """Under expert parallelism, the experts that ids and logits range over."""

    @classmethod
    def from_pretrained(
        cls, folder_or_hub_name: str | PathLike[str], tp_size: int = 1
    ) -> "MoEConfig":
        """The layer of a model folder, config.json, hub name or bundled name. Reads no weights."""
        from moe_backends.models.description import read_config, shard
        from moe_backends.models.files import ModelFiles

        return shard(read_config(ModelFiles(folder_or_hub_name)), tp_size)

    @property
    def routed_experts(self) -> int:
        """The experts that ids and logits range over."""
        return self.num_global_experts or self.num_experts

    @property
    def gated(self) -> bool:
        """Whether w13 holds a gate projection before the up projection."""
        return self.activation != "relu2"

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.swiglu_limit is not None and not self.gated:
            raise ValueError(f"swiglu_limit needs a gated activation, not {self.activation}")
        if self.routed_experts < self.num_experts:
            raise ValueError(
                f"num_global_experts {self.routed_experts} is below num_experts {self.num_experts}"
            )
        return self

    @model_validator(mode="after")
    def _check_no_option_is_ignored(self) -> Self:
        for (field, needed), options in _OPTIONS_OF.items():
            for option in options:
                is_set = getattr(self, option) != MoEConfig.model_fields[option].default
                if is_set and (found := getattr(self, field)) != needed:
                    raise ValueError(f"{option} needs the {field} {needed}, not {found}")
        if self.swiglu_limit is not None and self.activation == "situ":
            raise ValueError("situ has bounds of its own, and takes no swiglu_limit")
        if self.hadamard and (self.hidden_size % ROTATED or self.intermediate_size % ROTATED):
            raise ValueError(f"hadamard needs sizes that are multiples of {ROTATED}")
        return self

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        experts, routing = self.routed_experts, self.routing
        if experts % routing.num_groups:
            raise ValueError(f"{routing.num_groups} groups do not divide {experts} experts")
        if routing.top_groups > routing.num_groups:
            raise ValueError(f"top_groups {routing.top_groups} is above {routing.num_groups}")
        choices = experts // routing.num_groups * routing.top_groups
        if self.top_k > choices:
            raise ValueError(f"top_k {self.top_k} is above the {choices} experts to choose from")
        return self
