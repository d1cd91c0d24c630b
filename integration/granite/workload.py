"""The tokens that every engine is made to follow, so that all are scored on the same ones."""

import random
from dataclasses import dataclass
from typing import Any

GRAPH_SIZES = [1, 4, 32, 128]
MAX_LENGTH = 1024
TOP_LOGPROBS = 16

Logprobs = list[dict[int, float]]
"""For each scored position of a sequence, the log-probabilities of the likeliest tokens."""


@dataclass(frozen=True)
class Workload:
    requests: int
    """At a time. Where this is no graph size, decode steps have padding rows."""
    rounds: int
    prompt: int
    steps: int
    """Decode steps to score. With none, the prompt is scored."""

    def sequences(self, vocabulary: int) -> list[list[int]]:
        tokens = random.Random(repr(self))
        length = self.prompt + self.steps + bool(self.steps)
        count = self.requests * self.rounds
        return [tokens.choices(range(vocabulary), k=length) for _ in range(count)]

    @property
    def scored(self) -> slice:
        """The positions whose predictions an engine returns."""
        return slice(self.prompt if self.steps else 0, -1)

    def sampling(self, sequence: list[int]) -> dict[str, Any]:
        options = {"temperature": 0.0, "detokenize": False}
        # One more than is scored, since the server may count the forced token among them.
        logprobs = TOP_LOGPROBS + 1
        if not self.steps:
            return options | {"max_tokens": 1, "prompt_logprobs": logprobs}
        forced = sequence[self.prompt :]
        return options | {
            "max_tokens": len(forced),
            "logprobs": logprobs,
            "trace_decode_token_ids": forced,
        }


WORKLOADS = {
    "prefill": Workload(requests=2, rounds=2, prompt=MAX_LENGTH - 1, steps=0),
    "decode_1": Workload(requests=1, rounds=4, prompt=8, steps=256),
    "decode_3": Workload(requests=3, rounds=2, prompt=8, steps=256),
    "decode_24": Workload(requests=24, rounds=1, prompt=8, steps=96),
    "decode_100": Workload(requests=100, rounds=1, prompt=8, steps=48),
}
TRACED = [Workload(1, 1, MAX_LENGTH - 1, 0), Workload(1, 1, 8, 4), Workload(24, 1, 8, 16)]
"""A short run under the profiler: one batch too large for a graph, and some that fit."""
