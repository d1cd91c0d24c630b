"""`moe-backends warmup`: compile now what a server would compile as it starts."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from moe_backends.arch import sm_name
from moe_backends.cli import options
from moe_backends.cli.console import CommandError, console, note, one_line_messages

BatchInvariant = Annotated[
    bool,
    typer.Option(
        "--batch-invariant",
        envvar="VLLM_BATCH_INVARIANT",
        help="Compile for a server that runs with VLLM_BATCH_INVARIANT=1.",
    ),
]
LowLatency = Annotated[
    bool,
    typer.Option(
        "--low-latency", help="Also compile for --all2all-backend deepep_low_latency. Needs --ep."
    ),
]


def warmup(
    model: options.Model,
    gpu: options.Gpu = None,
    sm: options.Sm = None,
    tp: options.TensorParallel = 1,
    ep: options.ExpertParallel = 1,
    backend: options.Backend = "auto",
    batch_invariant: BatchInvariant = False,
    low_latency: LowLatency = False,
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
        if low_latency and (ep == 1 or len(subject.shares) > 1):
            experts = subject.whole.num_experts
            raise CommandError(
                f"--low-latency needs an --ep above 1 that divides {experts} experts"
            )

        from moe_backends.cli import report, workload
        from moe_backends.cli.serving import Serving, served_layers
        from moe_backends.masked_runner import MaskedRunner
        from moe_backends.runner import Runner
        from moe_backends.settings import settings

        workload.require_plausible(subject.config)
        layers = served_layers(subject, backend, sm, batch_invariant)
        runners = [Runner(*layer, sm) for layer in layers]
        masked = [MaskedRunner(*layer, sm) for layer in layers if low_latency]
        if message := runners[0].resolution.fallback_message:
            note(f"warning: {message}")
        if reason := Serving.foretell(subject, backend, sm, batch_invariant).left_to_vllm:
            note(f"warning: vLLM will not use these kernels: {reason}")

        folder, start = settings().cache_dir, time.perf_counter()
        before = _entries(folder)
        with _insisting_on_the_cache(), console(stderr=True).status("Compiling"):
            for prepare in [each.prepare for each in runners] + [each.prepare for each in masked]:
                prepare()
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
            if masked:
                typer.echo(f"With low latency: {masked[0].backend.name}")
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
