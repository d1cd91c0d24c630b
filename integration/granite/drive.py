"""Start one engine, run the workloads on it, and leave the results in a folder."""

import json
import pickle
import sys
import time
import traceback
from collections.abc import Callable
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


def score_all(client: Library | Server, vocabulary: int) -> dict[str, Logprobs]:
    return {name: score(client, each, vocabulary) for name, each in WORKLOADS.items()}


def start(way: str, model: str, moe_backend: str) -> tuple[Library | Server, bool]:
    """The engine, and whether it can sleep."""
    if way == "serve":
        return Server(model, moe_backend), False
    if way == "sleeping":
        try:
            return Library(model, moe_backend, enable_sleep_mode=True), True
        except Exception:
            # Only the tests of sleep should fail for that.
            traceback.print_exc()
    return Library(model, moe_backend, compiles=way != "uncompiled"), False


def sleep_twice(
    client: Library, vocabulary: int, results: Path, save: Callable[[str, object], None]
) -> None:
    """`Engine.sleep_and_reload` names the checkpoint to wake up with."""
    while not (results / "next_model").exists():
        time.sleep(0.2)
    client.llm.sleep(level=1)
    client.llm.wake_up()
    save("after_level_1", score(client, WORKLOADS["decode_1"], vocabulary))
    client.llm.sleep(level=2)
    client.llm.wake_up()
    path = str((results / "next_model").resolve())
    client.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    save("after_level_2", score_all(client, vocabulary))


def main(way: str, model: str, moe_backend: str, results: str) -> None:
    began = time.monotonic()

    def save(name: str, value: object) -> None:
        # Renamed into place, because its reader takes the file as the sign that it is complete.
        partial = Path(results, f"{name}.partial")
        partial.write_bytes(pickle.dumps(value))
        partial.rename(partial.with_suffix(""))
        print(f"{name} saved after {time.monotonic() - began:.0f} s", flush=True)

    vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
    client, sleeps = start(way, model, moe_backend)
    save("startup", time.monotonic() - began)
    save("logprobs", score_all(client, vocabulary))
    client.call_worker("start_kernel_trace")
    for workload in TRACED:
        score(client, workload, vocabulary)
    save("kernels", client.call_worker("stop_kernel_trace"))
    if sleeps:
        assert isinstance(client, Library)
        sleep_twice(client, vocabulary, Path(results), save)


if __name__ == "__main__":
    main(*sys.argv[1:])
