"""`moe-backends bench`: how near is each backend to the least time that this GPU allows?"""

from typing import Annotated

import typer

from moe_backends.cli import options
from moe_backends.cli.console import CommandError, console, note, one_line_messages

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
    json: options.Json = False,
) -> None:
    """Time backends against this GPU's floor.

    Layers have random weights, and are timed from router logits to output.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        counts = options.token_counts(tokens)
        backends = [options.backend_name(name) for name in options.listed(backend)]
        if not 0 <= skew <= 100:
            raise CommandError(f"--skew is {skew}, expected a number from 0 to 100")
        subjects = [Subject.parse(model, tp) for model in models or DEFAULT_MODELS]

        from moe_backends.arch import pick_device
        from moe_backends.cli import report, workload
        from moe_backends.cli.floor import Rates
        from moe_backends.cli.measure import measure
        from moe_backends.trials.inputs import random_weights

        device = pick_device()
        if device.type == "cpu" and not models:
            raise CommandError("no GPU was found; name a small layer to time it on the CPU")
        for subject in subjects:
            workload.require_memory(subject.config, max(counts), device)
        if device.type == "cpu":
            note("No GPU was found, so layers run on the CPU, and there is no floor.")
        rates = Rates.measure() if device.type == "cuda" else None
        if not json:
            typer.echo(f"Device: {report.device_name(device)}" + (f"\n{rates}" if rates else ""))

        layers = []
        for subject in subjects:
            with console(stderr=True).status("Timing (a kernel's first use compiles it)"):
                weights = random_weights(subject.config, device)
                results = [
                    result
                    for name in backends
                    for result in measure(subject.config, weights, name, counts, skew, rates)
                ]
                del weights
            results.sort(key=lambda result: result.tokens)
            layers.append(report.LayerReport(subject.name, subject.config, "random", results))
            if not json:
                report.print_table(layers[-1])
        if json:
            name = report.device_name(device)
            report.print_json(device=name, rates=rates, skew=skew, layers=layers)
        report.require_right(layers)
