"""From the layouts of checkpoints to those of the formats. Nothing is quantized again.

A matrix has N outputs and K inputs, in G groups. Dimensions before its own, such as the experts,
pass through. Results are contiguous, and may share memory with the argument. Codes that are
already packed along K, as compressed-tensors and ModelOpt have them, need only `as_bytes`.
"""

import torch
from torch import Tensor

from moe_backends.errors import UnsupportedError
from moe_backends.formats.nibbles import as_bytes, unpack

_CODES_IN_INT32 = 8
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of each column: an int32 holds its four even columns and then its four odd ones."""


def gpt_oss_codes(blocks: Tensor) -> Tensor:
    """uint8 [N, G, 16] to [N, K/2]."""
    return blocks.flatten(-2).contiguous()


def deinterleave(stack: Tensor) -> Tensor:
    """[experts, 2I, ...] whose gate and up rows alternate, to the gate's rows and then the up's."""
    return stack.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()


def gptq_codes(qweight: Tensor) -> Tensor:
    """int32 [K/8, N] to uint8 [N, K/2]."""
    return as_bytes(qweight.mT)


def awq_codes(qweight: Tensor) -> Tensor:
    """int32 [K, N/8] to uint8 [N, K/2]."""
    *stack, inputs, words = qweight.shape
    pairs = as_bytes(qweight).unflatten(-1, (words, -1))
    codes = pairs.new_empty(*stack, words, _CODES_IN_INT32, inputs // 2)
    # One column of each eight at a time: unpacking all would take several times the memory.
    for column, place in enumerate(_AWQ_PLACES):
        holder, shift = pairs[..., place // 2].mT, 4 * (place % 2)
        target = codes[..., column, :]
        target.copy_(holder[..., ::2]).bitwise_right_shift_(shift).bitwise_and_(15)
        target.bitwise_or_((holder[..., 1::2] >> shift).bitwise_left_shift_(4))
    return codes.flatten(-3, -2)


def by_output(scales: Tensor) -> Tensor:
    """GPTQ's and AWQ's scales, from [G, N] to [N, G]."""
    return scales.mT.contiguous()


def gptq_zero_points(qzeros: Tensor, version: int = 1) -> Tensor:
    """int32 [G, N/8] to uint8 [N, G]. The first version stores each zero point less one."""
    stored = by_output(unpack(qzeros))
    if version > 1:
        return stored
    if (stored == 15).any():
        raise UnsupportedError(
            "a GPTQ zero point is stored as 15, which may mean 16, or 0 with a borrow from the "
            "next: convert the checkpoint to gptq_v2"
        )
    return stored + 1


def awq_zero_points(qzeros: Tensor) -> Tensor:
    """int32 [G, N/8] to uint8 [N, G]."""
    by_word = unpack(qzeros).unflatten(-1, (-1, _CODES_IN_INT32))
    return by_output(by_word[..., _AWQ_PLACES].flatten(-2))


def compressed_zero_points(packed: Tensor) -> Tensor:
    """compressed-tensors' int32 [N/8, G], or uint8 [N/2, G], to uint8 [N, G]."""
    return by_output(unpack(packed.mT))


def multiplying(global_scale: Tensor) -> Tensor:
    """compressed-tensors' global scale divides. Its reciprocal is rounded, to float32."""
    return global_scale.float().reciprocal()


def exactly(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales in another floating type, which must hold each of them."""
    if scales.dtype is dtype:
        return scales
    converted = scales.to(dtype)
    if not scales.is_floating_point() or not torch.equal(converted.float(), scales.float()):
        raise UnsupportedError(f"scales of {scales.dtype} cannot be held exactly in {dtype}")
    return converted
