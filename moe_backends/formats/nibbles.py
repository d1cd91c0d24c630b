"""Four-bit codes, two to a byte with the low nibble first, and the e2m1 values of FP4."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_backends.config import MoEConfig
from moe_backends.formats.projection import Projection
from moe_backends.formats.spec import TensorSpec

E2M1_MAX = 6
_SIGN = 8


def packed_spec(config: MoEConfig, projection: Projection) -> TensorSpec:
    experts, rows, columns = projection.stack_shape(config.num_experts)
    return TensorSpec((experts, rows, -(-columns // 2)), torch.uint8)


def pack(codes: Tensor) -> Tensor:
    """[..., K] codes from 0 to 15, to uint8 [..., K/2]. An odd K ends in a spare nibble."""
    codes = pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def as_bytes(tensor: Tensor) -> Tensor:
    """The same bits as uint8, whether they came in int32, int8, FP4 pairs or e8m0."""
    # Flattened first, since a view to bytes trips over the strides of dimensions of size 1.
    return tensor.contiguous().view(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)


def unpack(packed: Tensor, columns: int | None = None) -> Tensor:
    """The first `columns` codes in the last dimension of an integer tensor, as uint8."""
    pairs = as_bytes(packed)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)[..., :columns]


# The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on three straight lines. A table would need a
# copy from the host, which a CUDA graph cannot capture.
def from_e2m1(codes: Tensor) -> Tensor:
    steps = (codes % _SIGN).float()
    sizes = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)
    return sizes.where(codes < _SIGN, -sizes)


def to_e2m1(values: Tensor) -> Tensor:
    """The code of the nearest value, and of two the even one."""
    sizes = values.abs().clamp_(max=E2M1_MAX)
    steps = (2 * sizes).round_().minimum(sizes.round() + 2).minimum((sizes / 2).round_() + 4)
    return steps.add_(values.signbit(), alpha=_SIGN)
