"""`moe-backends run`: is this layer right on this machine?"""

from typing import Annotated

import typer

from moe_backends.cli import options
from moe_backends.cli.console import CommandError, console, note, one_line_messages

DEFAULT_TOKENS = ["1,16,256"]


def run(
    model: options.Model = "granite-3.1-1b",
    backend: options.Backend = "auto",
    tokens: options.Tokens = DEFAULT_TOKENS,
    tp: options.TensorParallel = 1,
    layer: Annotated[
        int | None, typer.Option(help="The layer to read; by default the first with experts.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Take only the model's shape.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Run one layer and check it against the reference.

    A model folder or hub name is run with its real weights.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        counts, backend = options.token_counts(tokens), options.backend_name(backend)
        subject = Subject.parse(model, tp)

        from moe_backends.arch import pick_device
        from moe_backends.call import Weights
        from moe_backends.cli import report, workload
        from moe_backends.cli.measure import Trial
        from moe_backends.models.checkpoint import read_weights
        from moe_backends.trials import inputs

        config, device = subject.config, pick_device()
        workload.require_memory(config, max(counts), device)
        if subject.files and subject.files.holds_weights and not random_weights:
            stored = read_weights(subject.files, subject.whole, subject.tp_size, layer)
            kind = "real"
            weights = Weights._make(t if t is None else t.to(device) for t in stored)
        elif layer is not None:
            raise CommandError("--layer needs the real weights of a model folder or a hub name")
        else:
            kind, weights = "random", inputs.random_weights(config, device)
        if device.type == "cpu":
            note("No GPU was found, so the layer runs on the CPU, in plain torch.")

        with console(stderr=True).status("Running (a kernel's first use compiles it)"):
            results = list(Trial(config, weights).of_backend(backend, counts))
        layer_report = report.LayerReport(subject.name, config, kind, results)
        if json:
            report.print_json(device=report.device_name(device), layers=[layer_report])
        else:
            typer.echo(f"Device: {report.device_name(device)}")
            report.print_table(layer_report)
        report.require_right([layer_report])
