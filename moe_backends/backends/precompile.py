"""Fills the kernel cache from several processes, since the compiler uses one core."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from filelock import FileLock

from moe_backends.kernels.cache import compiled, entry_path
from moe_backends.kernels.plan import Plan
from moe_backends.settings import settings

Job = tuple[Plan, int]
"""With the SM of its machine code."""

_MOST_PROCESSES = 8


def precompile(jobs: Iterable[Job]) -> None:
    """Only a head start: whatever fails here, `compiled` tries again and reports."""
    missing = [job for job in dict.fromkeys(jobs) if not os.path.exists(entry_path(*job))]
    count = min(len(missing), len(os.sched_getaffinity(0)) // 2, _MOST_PROCESSES)
    if count < 2:
        return
    folder = settings().cache_dir
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One of a machine's ranks starts processes. The others wait at the entries' own locks.
        with (
            FileLock(folder / "precompile.lock", blocking=False),
            ThreadPoolExecutor(count) as pool,
        ):
            list(pool.map(_in_a_process, (missing[at::count] for at in range(count))))


def _in_a_process(jobs: list[Job]) -> None:
    # Not `multiprocessing`, which vLLM's daemonic workers may not use.
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        # The DSL's default without a GPU; each job names its own SM. Left to find that out from
        # a driver that shows no device, it calls `cuInit` until Python's recursion limit.
        "CUTE_DSL_ARCH": "sm_100a",
        "MOEB_CACHE_DIR": str(settings().cache_dir),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-P", "-m", __name__]
    subprocess.run(command, input=pickle.dumps(jobs), env=environment, capture_output=True)


if __name__ == "__main__":
    for each in pickle.load(sys.stdin.buffer):
        compiled(*each)
