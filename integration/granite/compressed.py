"""Quantizes a matrix with compressed-tensors, which also says what the result stands for."""

from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor

_FP8, _FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}


def _scheme(
    format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None
) -> QuantizationScheme:
    entries = {"format": format, "weights": weights, "input_activations": inputs}
    return QuantizationScheme.model_validate({"targets": ["Linear"]} | entries)


SCHEMES = {
    "fp8_channel": _scheme(
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
    "fp8_tensor": _scheme(
        "float-quantized", _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}
    ),
    "mxfp4": _scheme("mxfp4-pack-quantized", _FP4 | {"group_size": 32, "scale_dtype": torch.uint8}),
    "int4": _scheme("pack-quantized", {"num_bits": 4, "group_size": 32}),
    "nvfp4": _scheme(
        "nvfp4-pack-quantized",
        _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
}
# Not calibrated. Only the baseline reads it, and e4m3 then spans 0.001 to 224.
_INPUT_SCALE = 0.5


def quantization_config(quant: str) -> dict[str, Any]:
    """Attention stays in BF16, so that its error does not hide that of the experts."""
    scheme = SCHEMES[quant]
    return {
        "quant_method": "compressed-tensors",
        "format": scheme.format,
        "config_groups": {"experts": scheme.model_dump(mode="json")},
        "ignore": ["lm_head", r"re:.*self_attn\..*", r"re:.*router\..*"],
    }


def compress(quant: str, matrix: Tensor, peak: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The stored tensors and their values in float32. `peak` sets NVFP4's global scale."""
    scheme = SCHEMES[quant]
    weights = scheme.weights
    state = {"weight": matrix if quant == "int4" else matrix.float()}
    rows, columns = matrix.shape
    shape = (1, 1, -1) if quant == "fp8_tensor" else (rows, -1, weights.group_size or columns)
    groups, overall = state["weight"].view(shape), None
    if quant == "nvfp4":
        overall = state["weight_global_scale"] = generate_gparam(-peak.float(), peak.float())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), weights, overall)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    if quant == "fp8_tensor":
        stored["input_scale"] = torch.tensor([_INPUT_SCALE])
    if quant == "int4":
        wide = stored | {"weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(wide, scheme)["weight"]
    # Its decompressor for FP4 would round the values to bfloat16.
    return stored, fake_quantize(state["weight"], scale, zero, weights, global_scale=overall)
