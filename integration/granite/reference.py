"""The oracle, transformers in float32, and an engine's distance from it."""

from typing import Any

import torch
from torch import Tensor
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

from integration.granite.checkpoint import Checkpoint
from integration.granite.workload import TOP_LOGPROBS, WORKLOADS, Logprobs


def load_model(checkpoint: Checkpoint) -> Any:
    model, report = GraniteMoeForCausalLM.from_pretrained(
        None,
        config=GraniteMoeConfig.from_dict(dict(checkpoint.config)),
        state_dict=dict(checkpoint.tensors),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise ValueError(f"transformers could not load the checkpoint: {report}")
    return model


@torch.no_grad()
def exact_logprobs(checkpoint: Checkpoint, device: str) -> dict[str, Tensor]:
    """For each workload, [scored positions, vocabulary]."""
    model = load_model(checkpoint).to(device)
    tables = {}
    for name, workload in WORKLOADS.items():
        tokens = torch.tensor(workload.sequences(model.config.vocab_size), device=device)
        logits = model(tokens, use_cache=False).logits[:, workload.scored]
        tables[name] = logits.log_softmax(dim=-1).flatten(0, 1).cpu()
    return tables


def mean_error(result: Logprobs, exact: Tensor) -> float:
    """The mean absolute error of the likeliest tokens' log-probabilities.

    Rounding makes any engine pick another expert at a few near ties. Those positions would
    rule a mean of squares, while a median would miss a fault in one expert.
    """
    if len(result) != len(exact):
        raise ValueError(f"{len(result)} positions were scored, expected {len(exact)}")
    likeliest = [sorted(each, key=each.__getitem__)[-TOP_LOGPROBS:] for each in result]
    values = [[each[token] for token in row] for each, row in zip(result, likeliest, strict=True)]
    return (torch.tensor(values) - exact.gather(1, torch.tensor(likeliest))).abs().mean().item()
