"""Ties one of vLLM's layers to a `Runner`: its weights, its scratch and who routes."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.v1.worker.workspace import current_workspace_manager

from moe_backends.arch import caveat
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.masked_runner import MaskedRunner
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner
from moe_backends.vllm_plugin.checks import FailedCheckError
from moe_backends.vllm_plugin.log import announce, report_fallback, warn_once
from moe_backends.vllm_plugin.parameters import format_view
from moe_backends.vllm_plugin.ranks import carry_to_every_rank
from moe_backends.vllm_plugin.router import correction_bias, routing_of, why_ids


class ServedLayer:
    """No `torch.nn.Module`, which would register the tensors it refers to a second time."""

    runner: Runner

    def __init__(
        self,
        layer: RoutedExperts,
        parameter_names: dict[str, str],
        config: MoEConfig,
        resolution: Resolution,
        sm: int | None,
    ) -> None:
        self.config = config
        self.resolution = resolution
        self.takes_logits = False
        self._layer = layer
        self._parameter_names = parameter_names
        self._sm = sm
        self._vllm_config = get_current_vllm_config()
        self._modules: dict[str, Any] = self._vllm_config.compilation_config.static_forward_context
        self._planned = False

    def start(self) -> None:
        """Load the kernels. The model is built by now, so its first layer plans for them all."""
        if not self._planned:
            layers = {self._layer.layer_name: self} | self._served_layers()
            announce({name: each._plan() for name, each in layers.items() if not each._planned})
        has_our_kernels = any(issubclass(b, CompiledBackend) for b, _ in self.resolution.spans)
        if has_our_kernels and (message := caveat(self._sm)):
            warn_once(message)
        if self._layer.moe_config.use_deepep_ll_kernels:
            self.masked_runner.prepare()
        else:
            self.runner = Runner(self.config, self.resolution, self._sm)
            self.runner.prepare()

    @cached_property
    def masked_runner(self) -> MaskedRunner:
        """It stands in for `runner` where rows come in a padded batch for each expert."""
        return MaskedRunner(self.config, self.resolution, self._sm)

    @cached_property
    def weights(self) -> Weights:
        """Read at the first call: a reload shows its hook parameters that it then discards."""
        tensors: dict[str, Tensor | None] = {
            ours: format_view(getattr(self._layer, theirs))
            for ours, theirs in self._parameter_names.items()
        }
        tensors["expert_map"] = self._layer.expert_map
        if self.takes_logits:
            # The router's own storage, so that a captured graph follows a reload.
            tensors["correction_bias"] = correction_bias(self._moe_runner.router)
        return Weights(**{name: each.data for name, each in tensors.items() if each is not None})

    def forget_weights(self) -> None:
        vars(self).pop("weights", None)

    def scratch_bytes(self, tokens: int) -> int:
        """vLLM locks its workspace after the largest batch, yet a smaller one may need more."""
        # Never nothing: vLLM fails if the first request for its workspace is empty.
        return self.runner.max_scratch_bytes(tokens) or 1

    def run_logits(self, x: Tensor, logits: Tensor) -> Tensor:
        tokens = x.shape[0]
        request = (self.scratch_bytes(tokens),), torch.uint8
        (scratch,) = current_workspace_manager().get_simultaneous(request)
        padding = get_moe_padding_mask(tokens)
        return self.runner.run(x, self.weights, logits=logits, padding=padding, scratch=scratch)

    @property
    def _moe_runner(self) -> Any:
        return self._modules.get(self._layer.layer_name)

    def _served_layers(self) -> dict[str, "ServedLayer"]:
        methods = {n: getattr(each, "_quant_method", None) for n, each in self._modules.items()}
        found = {name: getattr(method, "served", None) for name, method in methods.items()}
        return {name: each for name, each in found.items() if isinstance(each, ServedLayer)}

    def _plan(self) -> str:
        """Choose between logits and ids, and say how the layer is served."""
        reason = why_ids(self._moe_runner, self._vllm_config) or self._fuse_routing()
        self._planned = True
        routing = f"routed by vLLM as {reason}" if reason else "fused routing"
        return f"{self.resolution.describe()} (quant {self.config.quant}, {routing})"

    def _fuse_routing(self) -> str | None:
        """Switch to logits, or say which backend could not follow."""
        routing = {
            "routing": routing_of(self._moe_runner.router),
            "router_weight_on_input": self._layer.apply_router_weight_on_input,
        }
        config = MoEConfig.model_validate(dict(self.config) | routing)
        for backend, _ in self.resolution.spans:
            if not backend.ROUTES_LOGITS:
                return f"{backend.name} takes no logits"
        moe = self._layer.moe_config
        try:
            resolution = carry_to_every_rank(self.resolution, moe, config, self._sm)
        except FailedCheckError as error:
            report_fallback(self._layer.layer_name, str(error), "vLLM routes in our place")
            return "fused routing failed its check"
        except UnsupportedError as reason:
            return str(reason)
        self.config, self.resolution, self.takes_logits = config, resolution, True
        return None
