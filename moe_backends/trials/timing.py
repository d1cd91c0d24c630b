"""Times calls on the GPU and on the host."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_REPLAYS, _WARM_REPLAYS, _HOST_CALLS = 11, 2, 50


class Inputs(NamedTuple):
    x: Tensor
    logits: Tensor


Layer = Callable[[Tensor, Tensor], Tensor]


class Timing(NamedTuple):
    microseconds: float
    output: Tensor
    """Of the last inputs, from the code that was timed."""


class Graph:
    """Work captured in a CUDA graph, so that its time holds none of the host's."""

    def __init__(self, work: Callable[[], Tensor]) -> None:
        # Libraries set up a stream on its first use, which cannot be captured.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            work()
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self.result = work()

    def replay(self) -> None:
        self._graph.replay()

    def microseconds(self) -> float:
        """The median time of a replay."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * _REPLAYS)]
        spans = list(zip(marks[::2], marks[1::2], strict=True))
        for _ in range(_WARM_REPLAYS):
            self.replay()
        for start, end in spans:
            start.record()
            self.replay()
            end.record()
        torch.cuda.synchronize()
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in spans)


def time_in_graph(layer: Layer, calls: Sequence[Inputs]) -> Timing:
    """The GPU time of one call among several, each of which reads other experts.

    A plain kernel writes each call's logits, as a model's router does. That keeps one call from
    overlapping the next, and its time is subtracted.
    """
    # The last call is captured on zeros, so an output that a replay does not recompute is wrong.
    last = Inputs(*map(torch.zeros_like, calls[-1]))

    def graph_of(step: Layer) -> Graph:
        return Graph(lambda: [step(x, logits + 0.0) for x, logits in (*calls[:-1], last)][-1])

    layers, routers = graph_of(layer), graph_of(lambda x, logits: logits)
    last.x.copy_(calls[-1].x)
    last.logits.copy_(calls[-1].logits)
    microseconds = (layers.microseconds() - routers.microseconds()) / len(calls)
    layers.result.fill_(torch.nan)
    layers.replay()
    return Timing(microseconds, layers.result.clone())


def time_eagerly(layer: Layer, inputs: Inputs) -> Timing:
    """The wall time of a second call, for a layer that no graph can hold."""
    for _ in range(2):
        start = time.perf_counter()
        output = layer(*inputs)
        if output.is_cuda:
            torch.cuda.synchronize()
    return Timing(1e6 * (time.perf_counter() - start), output)


def host_microseconds(layer: Layer, inputs: Inputs) -> float:
    """How long an eager call keeps Python busy. Too few are made to fill the launch queue."""
    seconds = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        layer(*inputs)
        seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(seconds)
