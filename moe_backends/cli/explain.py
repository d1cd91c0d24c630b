"""`moe-backends explain`: what will run for this model on that GPU?"""

from moe_backends.cli import options
from moe_backends.cli.console import note, one_line_messages

DEFAULT_SM = 90
DEFAULT_TOKENS = ["8192"]


def explain(
    model: options.Model,
    gpu: options.Gpu = None,
    sm: options.Sm = None,
    tp: options.TensorParallel = 1,
    ep: options.ExpertParallel = 1,
    backend: options.Backend = "auto",
    tokens: options.Tokens = DEFAULT_TOKENS,
    json: options.Json = False,
) -> None:
    """Say which backends will run a model, and how to serve it.

    It needs no GPU, reads no weights and compiles nothing.
    """
    from moe_backends.cli.subject import Subject

    with one_line_messages():
        counts, backend = options.token_counts(tokens), options.backend_name(backend)
        sm, subject = options.target_sm(gpu, sm), Subject.parse(model, tp, ep)

        from moe_backends.cli import report, workload
        from moe_backends.cli.explanation import Explanation

        workload.require_plausible(subject.config)
        explanation = Explanation.of(subject, backend, sm or DEFAULT_SM, counts)
        if sm is None:
            note(f"No GPU was found, so this is for SM {DEFAULT_SM}; --gpu or --sm names another.")
        if json:
            report.print_json(**vars(explanation))
        else:
            explanation.print()
