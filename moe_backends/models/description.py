"""Turns a model's config.json into the MoEConfig of its layers."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import ValidationError

from moe_backends.config import FP4_GROUP_SIZES, MoEConfig, Routing
from moe_backends.models.errors import ModelError, one_line
from moe_backends.models.families import (
    EXPERT_DTYPES,
    FAMILY_DEFAULTS,
    GPT_OSS_EXPERTS,
    INEXPRESSIBLE,
    ONE_INTERMEDIATE_SIZE,
)
from moe_backends.models.files import ModelFiles, read_json
from moe_backends.models.keys import ACTIVATIONS, EXPERT_COUNT_KEYS, LayerKeys
from moe_backends.models.quantization import Packing, Quantization, WeightFormat

_NESTED = ("thinker_config", "llm_config", "language_config", "text_config")
_SMALLEST_SCALE_BLOCK = 32
_BLOCK_FIELDS = {"fp8_block": "scale_block", "int4": "group_size"}


class Storage(NamedTuple):
    """What config.json says of the tensors in the files, beyond the layer that they make."""

    packing: Packing
    interleaved: bool
    """Whether gate and up rows alternate in a tensor that holds both."""


def read_config(files: ModelFiles) -> MoEConfig:
    """The whole layer, as the checkpoint stores it."""
    entries = language_model(files.config())
    with _naming(files):
        keys = _layer_keys(entries)
        return _config(keys, _weight_format(files, entries), family_of(entries) in GPT_OSS_EXPERTS)


def read_storage(files: ModelFiles) -> Storage:
    entries = language_model(files.config())
    with _naming(files):
        packing = _weight_format(files, entries).packing
    return Storage(packing, family_of(entries) in GPT_OSS_EXPERTS)


@contextmanager
def _naming(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ModelError(f"{files.name}: {one_line(error)}") from error
    except ModelError as error:
        raise ModelError(f"{files.name}: {error}") from error


def shard(config: MoEConfig, tp_size: int) -> MoEConfig:
    """One rank's share under tensor parallelism, which splits the intermediate size."""
    if tp_size < 1 or config.intermediate_size % tp_size:
        raise ModelError(
            f"{tp_size} ranks cannot share an intermediate size of {config.intermediate_size}"
        )
    size = config.intermediate_size // tp_size
    changes = {"intermediate_size": size}
    if tp_size > 1 and (group := FP4_GROUP_SIZES.get(config.quant)):
        # These groups have one size, so the first ranks take whole ones and the last gets less.
        changes["intermediate_size"] = min(size + -size % group, config.intermediate_size)
    if (field := _BLOCK_FIELDS.get(config.quant)) and size % getattr(config, field):
        # Like vLLM, repeat each scale over smaller blocks, none of which spans two ranks.
        finer = math.gcd(getattr(config, field), size, config.hidden_size)
        if finer >= _SMALLEST_SCALE_BLOCK:
            changes[field] = finer
        elif tp_size > 1:
            raise ModelError(
                f"{tp_size} ranks get an intermediate size of {size} each, which cuts the blocks "
                f"of {config.quant} to under {_SMALLEST_SCALE_BLOCK}: use fewer ranks"
            )
    return config.model_copy(update=changes)


def language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The entries that have a value, with a multimodal model's text part on top."""
    entries = {key: value for key, value in config.items() if value is not None}
    for key in _NESTED:
        if isinstance(config.get(key), dict):
            entries |= language_model(config[key])
    return entries


def family_of(entries: dict[str, Any]) -> str:
    return str(entries.get("model_type", "")).removesuffix("_text")


def stated_quantization(entries: dict[str, Any]) -> dict[str, Any]:
    stated = entries.get("quantization_config") or entries.get("compression_config") or {}
    if not isinstance(stated, dict):
        raise ModelError(f"quantization_config is {stated!r:.60}, expected a JSON object")
    return stated


def _layer_keys(entries: dict[str, Any]) -> LayerKeys:
    family = family_of(entries)
    if family in INEXPRESSIBLE:
        raise ModelError(f"{family} uses {INEXPRESSIBLE[family]}, which is not supported")
    if not any(entries.get(key) for key in EXPERT_COUNT_KEYS):
        raise ModelError(
            f"this is a dense model, or a key is missing: none of {', '.join(EXPERT_COUNT_KEYS)} "
            "gives it experts"
        )
    if family in FAMILY_DEFAULTS.keys() - ONE_INTERMEDIATE_SIZE:
        entries = {key: value for key, value in entries.items() if key != "intermediate_size"}
    keys = LayerKeys.model_validate(entries)
    if family and family not in FAMILY_DEFAULTS:
        warnings.warn(
            f"the model type {family} is not known, so routing that its config.json does not "
            "state is taken to be a renormalized softmax",
            stacklevel=2,
        )
    stated = keys.model_dump(exclude_unset=True)
    return keys.model_copy(update=FAMILY_DEFAULTS.get(family, {}) | stated)


def _weight_format(files: ModelFiles, entries: dict[str, Any]) -> WeightFormat:
    stated = stated_quantization(entries)
    if stated in ({}, {"quant_method": "modelopt"}) and (
        path := files.find("hf_quant_config.json")
    ):
        stated = read_json(path)
    if not stated and "expert_dtype" not in entries:
        return WeightFormat("none")
    quantization = Quantization.model_validate(stated.get("quantization", stated) or {})
    usual = EXPERT_DTYPES.get(family_of(entries), "")
    return quantization.weight_format(str(entries.get("expert_dtype", usual)))


def _activation(keys: LayerKeys) -> dict[str, Any]:
    # The name alone does not say which constants it takes; the family or the file must.
    name = "silu" if keys.activation == "swigluoai" and keys.swiglu_beta else keys.activation
    if name not in ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    fields = keys.model_dump(include={"swiglu_alpha", "swiglu_beta"})
    if name == "situ":
        fields["situ_beta"] = keys.situ_beta or 1.0
        fields["situ_linear_beta"] = keys.situ_linear_beta or None
    return fields | {"activation": ACTIVATIONS[name], "swiglu_limit": keys.swiglu_limit or None}


def _config(keys: LayerKeys, weights: WeightFormat, bias: bool) -> MoEConfig:
    grouped = keys.topk_method != "greedy"
    biased = keys.topk_method == "noaux_tc" if keys.topk_method else keys.correction_bias
    routing = Routing(
        scoring=keys.scoring,
        renormalize=keys.renormalize,
        correction_bias=biased,
        num_groups=keys.num_groups if grouped else 1,
        top_groups=keys.top_groups if grouped else 1,
        scale=keys.scale,
    )
    return MoEConfig(
        num_experts=keys.num_experts,
        top_k=keys.top_k,
        hidden_size=keys.latent_size or keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        dtype="float16" if keys.dtype == "float16" else "bfloat16",
        bias=bias,
        router_weight_on_input=keys.router_weight_on_input,
        routing=routing,
        **_activation(keys),
        **weights.fields(keys.dtype),
    )
