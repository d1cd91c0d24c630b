"""Weight formats, one to a file: their tensors, and the exact values that those stand for."""

from moe_backends.errors import UnsupportedError
from moe_backends.formats.base import Format, activation_dtype, relative_error
from moe_backends.formats.fp8_block import Fp8Block
from moe_backends.formats.none import Unquantized
from moe_backends.formats.spec import TensorSpec

__all__ = ["FORMATS", "Format", "TensorSpec", "activation_dtype", "get_format", "relative_error"]

FORMATS: dict[str, Format] = {each.name: each for each in (Unquantized(), Fp8Block())}


def get_format(quant: str) -> Format:
    """The format of a quant mode."""
    if quant not in FORMATS:
        raise UnsupportedError(f"no format for {quant!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[quant]
