"""What the vLLM plugin will make of a layer, foretold without importing vLLM."""

import os
import shlex
from dataclasses import dataclass
from typing import Self

from moe_backends.backends.base import LAST_RESORT
from moe_backends.cli.subject import Subject
from moe_backends.config import MoEConfig, Routing
from moe_backends.factory import Resolution, resolve
from moe_backends.models.files import ModelFiles
from moe_backends.registry import AUTO

# All that the plugin passes on, whatever a backend could run.
_QUANT_MODES = ("none", "fp8_block")
_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh")
_FP8_QUANTIZERS = ("fp8", "compressed-tensors")


@dataclass(frozen=True)
class Serving:
    command: str
    backends: str | None
    """Those that serve the layer, unless it is left to vLLM."""
    left_to_vllm: str | None
    """Why, if it is."""

    @classmethod
    def foretell(cls, subject: Subject, backend: str, sm: int) -> Self:
        resolution = resolve(_from_ids(subject.config), backend, sm)
        if reason := _obstacle(subject) or why_no_kernel(resolution, backend):
            return cls(_command(subject, None), None, reason)
        granted = AUTO if backend in resolution.rejections else backend
        return cls(_command(subject, granted), resolution.describe(), None)


def served_forms(config: MoEConfig) -> list[MoEConfig]:
    """The layer as read, with its routing scale left to vLLM, and with all routing left to it.

    Which one the plugin builds depends on the model's code and on the engine's options.
    """
    unscaled = config.routing.model_copy(update={"scale": 1.0})
    forms = config, config.model_copy(update={"routing": unscaled}), _from_ids(config)
    return list(dict.fromkeys(forms))


def why_no_kernel(resolution: Resolution, backend: str) -> str | None:
    """Why the last resort runs although nobody asked for it, or None if it does not."""
    if all(each.PRIORITY != LAST_RESORT or each.name == backend for each, _ in resolution.spans):
        return None
    reasons = (f"{name}: {why}" for name, why in resolution.rejections.items())
    return "; ".join(reasons) or "no backend takes large batches"


def _from_ids(config: MoEConfig) -> MoEConfig:
    """The plugin chooses backends before it sees the router, and vLLM weights the input itself."""
    return config.model_copy(update={"routing": Routing(), "router_weight_on_input": False})


def _obstacle(subject: Subject) -> str | None:
    config = subject.config
    quantizer = _quantizer(subject.files) if subject.files else "fp8"
    if quantizer == "compressed-tensors" and config.scale_block != subject.whole.scale_block:
        return "vLLM refuses ranks that split compressed-tensors' blocks: use fewer, or --ep"
    obstacles = {
        f"{config.quant} weights": config.quant not in _QUANT_MODES,
        f"the activation {config.activation}": config.activation not in _ACTIVATIONS,
        "SwiGLU with an alpha or a beta": (config.swiglu_alpha, config.swiglu_beta) != (1, 0),
        f"block FP8 from checkpoints other than {' and '.join(_FP8_QUANTIZERS)}": (
            config.quant == "fp8_block" and quantizer not in _FP8_QUANTIZERS
        ),
    }
    return next((f"the plugin does not take {what}" for what, on in obstacles.items() if on), None)


def _quantizer(files: ModelFiles) -> object:
    """The `quant_method` by which vLLM picks the class that holds the weights."""
    entries = files.config()
    for part in entries, *entries.values():
        if isinstance(part, dict):
            stated = part.get("quantization_config") or part.get("compression_config")
            if isinstance(stated, dict):
                return stated.get("quant_method")
    return None


def _command(subject: Subject, backend: str | None) -> str:
    files, ranks = subject.files, subject.tp_size * subject.ep_size
    # vLLM cannot serve a mere shape, and no shell expands a quoted tilde.
    model = os.path.expanduser(files.name) if files and files.holds_weights else "MODEL"
    words = ["vllm", "serve", model]
    if ranks > 1:
        words += ["--tensor-parallel-size", str(ranks)]
    if subject.ep_size > 1:
        words.append("--enable-expert-parallel")
    if backend:
        suffix = "" if backend == AUTO else "_" + backend.lower().replace("-", "_")
        words += ["--moe-backend", f"moeb{suffix}"]
    return shlex.join(words)
