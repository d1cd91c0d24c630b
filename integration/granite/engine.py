"""An engine in a process group of its own, so that several can start side by side."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from moe_backends.settings import OVERRIDE_VARIABLE

ROOT = Path(__file__).parents[2]


class Setup(NamedTuple):
    checkpoint: str
    moe_backend: str
    way: str = "library"
    disable: str = ""


class Engine:
    def __init__(self, setup: Setup, model: Path, folder: Path, log: Path) -> None:
        self.log = log
        self._folder = folder
        environment = os.environ | {
            "MOEB_DISABLE": setup.disable,
            OVERRIDE_VARIABLE: "",
            "OMP_NUM_THREADS": "2",
            "PYTHONUNBUFFERED": "1",
            "VLLM_CACHE_ROOT": str(folder / "cache"),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_LOGGING_LEVEL": "INFO",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_SERVER_DEV_MODE": "1" if setup.way == "serve" else "0",
        }
        arguments = [setup.way, str(model), setup.moe_backend, str(folder)]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "integration.granite.drive", *arguments],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def finish(self, deadline: float, result: str = "kernels") -> None:
        """Wait for the last result, up to a `time.monotonic()`."""
        last = self._folder / result
        while self._process.poll() is None and not last.exists() and time.monotonic() < deadline:
            time.sleep(0.2)

    def sleep_and_reload(self, model: Path, deadline: float) -> None:
        """Only once the others are idle: vLLM fails if the GPU's free memory falls meanwhile."""
        (self._folder / "next_model").symlink_to(model)
        self.finish(deadline, "after_level_2")

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def result(self, name: str) -> Any:
        path = self._folder / name
        if not path.exists():
            tail = "\n".join(line[:200] for line in self.log.read_text().splitlines()[-15:])
            raise RuntimeError(f"no {name}: it failed or ran out of time. {self.log} ends\n{tail}")
        return pickle.loads(path.read_bytes())
