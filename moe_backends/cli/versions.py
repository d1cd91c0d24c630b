"""Holds the installed libraries and driver against what this package declares."""

import ctypes
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

_PACKAGE, _DSL = "moe-backends", "nvidia-cutlass-dsl"
_ALWAYS_SHOWN = ("torch", "vllm", _DSL)
_NVML_TEXT_BYTES = 80


@dataclass(frozen=True)
class Component:
    name: str
    installed: str | None
    required: str = ""
    mismatch: str | None = None


def components() -> list[Component]:
    """This package, the main libraries, any other that is amiss, and the driver."""
    declared = {each.name: each for each in map(Requirement, metadata.requires(_PACKAGE) or [])}
    libraries = map(_library, declared.values())
    # The DSL's extra, such as cu13, names the CUDA that kernels are compiled for.
    (extra,) = declared[_DSL].extras
    return [
        Component(_PACKAGE, metadata.version(_PACKAGE)),
        *(each for each in libraries if each.name in _ALWAYS_SHOWN or each.mismatch),
        _driver(int(extra.removeprefix("cu"))),
    ]


def _library(requirement: Requirement) -> Component:
    name, wanted = requirement.name, requirement.specifier
    optional = requirement.marker is not None and not requirement.marker.evaluate({"extra": ""})
    required = ",".join(sorted(map(str, wanted), reverse=True))
    try:
        installed = metadata.version(name)
        fits = wanted.contains(installed, prereleases=True)
    except metadata.PackageNotFoundError:
        installed, fits = None, optional
    mismatch = None if fits else f"{name} is {installed or 'missing'}, expected {required}"
    return Component(name, installed, required + (", optional" if optional else ""), mismatch)


def _driver(cuda_major: int) -> Component:
    required = f"CUDA {cuda_major} or later"
    if not (found := _ask_driver()):
        return Component("driver", None, required)
    release, cuda = found
    installed = f"{release} (CUDA {cuda // 1000}.{cuda % 1000 // 10})"
    fits = cuda // 1000 >= cuda_major
    mismatch = None if fits else f"the driver is {installed}, expected {required}"
    return Component("driver", installed, required, mismatch)


def _ask_driver() -> tuple[str, int] | None:
    """Its release and CUDA version, from NVML, which starts no CUDA context. 0 is success."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    release, cuda = ctypes.create_string_buffer(_NVML_TEXT_BYTES), ctypes.c_int()
    failed = nvml.nvmlSystemGetDriverVersion(release, _NVML_TEXT_BYTES)
    failed |= nvml.nvmlSystemGetCudaDriverVersion(ctypes.pointer(cuda))
    nvml.nvmlShutdown()
    return None if failed else (release.value.decode(), cuda.value)
