"""Times values of vLLM's `--moe-backend`, ours and its own, in a process that they may crash."""

import gc
import os
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch

from moe_backends.arch import pick_device
from moe_backends.cli.floor import Rates
from moe_backends.cli.measure import Measurement, Trial
from moe_backends.config import MoEConfig, QuantMode
from moe_backends.errors import UnsupportedError
from moe_backends.trials.inputs import random_weights
from moe_backends.tuning.worker import Failure, Worker

USUAL_PEERS: dict[QuantMode, tuple[str, ...]] = {
    "none": ("auto", "triton"),
    "fp8_block": ("auto", "triton", "deep_gemm", "humming"),
    "fp8_channel": ("auto", "triton", "cutlass"),
    "fp8_tensor": ("auto", "triton", "cutlass"),
    "mxfp4": ("auto", "triton", "marlin", "humming"),
    "nvfp4": ("auto", "marlin", "humming"),
    "int4": ("auto", "marlin", "humming"),
}
_SECONDS = 300
_PEER_TOLERANCE = 2
"""Times our error limit, which is no promise of vLLM's: DeepGEMM is a little above it."""


@dataclass(frozen=True)
class Comparison:
    """One layer in vLLM. A result's `requested` is the value of the flag."""

    ours: list[Measurement] = field(default_factory=list)
    peers: list[Measurement] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """The reason, by value of the flag."""

    def speedup(self, result: Measurement) -> float | None:
        """Over the fastest peer that is right at this token count."""
        times = [
            peer.time_us
            for peer in self.peers
            if peer.tokens == result.tokens and peer.error <= _PEER_TOLERANCE * peer.error_limit
        ]
        return min(times) / result.time_us if times else None


class VllmTimer:
    def __init__(self, token_counts: list[int], skew: float, rates: Rates | None) -> None:
        self._conditions = token_counts, skew, rates
        self._worker = Worker(_quieten_vllm)
        self._folder = TemporaryDirectory()

    def add(self, comparison: Comparison, config: MoEConfig, flag: str) -> None:
        try:
            ours, results = self._worker.call(
                _SECONDS, _measure, Path(self._folder.name), config, flag, *self._conditions
            )
        except Failure as failure:
            comparison.not_run[flag] = str(failure)
            # The next process must not meet this one's store.
            self._folder.cleanup()
            self._folder = TemporaryDirectory()
        else:
            (comparison.ours if ours else comparison.peers).extend(results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self._folder.cleanup()


def _quieten_vllm() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def _measure(
    folder: Path,
    config: MoEConfig,
    flag: str,
    token_counts: list[int],
    skew: float,
    rates: Rates | None,
) -> tuple[bool, list[Measurement]]:
    """Whether the flag is ours, and its results."""
    from moe_backends.vllm_plugin import standalone
    from moe_backends.vllm_plugin.flag import requested_backend

    # The last layer's modules refer to each other.
    gc.collect()
    torch.cuda.empty_cache()
    device = pick_device()
    standalone.start_process(device, folder)
    trial = Trial(config, random_weights(config, device), skew, rates)
    with (
        torch.inference_mode(),
        standalone.vllm_layer(config, trial.weights, flag, max(token_counts)) as layer,
    ):
        if resolution := standalone.our_resolution(layer):
            return True, [trial.of_ours(layer, resolution, flag, n) for n in token_counts]
        if requested_backend(flag):
            raise UnsupportedError("the plugin leaves this layer to vLLM")
        name, fp8 = standalone.kernel_name(layer), config.quant.startswith("fp8")
        return False, [trial.of(layer, flag, name, n, fp8) for n in token_counts]
