"""What the autotuner's workers do with one candidate."""

from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

from moe_backends.arch import binary_sm, pick_device
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.kernels.cache import compiled
from moe_backends.kernels.plan import Plan
from moe_backends.resolution import Resolution
from moe_backends.runner import Runner
from moe_backends.trials.inputs import random_weights
from moe_backends.trials.probe import Probe
from moe_backends.trials.timing import time_in_graph


class Candidate(NamedTuple):
    backend: type[CompiledBackend]
    plan: Plan
    sm: int

    @property
    def name(self) -> str:
        return f"{self.backend.name}: {self.plan.label}"


class WrongResult(Exception):
    pass


def start_compiling() -> None:
    import moe_backends.kernels.build  # noqa: F401


def compile_candidate(candidate: Candidate) -> None:
    compiled(candidate.plan, binary_sm(candidate.sm))


def start_timing(config: MoEConfig) -> None:
    start_compiling()
    _weights(config)


def time_candidate(candidate: Candidate, token_counts: tuple[int, ...]) -> float:
    """The mean microseconds of calls that take the same way, and the same checks, as a user's."""
    backend, plan, sm = candidate
    runner = Runner(plan.config, Resolution.of(backend, plan), sm)
    weights, times = _weights(plan.config), []
    runner.prepare()
    for probe in (_probe(plan.config, tokens) for tokens in token_counts):
        if fault := probe.fault(runner):
            raise WrongResult(fault)
        timing = time_in_graph(lambda x, logits: runner.run(x, weights, logits=logits), probe.calls)
        times.append(timing.microseconds)
    return geometric_mean(times)


@cache
def _weights(config: MoEConfig) -> Weights:
    return random_weights(config, pick_device())


@cache
def _probe(config: MoEConfig, tokens: int) -> Probe:
    return Probe(config, _weights(config), tokens)
