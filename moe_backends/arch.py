"""GPU architectures. An SM is the compute capability without its dot; None is the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

# Listed, never compared with >=: a later GPU may lack an earlier one's instructions.
AMPERE = frozenset({80, 86, 87})
ADA = frozenset({89})
HOPPER = frozenset({90})
BLACKWELL = frozenset({100, 103, 107})
THOR = frozenset({110})
BLACKWELL_RTX = frozenset({120, 121})
FAMILIES = (AMPERE, ADA, HOPPER, BLACKWELL, THOR, BLACKWELL_RTX)
KNOWN_SMS = frozenset[int]().union(*FAMILIES)

_GPUS = {
    80: "a30 a100 a800",
    86: "a10 a10g a40 rtx3090",
    89: "l4 l20 l40 l40s rtx4090",
    90: "h20 h100 h200 h800 gh200",
    100: "b100 b200 gb200",
    103: "b300 gb300",
    120: "rtx5090 rtxpro6000",
    121: "gb10",
}
SM_OF_GPU = {name: sm for sm, names in _GPUS.items() for name in names.split()}


class Chip(NamedTuple):
    """The rates that the choice of tiles rests on, under sustained load. Only speed does."""

    multiprocessors: int
    clock: float
    memory_rate: float
    """Bytes a second."""
    cache_bytes: int
    """Of L2, as much as every SM can have near it."""
    cache_rate: float
    """Bytes a second, from L2 to the SMs."""
    exchange_rate: float
    """Bytes a second, written to L2 or read back by other SMs."""
    products_per_cycle: int
    """Of an SM's tensor cores, on 16-bit values."""


CHIPS = {90: Chip(132, 1.65e9, 3.0e12, 25 << 20, 7.7e12, 3.9e12, 2048)}
"""By SM. That of SM 90 is an H100 SXM."""


def sm_name(sm: int | None) -> str:
    """How messages spell a device."""
    return "the CPU" if sm is None else f"SM {sm}"


def device_sm(device: torch.device) -> int | None:
    """The SM of an NVIDIA GPU, and None for any other device."""
    import torch

    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def pick_device(device: torch.device | str | int | None = None) -> torch.device:
    """The device with its index filled in. None is the current GPU or, without one, the CPU."""
    import torch

    has_gpu = torch.cuda.is_available()
    if device is None:
        device = "cuda" if has_gpu else "cpu"
    if torch.device(device).type == "cuda" and not has_gpu:
        raise ValueError(f"device is {device}, but torch finds no GPU")
    return torch.empty(0, device=device).device
