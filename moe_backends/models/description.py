"""Turns a model's config.json into the MoEConfig of its layers."""

import math
import warnings
from typing import Any

from pydantic import ValidationError

from moe_backends.config import MoEConfig, Routing
from moe_backends.models.errors import ModelError, one_line
from moe_backends.models.families import FAMILY_DEFAULTS, INEXPRESSIBLE, ONE_INTERMEDIATE_SIZE
from moe_backends.models.files import ModelFiles, read_json
from moe_backends.models.keys import ACTIVATIONS, EXPERT_COUNT_KEYS, LayerKeys
from moe_backends.models.quantization import Quantization, WeightFormat

_NESTED = ("thinker_config", "llm_config", "language_config", "text_config")
_SMALLEST_SCALE_BLOCK = 32


def read_config(files: ModelFiles) -> MoEConfig:
    """The whole layer, as the checkpoint stores it."""
    entries = _language_model(files.config())
    try:
        keys = _layer_keys(entries)
        return _config(keys, _weight_format(files, entries, keys))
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
    size, block = config.intermediate_size // tp_size, int(config.scale_block)
    if config.quant == "fp8_block" and size % block:
        # Like vLLM, repeat each scale over smaller blocks, none of which spans two ranks.
        finer = math.gcd(block, size, config.hidden_size)
        if finer >= _SMALLEST_SCALE_BLOCK:
            block = finer
        elif tp_size > 1:
            raise ModelError(
                f"{tp_size} ranks get an intermediate size of {size} each, which cuts the FP8 "
                f"blocks to under {_SMALLEST_SCALE_BLOCK}: use fewer ranks"
            )
    return config.model_copy(update={"intermediate_size": size, "scale_block": block})


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The entries that have a value, with a multimodal model's text part on top."""
    entries = {key: value for key, value in config.items() if value is not None}
    for key in _NESTED:
        if isinstance(config.get(key), dict):
            entries |= _language_model(config[key])
    return entries


def _layer_keys(entries: dict[str, Any]) -> LayerKeys:
    family = str(entries.get("model_type", "")).removesuffix("_text")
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


def _weight_format(files: ModelFiles, entries: dict[str, Any], keys: LayerKeys) -> WeightFormat:
    stated = entries.get("quantization_config") or entries.get("compression_config")
    if not stated and (path := files.find("hf_quant_config.json")):
        stated = read_json(path)
    if not stated:
        return WeightFormat("none")
    if isinstance(stated, dict):
        stated = stated.get("quantization", stated)
    return Quantization.model_validate(stated).weight_format(keys.expert_dtype)


def _config(keys: LayerKeys, weights: WeightFormat) -> MoEConfig:
    if keys.activation not in ACTIVATIONS:
        raise ModelError(
            f"the activation {keys.activation!r} is not supported, only {', '.join(ACTIVATIONS)}"
        )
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
        activation=ACTIVATIONS[keys.activation],
        swiglu_limit=keys.swiglu_limit or None,
        router_weight_on_input=keys.router_weight_on_input,
        routing=routing,
        **weights._asdict(),
    )
