"""Runs work that may crash or hang in processes of its own."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Failure(Exception):
    """The work did not return."""


class Worker:
    """One process, replaced after any failure, since a GPU fault spoils all its later work."""

    def __init__(self, start: Callable[..., object], *arguments: Any) -> None:
        """`start` runs in each new process, with no time limit. Its errors are no `Failure`."""
        self._start, self._arguments = start, arguments
        self._pool: ProcessPoolExecutor | None = None

    def call(self, seconds: float, work: Callable[..., T], *arguments: Any) -> T:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"))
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
            reason = "its process crashed" if crashed else f"{type(error).__name__}: {first_line}"
        self.close()
        raise Failure(reason)

    def close(self) -> None:
        if self._pool is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
