"""Weight formats, one to a file: their tensors, and the exact values that those stand for."""

from moe_backends.errors import UnsupportedError
from moe_backends.formats.base import Format, activation_dtype, relative_error
from moe_backends.formats.fp8_block import Fp8Block
from moe_backends.formats.fp8_channel import Fp8Channel
from moe_backends.formats.fp8_tensor import Fp8Tensor
from moe_backends.formats.int4 import Int4
from moe_backends.formats.mxfp4 import Mxfp4
from moe_backends.formats.none import Unquantized
from moe_backends.formats.nvfp4 import Nvfp4
from moe_backends.formats.spec import TensorSpec

__all__ = ["FORMATS", "Format", "TensorSpec", "activation_dtype", "get_format", "relative_error"]

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (Unquantized(), Fp8Block(), Fp8Channel(), Fp8Tensor(), Mxfp4(), Nvfp4(), Int4())
}


def get_format(quant: str) -> Format:
    """The format of a quant mode."""
    if quant not in FORMATS:
        raise UnsupportedError(f"no format for {quant!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[quant]
