"""The disk cache of compiled kernels, as several processes meet it."""

import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from moe_backends import MoEConfig
from moe_backends.backends.precompile import precompile
from moe_backends.kernels import build, cache
from moe_backends.kernels.plan import DensePlan

PLAN = DensePlan(MoEConfig(num_experts=4, top_k=2, hidden_size=64, intermediate_size=32), tokens=1)
WORKER = f"""
import os, signal, sys
from moe_backends.arch import Features
from moe_backends.config import MoEConfig, Routing
from moe_backends.kernels import build, cache
from moe_backends.kernels.plan import DensePlan

stock = build.build
build.build = lambda *args: print("compiled") or stock(*args)
if "killed" in sys.argv:
    os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
assert callable(cache.compiled({PLAN!r}, 90))
"""


@pytest.fixture
def folder(tmp_path, set_env):
    set_env(MOEB_CACHE_DIR=str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    stock, built = build.build, []
    monkeypatch.setattr(build, "build", lambda *args: built.append(args) or stock(*args))
    return built


def load():
    """As a new process would."""
    return cache.compiled.__wrapped__(PLAN, 90)


def start(*arguments):
    command = [sys.executable, "-c", WORKER, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_an_entry_is_built_once_in_a_private_folder(folder, builds):
    assert callable(load()) and callable(load())
    assert len(builds) == 1
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 with objdump"
)
def test_an_entry_needs_no_more_than_the_oldest_cpu_has(folder):
    """`warmup` runs on one machine, and the server on another."""
    load()
    command = ["objdump", "-d", "--no-show-raw-insn", cache.entry_path(PLAN, 90)]
    used = set(re.findall(r":\t(\w+)", subprocess.check_output(command, text=True)))
    assert "call" in used or "callq" in used
    assert not [name for name in used if re.fullmatch(r"v.*|(sh[lr]|sar|mul)x", name)]


def test_the_key_holds_the_plan_the_sm_and_the_toolchain(monkeypatch, tmp_path):
    paths = {cache.entry_path(PLAN, 90), cache.entry_path(PLAN, 100)}
    paths.add(cache.entry_path(replace(PLAN, dependent_launch=False), 90))
    monkeypatch.setattr(cache, "toolchain", cache.toolchain.__wrapped__)
    monkeypatch.setattr(cache, "version", lambda name: "99")
    paths.add(cache.entry_path(PLAN, 90))
    package = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "package")
    monkeypatch.setattr(cache, "__file__", str(package / "kernels" / "cache.py"))
    for source in ("kernels/grouped/sort.py", "hadamard.py"):
        (package / source).write_text("")
        paths.add(cache.entry_path(PLAN, 90))
    assert len(paths) == 6


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:5000], lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    load()
    entry = cache.entry_path(PLAN, 90)
    entry.write_bytes(damage(entry.read_bytes()))
    assert callable(load()) and callable(load())
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(folder, builds, caplog):
    folder.write_text("Permissions would not stop root, but a file in the folder's place does.")
    assert callable(load())
    assert len(builds) == 1
    assert "compiled at every start" in caplog.text


def test_eight_processes_share_one_build_after_a_writer_was_killed(folder):
    assert start("killed").wait() < 0
    workers = [start() for _ in range(8)]
    outputs = [worker.communicate()[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0] * 8
    assert "".join(outputs).count("compiled") == 1


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))


JOBS = [(PLAN, 90), (replace(PLAN, stages=3), 90)]


def test_other_processes_compile_ahead_and_leave_a_failure_to_this_one(folder, builds, many_cores):
    precompile([*JOBS, (PLAN, 1)])
    assert all(callable(cache.compiled.__wrapped__(*job)) for job in JOBS)
    assert not builds and not cache.entry_path(PLAN, 1).exists()
    assert folder.stat().st_mode & 0o077 == 0


def test_only_one_rank_starts_processes(folder, many_cores):
    folder.mkdir()
    with FileLock(folder / "precompile.lock"):
        precompile(JOBS)
    assert not list(folder.glob("*.o"))
