"""The ranks of a parallel layer in one process, built and run in turn."""

from collections import defaultdict
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.vllm_plugin.engine import engine_config

LAYERS = "vllm.model_executor.layers"


@contextmanager
def as_rank(rank):
    """Where vLLM asks which tensor- or data-parallel rank it is building."""
    with (
        patch(f"{LAYERS}.fused_moe.config.get_tensor_model_parallel_rank", lambda: rank),
        patch(f"{LAYERS}.quantization.moe_wna16.get_tensor_model_parallel_rank", lambda: rank),
        patch(
            f"{LAYERS}.fused_moe.config.get_dp_group", lambda: SimpleNamespace(rank_in_group=rank)
        ),
    ):
        yield


def each_rank(size, flag="moeb_reference", **parallel):
    """A config for each rank. A layer must be built and loaded before the next is taken."""
    for rank in range(size):
        vllm_config = engine_config(flag)
        vars(vllm_config.parallel_config).update(parallel)
        with as_rank(rank):
            yield vllm_config


def all_reduced(layers, *inputs):
    """vLLM's all-reduce does nothing in a group of one, so the sum is taken here."""
    return sum(layer(*inputs).float() for layer in layers)


class _WaitingError(Exception):
    pass


class Network:
    """Collectives for ranks that take turns: one that would have to wait starts again later."""

    def __init__(self, size):
        self.size = size

    def all_gather(self, *tensors):
        """For each of the tensors, those of all ranks."""
        sent = self._sent[next(self._steps)]
        sent[self.rank] = [each.clone() for each in tensors]
        if len(sent) < self.size:
            raise _WaitingError
        return list(zip(*(sent[rank] for rank in range(self.size)), strict=True))

    def run(self, layers, batches):
        self._sent, results = defaultdict(dict), {}
        while len(results) < self.size:
            for rank in sorted(set(range(self.size)) - results.keys()):
                self.rank, self._steps, layer = rank, count(), layers[rank]
                try:
                    # Some all-to-all layers write to their input.
                    results[rank] = layer(*(each.clone() for each in batches[rank]))
                except _WaitingError:
                    if shared := layer.runner.shared_experts:
                        shared._output = [None, None]
        return torch.cat([results[rank] for rank in range(self.size)])
