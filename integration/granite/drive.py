"""Start one engine, run the workloads on it, and leave the results in a folder."""

import json
import pickle
import sys
import time
from pathlib import Path

from integration.granite.clients import Library, Server
from integration.granite.workload import TRACED, WORKLOADS, Logprobs, Workload


def score(client: Library | Server, workload: Workload, vocabulary: int) -> Logprobs:
    sequences = workload.sequences(vocabulary)
    requests = [(each[: workload.prompt], workload.sampling(each)) for each in sequences]
    positions = []
    for start in range(0, len(requests), workload.requests):
        for prompt, output in client.generate(requests[start : start + workload.requests]):
            # The first output token comes from the prefill, not from a decode step.
            positions += output[1:] if workload.steps else prompt
    return positions


def main(way: str, model: str, moe_backend: str, results: str) -> None:
    began = time.monotonic()

    def save(name: str, value: object) -> None:
        # Renamed into place, because its reader takes the file as the sign that it is complete.
        partial = Path(results, f"{name}.partial")
        partial.write_bytes(pickle.dumps(value))
        partial.rename(partial.with_suffix(""))
        print(f"{name} saved after {time.monotonic() - began:.0f} s", flush=True)

    vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
    client = (
        Server(model, moe_backend)
        if way == "serve"
        else Library(model, moe_backend, compiles=way != "uncompiled")
    )
    save("startup", time.monotonic() - began)
    save("logprobs", {name: score(client, each, vocabulary) for name, each in WORKLOADS.items()})
    client.call_worker("start_kernel_trace")
    for workload in TRACED:
        score(client, workload, vocabulary)
    save("kernels", client.call_worker("stop_kernel_trace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
