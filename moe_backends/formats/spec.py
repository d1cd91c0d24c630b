"""The shape and type that a tensor must have."""

from typing import NamedTuple

import torch
from torch import Tensor


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def check(self, name: str, tensor: object, device: torch.device | None = None) -> None:
        """Raise unless `tensor` fits and, where a device is given, lies on it."""
        if not (
            isinstance(tensor, Tensor)
            and tensor.shape == self.shape
            and tensor.dtype is self.dtype
            and device in (None, tensor.device)
        ):
            raise mismatch(name, tensor, self.shape, (self.dtype,), device)

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def mismatch(
    name: str,
    came: object,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
) -> ValueError:
    """The error for a wrong tensor: its name, what came and what is expected."""
    if isinstance(came, Tensor):
        found = _describe(came.shape, (came.dtype,), came.device)
    else:
        found = "missing" if came is None else f"a {type(came).__name__}"
    return ValueError(f"{name} is {found}, expected {_describe(shape, dtypes, device)}")


def _describe(
    shape: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], device: torch.device | None
) -> str:
    types = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{types} [{', '.join(map(str, shape))}]" + (f" on {device}" if device else "")
