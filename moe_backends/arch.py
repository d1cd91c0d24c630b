"""GPU architectures. An SM is the compute capability without its dot; None is the CPU."""

from __future__ import annotations

from contextlib import AbstractContextManager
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


RUN_SMS = HOPPER
"""Where the project has run its kernels. Elsewhere a layer checks them before it serves."""
PROFILED_SMS = frozenset({80, 89, 100, 120})
"""Whose kernels the tests run on an H100, under `MOEB_PROFILE`."""
NEWER_TENSOR_CORES = BLACKWELL | THOR
"""Whose fastest MMAs no kernel of ours uses, and which only emulate the FP8 one that ours do."""


class Features(NamedTuple):
    """What a kernel may use. Kernels ask this, and never which SM they are for."""

    shared_bytes: int
    """Of one block."""
    fp8: bool = False
    """Conversions and MMAs."""
    tma: bool = False
    """With it came dependent launches, `stmatrix`, waiting barriers and all of BF16 arithmetic."""
    clusters: bool = False
    warpgroup_mma: bool = False
    emulates_fp8: bool = False
    """In its MMAs."""


HOPPER_FEATURES = Features(227 << 10, fp8=True, tma=True, clusters=True, warpgroup_mma=True)


class Chip(NamedTuple):
    """An SM's features, and the sustained rates of a typical GPU that has it.

    Only speed rests on the rates.
    """

    features: Features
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
    """Of an SM's tensor cores as our kernels use them, on 16-bit values."""


_FEATURES = {
    frozenset({80, 87}): Features(163 << 10),
    frozenset({86}): Features(99 << 10),
    ADA: Features(99 << 10, fp8=True),
    HOPPER: HOPPER_FEATURES,
    BLACKWELL: Features(227 << 10, fp8=True, tma=True, clusters=True, emulates_fp8=True),
    THOR: Features(227 << 10, fp8=True, tma=True, emulates_fp8=True),
    BLACKWELL_RTX: Features(99 << 10, fp8=True, tma=True),
}
# Those of the H100 SXM are measured. The rest are estimates from the data sheets of the A100,
# A40, L40S, B200, Jetson Thor and RTX 5090.
_RATES = {
    frozenset({80, 87}): (108, 1.4e9, 1.8e12, 20 << 20, 4.5e12, 2.3e12, 1024),
    frozenset({86}): (84, 1.7e9, 0.65e12, 6 << 20, 2.4e12, 1.2e12, 512),
    ADA: (142, 2.4e9, 0.8e12, 96 << 20, 4.5e12, 2.3e12, 512),
    HOPPER: (132, 1.65e9, 3.0e12, 25 << 20, 7.7e12, 3.9e12, 2048),
    BLACKWELL: (148, 1.8e9, 7.0e12, 63 << 20, 12e12, 6e12, 1024),
    THOR: (20, 1.5e9, 0.25e12, 32 << 20, 1.5e12, 0.8e12, 1024),
    BLACKWELL_RTX: (170, 2.4e9, 1.6e12, 96 << 20, 7e12, 3.5e12, 512),
}
CHIPS = {sm: Chip(_FEATURES[sms], *rates) for sms, rates in _RATES.items() for sm in sms}


def sm_name(sm: int | None) -> str:
    """How messages spell a device."""
    return "the CPU" if sm is None else f"SM {sm}"


def physical_sm(device: torch.device) -> int | None:
    """The SM of an NVIDIA GPU, and None for any other device."""
    import torch

    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def device_sm(device: torch.device) -> int | None:
    """The SM that layers on this device are built for: its own, or that of `MOEB_PROFILE`."""
    sm, profile = physical_sm(device), _profile()
    if sm is None or profile is None:
        return sm
    # No other GPU is sure to have all that a profile may use.
    if sm not in HOPPER:
        raise ValueError(f"MOEB_PROFILE needs a GPU of SM 90, and {device} is of {sm_name(sm)}")
    return profile


def gpu_name(sm: int) -> str | None:
    """Of the current GPU, if layers on it are built for this SM."""
    import torch

    if not torch.cuda.is_available() or sm != device_sm(torch.device("cuda")):
        return None
    return torch.cuda.get_device_name()


def made_current(device: torch.device) -> AbstractContextManager[object]:
    import torch

    return torch.cuda.device(device if device.type == "cuda" else -1)


def caveat(sm: int | None) -> str | None:
    """What a user of our kernels on this SM should know."""
    if sm not in NEWER_TENSOR_CORES:
        return None
    return (
        f"On {sm_name(sm)} these kernels do not use the newest tensor cores, "
        "so vLLM's own may be faster."
    )


def binary_sm(sm: int) -> int:
    """The SM whose machine code stands for this one's kernels."""
    return sm if _profile() is None else min(HOPPER)


def multiprocessors(device: int) -> int:
    """Of the GPU with this index or, under a profile, of that SM's typical one."""
    import torch

    if profile := _profile():
        return CHIPS[profile].multiprocessors
    return torch.cuda.get_device_properties(device).multi_processor_count


def _profile() -> int | None:
    from moe_backends.settings import settings

    return settings().profile


def pick_device(device: torch.device | str | int | None = None) -> torch.device:
    """The device with its index filled in. None is the current GPU or, without one, the CPU."""
    import torch

    has_gpu = torch.cuda.is_available()
    if device is None:
        device = "cuda" if has_gpu else "cpu"
    if torch.device(device).type == "cuda" and not has_gpu:
        raise ValueError(f"device is {device}, but torch finds no GPU")
    return torch.empty(0, device=device).device
