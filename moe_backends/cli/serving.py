"""What the vLLM plugin will make of a layer, foretold without importing vLLM."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from moe_backends.arch import gpu_name, sm_name
from moe_backends.cli.subject import Subject
from moe_backends.config import MoEConfig, Routing
from moe_backends.errors import UnsupportedError
from moe_backends.factory import resolve
from moe_backends.models.description import family_of, language_model, stated_quantization
from moe_backends.models.families import GPT_OSS_EXPERTS
from moe_backends.registry import AUTO, find_backend
from moe_backends.resolution import Resolution
from moe_backends.vllm_plugin.flag import flag_value
from moe_backends.vllm_plugin.model_paths import ONLY_WITH_VLLM, path_by_default

INVARIANCE_VARIABLE = "VLLM_BATCH_INVARIANT"


@dataclass(frozen=True)
class Serving:
    command: str
    backends: str | None
    """Those that serve the layer, unless it is left to vLLM."""
    left_to_vllm: str | None
    """Why, if it is."""

    @classmethod
    def foretell(cls, subject: Subject, backend: str, sm: int, invariant: bool = False) -> Self:
        """Like the server, it follows this machine's tuned table and `VLLM_BATCH_INVARIANT`."""
        invariant = invariant or os.environ.get(INVARIANCE_VARIABLE) == "1"
        prefix = f"{INVARIANCE_VARIABLE}=1 " * invariant
        resolution = _chosen(_shares(subject, invariant), backend, sm, gpu_name(sm))
        if reason := _obstacle(subject, sm) or resolution.why_no_kernel(find_backend(backend)):
            return cls(prefix + _command(subject, None), None, reason)
        granted = AUTO if backend in resolution.rejections else backend
        return cls(prefix + _command(subject, granted), resolution.describe(), None)


def served_layers(
    subject: Subject, backend: str, sm: int, invariant: bool
) -> list[tuple[MoEConfig, Resolution]]:
    """Every share in every form, on each GPU that has a table and on one that has none."""
    from moe_backends.tuning.lookup import tuned_gpus
    from moe_backends.vllm_plugin.carry import carry_over

    shares, layers = _shares(subject, invariant), []
    forms = [form for share in shares for form in served_forms(share)]
    for gpu in None, *sorted({name for form in forms for name in tuned_gpus(form, sm)}):
        resolution = _chosen(shares, backend, sm, gpu)
        if reason := resolution.why_no_kernel(find_backend(backend)):
            raise UnsupportedError(f"there is no kernel for this layer on {sm_name(sm)} ({reason})")
        for form in forms:
            # The plugin does not build a form that one of the chosen backends refuses.
            with suppress(UnsupportedError):
                layers.append((form, carry_over(resolution, form, sm, gpu)))
    return layers


def _shares(subject: Subject, invariant: bool) -> list[MoEConfig]:
    return [share.model_copy(update={"batch_invariant": invariant}) for share in subject.shares]


def _chosen(shares: list[MoEConfig], backend: str, sm: int, gpu: str | None) -> Resolution:
    """The largest share decides for all."""
    return resolve(_from_ids(shares[0]), backend, sm, gpu)


def served_forms(config: MoEConfig) -> list[MoEConfig]:
    """The layer as read, with its routing scale left to vLLM, and with all routing left to it.

    Which one the plugin builds depends on the model's code and on the engine's options.
    """
    unscaled = config.routing.model_copy(update={"scale": 1.0})
    forms = config, config.model_copy(update={"routing": unscaled}), _from_ids(config)
    return list(dict.fromkeys(forms))


def _from_ids(config: MoEConfig) -> MoEConfig:
    """The plugin chooses backends before it sees the router, and vLLM weights the input itself."""
    return config.model_copy(update={"routing": Routing(), "router_weight_on_input": False})


def _obstacle(subject: Subject, sm: int) -> str | None:
    """Why vLLM's loaders, or its code for the model, keep the layer from the plugin."""
    config, whole = subject.config, subject.whole
    entries = language_model(subject.files.config()) if subject.files else {}
    family = family_of(entries)
    # A mere shape is taken to come in the kind of checkpoint that vLLM loads best.
    stated = stated_quantization(entries) if entries else {"quant_method": "fp8"}
    method = stated.get("quant_method")
    is_split = config.scale_block != whole.scale_block or config.group_size != whole.group_size
    if method == "compressed-tensors" and is_split:
        return "vLLM refuses ranks that split compressed-tensors' blocks: use fewer, or --ep"
    is_padded = config.intermediate_size * subject.tp_size != whole.intermediate_size
    if is_padded and family not in GPT_OSS_EXPERTS:
        return f"vLLM's ranks cut the groups of {config.quant}: use fewer, or --ep"
    if method == "gptq" and config.zero_points:
        return "vLLM refuses GPTQ with zero points"
    keeps_fine_scales = method in ("fp8", "compressed-tensors") or "quantized_layers" in stated
    if config.quant in ("fp8_block", "fp8_channel") and not keeps_fine_scales:
        return f"vLLM does not load experts in {config.quant} from this kind of checkpoint"
    if path := path_by_default(family, config, sm, subject.tp_size, subject.ep_size):
        return ONLY_WITH_VLLM.format(path)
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
        words += ["--moe-backend", flag_value(backend)]
    return shlex.join(words)
