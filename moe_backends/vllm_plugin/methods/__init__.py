"""vLLM's quantization methods create and load the weights; our subclasses of them run them."""

from functools import cache

from moe_backends.errors import UnsupportedError
from moe_backends.vllm_plugin.methods import fp8, int4, mxfp4, nvfp4
from moe_backends.vllm_plugin.methods.base import ServedMethod, Unquantized

# By name, so that only the modules which a model needs are imported.
METHODS: dict[str, type] = {
    "UnquantizedFusedMoEMethod": Unquantized,
    "Fp8MoEMethod": fp8.Fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": fp8.CompressedFp8,
    "ModelOptFp8MoEMethod": fp8.ModelOptFp8,
    "Fp8PerBlockOnlineMoEMethod": fp8.OnlineFp8,
    "Fp8PerTensorOnlineMoEMethod": fp8.OnlineFp8,
    "Fp8PtpcOnlineMoEMethod": fp8.OnlineFp8,
    "Mxfp4MoEMethod": mxfp4.Mxfp4,
    "MarlinMxfp4MoEMethod": mxfp4.Mxfp4,
    "GptOssMxfp4MoEMethod": mxfp4.GptOssMxfp4,
    "PackedMxfp4MoEMethod": mxfp4.PackedMxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": mxfp4.PackedMxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": mxfp4.PackedMxfp4,
    "CompressedTensorsWNA16MoEMethod": int4.CompressedInt4,
    "AutoGPTQMoEMethod": int4.Gptq,
    "AutoAWQMoEMethod": int4.Awq,
    "MoeWNA16Method": int4.Wna16,
    "ModelOptNvFp4FusedMoE": nvfp4.ModelOptNvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": nvfp4.CompressedNvfp4,
}


@cache
def subclass_of(stock: type) -> type[ServedMethod]:
    """Ours, under the stock class's name, because vLLM's weight loaders branch on that name."""
    # A subclass, or another package's namesake, may store other tensors.
    if stock.__name__ not in METHODS or not stock.__module__.startswith("vllm."):
        raise UnsupportedError(f"the format of {stock.__name__} is not implemented")
    ours = METHODS[stock.__name__]
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__})
