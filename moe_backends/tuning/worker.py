"""Runs work that may crash or hang in processes of its own."""

import ctypes
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from typing import Any, Self, TypeVar

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


class Failure(Exception):
    """The work did not return."""


class Worker:
    """One process, replaced after any failure, since a GPU fault spoils all its later work.

    The process ends with the thread that started it, however that ends.
    """

    def __init__(self, start: Callable[..., object], *arguments: Any) -> None:
        """`start` runs in each new process, with no time limit. Its errors are no `Failure`."""
        self._start, self._arguments = start, arguments
        self._pool: ProcessPoolExecutor | None = None
        self._pid: int | None = None

    def call(self, seconds: float, work: Callable[..., T], *arguments: Any) -> T:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"), _attach, (os.getpid(),))
            self._pid = self._pool.submit(os.getpid).result()
            self._pool.submit(self._start, *self._arguments).result()
        future = self._pool.submit(work, *arguments)
        try:
            error = future.exception(seconds)
        except TimeoutError:
            reason = f"it hung for {seconds:g} s"
        else:
            if error is None:
                return future.result()
            first_line = str(error).strip().partition("\n")[0]
            crashed = isinstance(error, BrokenProcessPool)
            if crashed:
                self._pid = None  # The number may soon be another process's.
            reason = "its process crashed" if crashed else f"{type(error).__name__}: {first_line}"
        self.close()
        raise Failure(reason)

    def kill(self) -> None:
        """End the work in hand. Any thread may call this."""
        pid, self._pid = self._pid, None
        if pid is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        if self._pool is not None:
            self.kill()
            self._pool.shutdown()
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _attach(parent: int) -> None:
    # Ctrl-C reaches the whole process group, and must not pass for a failure of the work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Only the OS can end a process that hangs in the driver after its parent was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    # Libraries log to stdout, which is for the parent's results.
    os.dup2(2, 1)
