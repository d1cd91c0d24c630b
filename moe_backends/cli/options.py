"""The options that commands share."""

import re
from itertools import combinations
from typing import Annotated

import typer

from moe_backends.arch import SM_OF_GPU, device_sm, pick_device
from moe_backends.cli.console import CommandError, as_command_error

MODEL_HELP = (
    "A bundled shape, a model folder, a config.json, a hub name, or "
    "experts,top_k,hidden,intermediate,format. Append :tp8 for one of 8 ranks."
)
_MOST_TOKENS = 2**20
_SMS = range(50, 1000)

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
Backend = Annotated[str, typer.Option(help="A backend's name, or auto.")]
Tokens = Annotated[list[str], typer.Option(metavar="N,...", help="Batch sizes.")]
TensorParallel = Annotated[
    int, typer.Option("--tp", help="Take one rank's share of a layer split this many ways.")
]
ExpertParallel = Annotated[
    int, typer.Option("--ep", help="Deal whole experts out to this many ranks.")
]
Gpu = Annotated[str | None, typer.Option(metavar="NAME", help="A GPU, such as h100.")]
Sm = Annotated[int | None, typer.Option(help="A compute capability without its dot, such as 90.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def listed(values: list[str]) -> list[str]:
    """The items of an option that is repeated, holds commas, or both. Each comes once."""
    items = ",".join(values).replace(",", " ").split()
    if not items:
        raise CommandError("an option is empty; expected one or more values, separated by commas")
    return list(dict.fromkeys(items))


def token_counts(values: list[str]) -> list[int]:
    items = listed(values)
    for item in items:
        if not (re.fullmatch(r"\d{1,9}", item) and 1 <= int(item) <= _MOST_TOKENS):
            raise CommandError(f"--tokens is {item!r}, expected a number from 1 to {_MOST_TOKENS}")
    return [int(item) for item in items]


def backend_name(name: str) -> str:
    """The name as the backend spells it."""
    from moe_backends.registry import AUTO, find_backend

    with as_command_error():
        backend = find_backend(name)
    return backend.name if backend else AUTO


def target_sm(gpu: str | None, sm: int | None) -> int | None:
    """The SM that `--gpu` or `--sm` names, or else this machine's if it has a GPU."""
    if gpu is not None and sm is not None:
        raise CommandError("give --gpu or --sm, but not both")
    if gpu is not None:
        return _sm_of_gpu(gpu)
    if sm is not None and sm not in _SMS:
        raise CommandError(f"--sm is {sm}, expected a compute capability without its dot, as in 90")
    return sm or device_sm(pick_device())


def _sm_of_gpu(gpu: str) -> int:
    """A known name may stand among other words, as in nvidia-smi's NVIDIA A100-SXM4-80GB."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    names = {"".join(words[start:end]) for start, end in combinations(range(len(words) + 1), 2)}
    sms = {sm for name, sm in SM_OF_GPU.items() if name in names}
    if len(sms) != 1:
        raise CommandError(f"unknown GPU {gpu!r}; give --sm, or one of {', '.join(SM_OF_GPU)}")
    return sms.pop()
