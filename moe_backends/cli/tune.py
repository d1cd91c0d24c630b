"""`moe-backends tune`: which plans are the fastest for this layer on this GPU?"""

import time
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

import typer

from moe_backends.cli import options
from moe_backends.cli.console import CommandError, note, one_line_messages, progress_bar

if TYPE_CHECKING:
    from moe_backends.tuning.table import Table
    from moe_backends.tuning.tuner import Tuner


def tune(
    model: options.Model,
    tp: options.TensorParallel = 1,
    ep: options.ExpertParallel = 1,
    restart: Annotated[
        bool, typer.Option("--restart", help="Forget what an interrupted run had found.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Time every candidate plan on this GPU, and store the fastest.

    An interrupted run goes on where it stopped.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        subject = Subject.parse(model, tp, ep)

        from moe_backends.arch import device_sm, gpu_name, pick_device
        from moe_backends.cli import report, workload
        from moe_backends.settings import settings
        from moe_backends.tuning.tuner import Tuner

        device = pick_device()
        if (sm := device_sm(device)) is None or (gpu := gpu_name(sm)) is None:
            raise CommandError("no GPU was found, and tuning needs the one that will serve")
        if settings().disable:
            raise CommandError("MOEB_DISABLE is set, and tables are not used while it is")
        reports = []
        for config in subject.shares:
            tuner, start = Tuner(config, sm, gpu, resume=not restart), time.perf_counter()
            workload.require_memory(config, tuner.contests[-1].timed_at[-1], device)
            table = _with_progress(tuner)
            reports.append(_report(tuner, table) | {"seconds": time.perf_counter() - start})
            for name, reason in tuner.journal.dropped.items():
                note(f"warning: dropped {name}: {reason}")
            if not json:
                _print(f"{subject.name} on {gpu}", reports[-1])
        if json:
            report.print_json(model=subject.name, gpu=gpu, sm=sm, layers=reports)


def _with_progress(tuner: "Tuner") -> "Table":
    with progress_bar() as bar:
        task = bar.add_task("Starting", total=None)
        return tuner.run(
            lambda phase, done, total: bar.update(
                task, description=phase, completed=done, total=total
            )
        )


def _report(tuner: "Tuner", table: "Table") -> dict:
    ranges = [
        {
            "first": contest.tokens[0],
            "last": tuned.last,
            **tuned.choices[0].model_dump(),
            "untuned_microseconds": tuner.untuned_microseconds(contest),
        }
        for contest, tuned in zip(tuner.contests, table.ranges, strict=True)
    ]
    ratios = [
        r["untuned_microseconds"] / r["microseconds"] for r in ranges if r["untuned_microseconds"]
    ]
    gain = geometric_mean(ratios) if ratios else None
    return {"table": tuner.path, "ranges": ranges, "gain": gain, "dropped": tuner.journal.dropped}


def _print(title: str, found: dict) -> None:
    from moe_backends.cli.report import print_section

    rows = [
        (
            f"{each['first']} to {each['last']}" if each["last"] else f"{each['first']} and up",
            f"{each['microseconds']:.1f}",
            f"{each['untuned_microseconds']:.1f}" if each["untuned_microseconds"] else "",
            f"{each['backend']}: {each['plan']}",
        )
        for each in found["ranges"]
    ]
    print_section(title, [("tokens", "us", "untuned", "plan"), *rows])
    if found["gain"]:
        typer.echo(
            f"Without a table, calls take {found['gain']:.3f} times as long (geometric mean)."
        )
    typer.echo(f"Wrote {found['table']} in {found['seconds']:.0f} s")
