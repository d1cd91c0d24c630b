"""The three patches to vLLM's private parts. Nothing else in the package changes vLLM."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, get_args

import torch
from vllm.config import kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moe_backends.vllm_plugin.flag import PREFIX, flag_values, requested_backend


def install() -> None:
    known = get_args(kernel.InTreeMoEBackend)
    if PREFIX in known:
        return
    # The public way, `Platform.get_moe_backends`, would let vLLM's `auto` pick us unasked.
    kernel.InTreeMoEBackend = Literal[(*known, *flag_values())]
    _intercept_layers()
    kernel.KernelConfig.__reduce_ex__ = _pickle_config  # type: ignore[method-assign,assignment]


def _pickle_config(config: kernel.KernelConfig, protocol: int) -> object:
    """The daemons that `vllm preload` spawns load no plugin, so their config brings ours."""
    recipe = object.__reduce_ex__(config, protocol)
    if "vllm.preload.daemon" in sys.modules:
        return _install_and_create, recipe[:2], *recipe[2:]
    return recipe


def _install_and_create(create: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    install()
    return create(*arguments)


def _intercept_layers() -> None:
    stock = RoutedExperts.__init__

    # Subclasses override `_get_quant_method`, but all pass through this constructor.
    @wraps(stock)
    def construct(
        layer: RoutedExperts,
        layer_name: str,
        params_dtype: torch.dtype,
        moe_config: FusedMoEConfig,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The settings take 0.1 s to import, which a process with no such layer is spared.
        from moe_backends.factory import current_override

        value = moe_config.moe_backend
        # A test that names one of our backends must not pass on vLLM's own choice.
        if value == "auto" and current_override():
            value = PREFIX
        if request := requested_backend(value):
            moe_config.moe_backend = "auto"
            vars(layer)["_get_quant_method"] = partial(_get_quant_method, layer, request)
        stock(layer, layer_name, params_dtype, moe_config, *args, **kwargs)

    RoutedExperts.__init__ = construct  # type: ignore[method-assign,assignment]


def _get_quant_method(layer: RoutedExperts, request: str, *args: Any) -> FusedMoEMethodBase:
    # Imported here so that an engine without the flag never loads the rest of the plugin.
    from moe_backends.vllm_plugin.selection import choose_method

    del vars(layer)["_get_quant_method"]
    own_choice = type(layer)._get_quant_method is not RoutedExperts._get_quant_method
    return choose_method(layer, request, partial(layer._get_quant_method, *args), own_choice)
