"""`moe-backends bench`: how near is each backend to the least time that this GPU allows?"""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moe_backends.cli import options
from moe_backends.cli.console import CommandError, note, one_line_messages, progress_bar

if TYPE_CHECKING:
    import torch

    from moe_backends.cli.floor import Rates
    from moe_backends.cli.measure import Measurement
    from moe_backends.cli.subject import Subject

USUAL, NONE = "usual", "none"
DEFAULT_PEERS = [USUAL]
DEFAULT_BACKENDS = ["auto"]
DEFAULT_TOKENS = ["1,4,16,64,256,2048,8192"]
DEFAULT_MODELS = [
    "qwen3-30b",
    "qwen3-235b:tp8",
    "mixtral-8x7b:tp2",
    "qwen3-30b-fp8",
    "qwen3.5-35b-fp8",
    "qwen3.5-397b-fp8:tp8",
    "deepseek-v3:tp8",
]


def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"{options.MODEL_HELP} By default, seven published layers."),
    ] = None,
    backend: Annotated[
        list[str], typer.Option(metavar="NAME,...", help="Backends to time.")
    ] = DEFAULT_BACKENDS,
    tokens: options.Tokens = DEFAULT_TOKENS,
    tp: options.TensorParallel = 1,
    skew: Annotated[
        float, typer.Option(help="The spread of the experts' popularity; 0 is even, 1 is uneven.")
    ] = 0.0,
    peers: Annotated[
        list[str],
        typer.Option(metavar="NAME,...", help="Values of vLLM's --moe-backend, usual or none."),
    ] = DEFAULT_PEERS,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a chart, as PNG, SVG or PDF.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Time backends against this GPU's floor, and against vLLM's own.

    Layers have random weights, and are timed from router logits to output.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        counts = options.token_counts(tokens)
        backends = [options.backend_name(name) for name in options.listed(backend)]
        rivals = [name for name in map(str.lower, options.listed(peers)) if name != NONE]
        if not 0 <= skew <= 100:
            raise CommandError(f"--skew is {skew}, expected a number from 0 to 100")
        subjects = [Subject.parse(model, tp) for model in models or DEFAULT_MODELS]

        from moe_backends.arch import pick_device
        from moe_backends.cli import chart, report, workload
        from moe_backends.cli.floor import Rates
        from moe_backends.cli.peers import VllmTimer

        if plot:
            chart.require_drawable(plot)
        device = pick_device()
        if device.type == "cpu" and not models:
            raise CommandError("no GPU was found; name a small layer to time it on the CPU")
        for subject in subjects:
            workload.require_memory(subject.config, max(counts), device)
        if device.type == "cpu":
            note("No GPU was found, so layers run on the CPU, and there is no floor.")
        if USUAL in rivals and not (device.type == "cuda" and find_spec("vllm")):
            note("vLLM's usual backends are left out, since they need vLLM and a GPU.")
            rivals = [each for each in rivals if each != USUAL]
        rates = Rates.measure() if device.type == "cuda" else None
        name = report.device_name(device)
        if not json:
            typer.echo(f"Device: {name}" + (f"\n{rates}" if rates else ""))

        layers = []
        with VllmTimer(counts, skew, rates) as timer:
            for number, subject in enumerate(subjects, 1):
                layer = report.LayerReport(subject.name, subject.config, "random", [])
                flags = _flags(subject, backends, rivals)
                with progress_bar() as bar:
                    title = f"{subject.name} ({number} of {len(subjects)})"
                    task = bar.add_task(title, total=(len(backends) + len(flags)) * len(counts))
                    for result in _measure(subject, device, backends, counts, skew, rates):
                        layer.results.append(result)
                        bar.advance(task)
                    for flag in flags:
                        bar.update(task, description=f"{title}, {flag} in vLLM")
                        timer.add(layer.vllm, subject.config, flag)
                        bar.advance(task, len(counts))
                layer.results.sort(key=lambda result: result.tokens)
                layers.append(layer)
                if not json:
                    report.print_table(layer)
        if json:
            report.print_json(device=name, rates=rates, skew=skew, layers=layers)
        if plot:
            chart.draw(layers, name, plot)
        report.require_right(layers)


def _flags(subject: "Subject", backends: list[str], rivals: list[str]) -> list[str]:
    """The values of vLLM's `--moe-backend` to time: ours and its own, or none at all."""
    from moe_backends.cli.peers import USUAL_PEERS
    from moe_backends.vllm_plugin.flag import flag_value

    usual = USUAL_PEERS[subject.config.quant]
    theirs = [flag for rival in rivals for flag in (usual if rival == USUAL else [rival])]
    return list(dict.fromkeys([*map(flag_value, backends), *theirs])) if theirs else []


def _measure(
    subject: "Subject",
    device: "torch.device",
    backends: list[str],
    token_counts: list[int],
    skew: float,
    rates: "Rates | None",
) -> Iterator["Measurement"]:
    import torch

    from moe_backends.cli.measure import Trial
    from moe_backends.trials.inputs import random_weights

    trial = Trial(subject.config, random_weights(subject.config, device), skew, rates)
    for name in backends:
        yield from trial.of_backend(name, token_counts)
    # vLLM's process needs the room.
    del trial
    torch.cuda.empty_cache()
