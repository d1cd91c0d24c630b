"""Mixture-of-experts layers for vLLM and PyTorch, on CuTe DSL kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_backends.backends.base import Backend as Backend
    from moe_backends.call import Call as Call
    from moe_backends.call import Weights as Weights
    from moe_backends.config import MoEConfig as MoEConfig
    from moe_backends.config import Routing as Routing
    from moe_backends.errors import FallbackWarning as FallbackWarning
    from moe_backends.errors import UnsupportedError as UnsupportedError
    from moe_backends.factory import create_moe as create_moe
    from moe_backends.factory import resolve as resolve
    from moe_backends.factory import use_backend as use_backend
    from moe_backends.layer import MoE as MoE
    from moe_backends.quantize import quantize_nvfp4 as quantize_nvfp4
    from moe_backends.registry import available_backends as available_backends
    from moe_backends.resolution import Resolution as Resolution

# vLLM and pytest import this package in every process, so each name loads on first use.
_HOMES = {
    "Backend": "backends.base",
    "Call": "call",
    "FallbackWarning": "errors",
    "MoE": "layer",
    "MoEConfig": "config",
    "Resolution": "resolution",
    "Routing": "config",
    "UnsupportedError": "errors",
    "Weights": "call",
    "available_backends": "registry",
    "create_moe": "factory",
    "quantize_nvfp4": "quantize",
    "resolve": "factory",
    "use_backend": "factory",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
