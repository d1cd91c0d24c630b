"""`moe-backends warmup`: compile now what a server would compile as it starts."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from moe_backends.arch import sm_name
from moe_backends.cli import options
from moe_backends.cli.console import CommandError, console, note, one_line_messages


def warmup(
    model: options.Model,
    gpu: options.Gpu = None,
    sm: options.Sm = None,
    tp: options.TensorParallel = 1,
    ep: options.ExpertParallel = 1,
    backend: options.Backend = "auto",
    json: options.Json = False,
) -> None:
    """Fill the kernel cache for a model, as in a container build.

    It needs no GPU and reads no weights.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        backend, sm = options.backend_name(backend), options.target_sm(gpu, sm)
        if sm is None:
            raise CommandError("no GPU was found; name the one to compile for, as in --sm 90")
        subject = Subject.parse(model, tp, ep)

        from moe_backends.cli import report, workload
        from moe_backends.cli.serving import Serving, served_forms
        from moe_backends.factory import resolve
        from moe_backends.registry import find_backend
        from moe_backends.runner import Runner
        from moe_backends.settings import settings
        from moe_backends.tuning.lookup import tuned_gpus

        workload.require_plausible(subject.config)
        runners = []
        for config in (form for share in subject.shares for form in served_forms(share)):
            # The GPU that will serve may be any that has a table, or one that has none.
            for name in None, *tuned_gpus(config, sm):
                resolution = resolve(config, backend, sm, name)
                if not (reason := resolution.why_no_kernel(find_backend(backend))):
                    runners.append(Runner(config, resolution, sm))
        if not runners:
            raise CommandError(f"there is no kernel for this layer on {sm_name(sm)} ({reason})")
        if message := runners[0].resolution.fallback_message:
            note(f"warning: {message}")
        if reason := Serving.foretell(subject, backend, sm).left_to_vllm:
            note(f"warning: vLLM will not use these kernels: {reason}")

        folder, start = settings().cache_dir, time.perf_counter()
        before = _entries(folder)
        with _insisting_on_the_cache(), console(stderr=True).status("Compiling"):
            for runner in runners:
                runner.prepare()
        written, seconds = len(_entries(folder) - before), time.perf_counter() - start
        if json:
            report.print_json(
                model=subject.name,
                sm=sm,
                cache_dir=folder,
                layers=[{"config": r.config, "backends": r.resolution.describe()} for r in runners],
                written=written,
                seconds=seconds,
            )
        else:
            typer.echo(f"{subject.name} on {sm_name(sm)}: {runners[0].resolution.describe()}")
            typer.echo(f"New entries in {folder}: {written}, in {seconds:.1f} s")


def _entries(folder: Path) -> set[tuple[Path, int]]:
    """With their times, so that a damaged entry counts as new once it is replaced."""
    # Another process's draft, `*.draft.o`, may vanish at any moment.
    whole = (path for path in folder.glob("*.o") if path.suffixes == [".o"])
    return {(path, path.stat().st_mtime_ns) for path in whole}


@contextmanager
def _insisting_on_the_cache() -> Iterator[None]:
    """A server only warns of a cache that it cannot write. Here that defeats the purpose."""
    from moe_backends.kernels.cache import logger

    def fail(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            raise CommandError(f"{record.getMessage()}; set MOEB_CACHE_DIR to a writable folder")
        return True

    logger.addFilter(fail)
    try:
        yield
    finally:
        logger.removeFilter(fail)
