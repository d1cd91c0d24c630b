"""INT4 weights, from compressed-tensors, GPTQ and AWQ."""

import math
from typing import Any

import torch
from pydantic import ValidationError
from vllm.config import get_current_vllm_config

from moe_backends.errors import UnsupportedError
from moe_backends.formats import layouts
from moe_backends.models.errors import ModelError
from moe_backends.models.quantization import Quantization, WeightFormat
from moe_backends.vllm_plugin.methods.base import PROJECTIONS, Fields, ServedMethod, Stored


class _Int4(ServedMethod):
    def scale_dtype(self) -> torch.dtype:
        """Of the checkpoint's scales. GPTQ and AWQ write float16 whatever the model's type."""
        return torch.float16

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)  # type: ignore[safe-super]
        # vLLM would round the scales to the type in which the model runs.
        for projection in PROJECTIONS:
            scales = getattr(layer, f"{projection}_{self.stored()['_scale'].name}")
            scales.data = scales.data.to(self.scale_dtype())

    def _fields(self, group_size: int, zero_points: bool) -> Fields:
        self.check_whole_groups(group_size)
        fields: Fields = {"quant": "int4", "group_size": group_size, "zero_points": zero_points}
        if self.scale_dtype() is not self.moe.in_dtype:
            fields["scale_dtype"] = str(self.scale_dtype()).removeprefix("torch.")
        return fields


class CompressedInt4(_Int4):
    holds_biases = True
    weight_quant: Any

    def weight_format(self) -> Fields:
        scheme = self.weight_quant
        if scheme.type != "int" or scheme.num_bits != 4:
            raise UnsupportedError(f"{scheme.type}{scheme.num_bits} weights are not implemented")
        return self._fields(scheme.group_size, not scheme.symmetric)

    def scale_dtype(self) -> torch.dtype:
        model = get_current_vllm_config().model_config
        stated = model.hf_config.dtype if model else None
        return stated if isinstance(stated, torch.dtype) else self.moe.in_dtype

    def stored(self) -> dict[str, Stored]:
        return super().stored() | {
            "": Stored("weight_packed"),
            "_zero": Stored("weight_zero_point", layouts.compressed_zero_points),
        }


def _read(config: Any, **known: object) -> WeightFormat:
    """vLLM passes over entries that change the packing, so our own reader judges them too."""
    entries = config.full_config | {"bits": config.weight_bits, "group_size": config.group_size}
    try:
        found = Quantization.model_validate(entries | known).weight_format()
    except (ModelError, ValidationError) as error:
        raise UnsupportedError(str(error)) from error
    if found.quant != "int4":
        raise UnsupportedError(f"the checkpoint's config gives its experts as {found.quant}")
    return found


class Gptq(_Int4):
    """vLLM gives this method only symmetric checkpoints, so their zero points are not read."""

    holds_biases = True
    quant_config: Any

    def weight_format(self) -> Fields:
        found = _read(self.quant_config, quant_method="gptq")
        return self._fields(found.group_size, zero_points=False)

    def stored(self) -> dict[str, Stored]:
        return {
            "": Stored("qweight", layouts.gptq_codes),
            "_scale": Stored("scales", layouts.by_output),
        }

    def process_weights_after_loading(self, layer: Any) -> None:
        # GPTQ's tools write biases of zero for a model that has none, and vLLM loads them.
        loaded = layer._loaded_expert_biases
        if not self.moe.has_bias and any(getattr(layer, name).any() for name in loaded):
            raise UnsupportedError(
                f"the checkpoint has biases for {layer.layer_name}, but the model has none: "
                "serve it without moe-backends"
            )
        super().process_weights_after_loading(layer)


class Awq(_Int4):
    quant_config: Any

    def weight_format(self) -> Fields:
        config = self.quant_config
        found = _read(config, quant_method="awq", zero_point=config.zero_point)
        return self._fields(found.group_size, zero_points=True)

    def stored(self) -> dict[str, Stored]:
        return {
            "": Stored("qweight", layouts.awq_codes),
            "_scale": Stored("scales", layouts.by_output),
            "_zero": Stored("qzeros", layouts.awq_zero_points),
        }


class Wna16(_Int4):
    """GPTQ or AWQ, where Marlin refuses the shape. vLLM transposes the tensors as they load."""

    quant_config: Any

    def weight_format(self) -> Fields:
        found = _read(self.quant_config)
        if found.packing == "gptq_v2" and found.zero_points:
            raise UnsupportedError("vLLM loads the zero points of gptq_v2 as those of version 1")
        # It also repeats each scale over groups so small that none spans two ranks.
        sizes = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        return self._fields(math.gcd(found.group_size, *sizes), found.zero_points)

    def stored(self) -> dict[str, Stored]:
        return {
            "": Stored("qweight"),
            "_scale": Stored("scales"),
            "_zero": Stored("qzeros", layouts.compressed_zero_points),
        }
