"""The two ways to run vLLM, `LLM(...)` and `vllm serve`, behind one interface."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any

from integration.granite.workload import GRAPH_SIZES, MAX_LENGTH, Logprobs

Request = tuple[list[int], dict[str, Any]]
"""A prompt and its sampling parameters."""
Answer = tuple[Logprobs, Logprobs]
"""For the prompt from its second token on, and for the output."""

HOST = "127.0.0.1"
OPTIONS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "enable_trace_replay": True,
    "enable_prefix_caching": False,
    "max_model_len": MAX_LENGTH,
    "max_num_seqs": GRAPH_SIZES[-1],
    "max_num_batched_tokens": 2 * MAX_LENGTH,
    # Several engines share the GPU, so none may size its cache from the free memory.
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.05,
    # Rounding the logits to BF16 would hide the experts' error.
    "hf_overrides": {"head_dtype": "float32"},
    "compilation_config": {"cudagraph_capture_sizes": GRAPH_SIZES},
    "kernel_config": {"enable_flashinfer_autotune": False},
    "worker_extension_cls": "integration.granite.tracing.KernelTracing",
}
UNCOMPILED: dict[str, Any] = {
    "compilation_config": OPTIONS["compilation_config"]
    | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
}
"""Graphs for decode steps without torch.compile, which takes most of an engine's start."""


class Library:
    def __init__(self, model: str, moe_backend: str, compiles: bool = True, **more: Any) -> None:
        from vllm import LLM

        options = OPTIONS | ({} if compiles else UNCOMPILED) | more
        self.llm = LLM(model, moe_backend=moe_backend, **options)

    def generate(self, requests: list[Request]) -> list[Answer]:
        from vllm import SamplingParams

        def plain(positions: Any) -> Logprobs:
            return [{t: e.logprob for t, e in each.items()} for each in positions or [] if each]

        prompts: Any = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        sampling = [SamplingParams(**options) for _, options in requests]
        results = self.llm.generate(prompts, sampling, use_tqdm=False)
        return [(plain(each.prompt_logprobs), plain(each.outputs[0].logprobs)) for each in results]

    def call_worker(self, method: str) -> Any:
        return self.llm.collective_rpc(method)[0]


class Server:
    """Needs VLLM_SERVER_DEV_MODE=1 for the endpoints that take token ids and call the worker."""

    def __init__(self, model: str, moe_backend: str) -> None:
        with socket.create_server((HOST, 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        options = {"moe_backend": moe_backend, "host": HOST, "port": self.port} | OPTIONS
        server = subprocess.Popen(command + command_line(options))
        while not self._is_ready():
            if server.poll() is not None:
                raise RuntimeError(f"vllm serve exited with status {server.returncode}")
            time.sleep(0.5)

    def generate(self, requests: list[Request]) -> list[Answer]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(self._generate, requests))

    def call_worker(self, method: str) -> Any:
        return self._send("POST", "/collective_rpc", {"method": method})["results"][0]

    def _generate(self, request: Request) -> Answer:
        body = {"token_ids": request[0], "sampling_params": request[1]}
        reply = self._send("POST", "/inference/v1/generate", body)
        prompt = reply.get("prompt_logprobs") or []
        output = (reply["choices"][0].get("logprobs") or {}).get("content") or []
        return (
            [{int(token): e["logprob"] for token, e in each.items()} for each in prompt if each],
            [{e["token_id"]: e["logprob"] for e in each["top_logprobs"]} for each in output],
        )

    def _is_ready(self) -> bool:
        try:
            self._send("GET", "/health")
        except ConnectionError:
            return False
        return True

    def _send(self, verb: str, path: str, body: object = None) -> Any:
        connection = HTTPConnection(HOST, self.port)
        try:
            content = None if body is None else json.dumps(body)
            connection.request(verb, path, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text}")
        return json.loads(text or "null")


def command_line(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words
