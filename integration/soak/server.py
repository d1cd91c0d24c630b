"""`vllm serve` in a process group of its own, with its log in a file."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from integration.granite.clients import HOST, OPTIONS, Server, command_line
from integration.granite.engine import ROOT
from moe_backends.settings import OVERRIDE_VARIABLE


class RunningServer(Server):
    def __init__(self, port: int) -> None:
        self.port = port

    def metric(self, name: str, label: str = "") -> float:
        """The sum of its series that have this label."""
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        series = [line for line in lines if line.startswith(name + "{") and label in line]
        if not series:
            raise KeyError(f"the server has no metric {name} {label}")
        return sum(float(line.rpartition(" ")[2]) for line in series)


@contextmanager
def serving(model: Path, log: Path, seconds_to_start: float) -> Iterator[RunningServer]:
    with socket.create_server((HOST, 0)) as free:
        server = RunningServer(free.getsockname()[1])
    options = OPTIONS | {
        "moe_backend": "moeb",
        "host": HOST,
        "port": server.port,
        "worker_extension_cls": "integration.soak.worker.Gauges",
        "disable_uvicorn_access_log": True,
        # Dev mode would log an error for a client that leaves before its body is read.
        "log_error_stack": False,
    }
    environment = os.environ | {
        "MOEB_STRICT": "1",
        OVERRIDE_VARIABLE: "",
        "PYTHONUNBUFFERED": "1",
        "VLLM_HOST_IP": HOST,
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command + command_line(options),
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + seconds_to_start
        while not server._is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vllm serve did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
