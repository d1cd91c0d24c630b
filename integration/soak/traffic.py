"""Clients that mix long prompts, long answers and requests that they walk away from."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from integration.granite.clients import HOST
from integration.granite.workload import MAX_LENGTH

# From one request to more than a graph holds, so that every backend and both launches are met.
CROWDS = (1, 3, 24, 150)
KINDS = ("prefill", "decode", "cancelled")


@dataclass(frozen=True)
class Traffic:
    port: int
    vocabulary: int

    def run(self, seconds: float, seed: int) -> Counter[str]:
        """Each crowd in turn, twice. Counts the requests, and raises the first one's error."""
        counts: Counter[str] = Counter()
        for turn, crowd in enumerate(2 * CROWDS):
            deadline = time.monotonic() + seconds / (2 * len(CROWDS))
            dice = [random.Random(f"{seed} {turn} {client}") for client in range(crowd)]
            with ThreadPoolExecutor(crowd) as pool:
                counts += sum(pool.map(self._client, dice, [deadline] * crowd), Counter())
        return counts

    def complete(self, prompt: list[int], length: int) -> list[int]:
        with closing(self._request(prompt, length)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {text}")
        tokens = json.loads(text)["choices"][0]["token_ids"]
        if len(tokens) != length:
            raise RuntimeError(f"the server gave {len(tokens)} tokens, expected {length}")
        return tokens

    def _client(self, dice: random.Random, deadline: float) -> Counter[str]:
        counts: Counter[str] = Counter()
        while time.monotonic() < deadline:
            kind = dice.choice(KINDS)
            longest = MAX_LENGTH - 8 if kind == "prefill" else 64
            prompt = dice.choices(range(self.vocabulary), k=dice.randint(1, longest))
            if kind == "cancelled":
                with closing(self._request(prompt, MAX_LENGTH - len(prompt))):
                    time.sleep(dice.uniform(0.02, 0.1))
            else:
                self.complete(prompt, dice.randint(1, 4 if kind == "prefill" else 128))
            counts[kind] += 1
        return counts

    def _request(self, prompt: list[int], length: int) -> HTTPConnection:
        sampling = {"max_tokens": length, "ignore_eos": True, "temperature": 0, "detokenize": False}
        body = json.dumps({"token_ids": prompt, "sampling_params": sampling})
        connection = HTTPConnection(HOST, self.port, timeout=60)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/inference/v1/generate", body, headers)
        return connection
