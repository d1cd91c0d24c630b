"""The layer that a MODEL argument names."""

import re
from dataclasses import dataclass
from typing import Self, get_args

from moe_backends.cli.console import CommandError
from moe_backends.config import MoEConfig, QuantMode
from moe_backends.models.description import read_config, shard
from moe_backends.models.files import ModelFiles

_RANKS = re.compile(r"(.+):tp(\d{1,9})")
_SHAPE = re.compile(r"-?\d+\s*,.*")
_SIZES = ("num_experts", "top_k", "hidden_size", "intermediate_size")
_FORMATS = {"bf16": {"dtype": "bfloat16"}, "fp16": {"dtype": "float16"}} | {
    quant: {"quant": quant} for quant in get_args(QuantMode)
}


@dataclass(frozen=True)
class Subject:
    name: str
    whole: MoEConfig
    tp_size: int
    ep_size: int
    shares: tuple[MoEConfig, ...]
    """Each distinct share of `whole` that a rank holds, rank 0's first."""
    files: ModelFiles | None

    @property
    def config(self) -> MoEConfig:
        return self.shares[0]

    @classmethod
    def parse(cls, model: str, tp_size: int, ep_size: int = 1) -> Self:
        """A `:tpN` at the end of `model` wins over `tp_size`."""
        if suffixed := _RANKS.fullmatch(model):
            model, tp_size = suffixed[1], int(suffixed[2])
        files = None if _SHAPE.fullmatch(model) else ModelFiles(model)
        whole = read_config(files) if files else _parse_shape(model)
        if ep_size != 1:
            if tp_size not in (1, ep_size):
                raise CommandError(
                    f"--tp {tp_size} does not go with --ep {ep_size}: vLLM deals whole experts "
                    "out to all of its ranks, so give --ep alone"
                )
            return cls(model, whole, 1, ep_size, _deal_experts(whole, ep_size), files)
        name = model if tp_size == 1 else f"{model}:tp{tp_size}"
        return cls(name, whole, tp_size, 1, (shard(whole, tp_size),), files)


def _deal_experts(whole: MoEConfig, ranks: int) -> tuple[MoEConfig, ...]:
    """As in vLLM, the first ranks take one more each of the experts that are left over."""
    experts = whole.num_experts
    if not 1 <= ranks <= experts:
        raise CommandError(f"--ep is {ranks}, expected a number from 1 to the {experts} experts")
    return tuple(
        whole.model_copy(update={"num_experts": count, "num_global_experts": experts})
        for count in dict.fromkeys((-(-experts // ranks), experts // ranks))
    )


def _parse_shape(text: str) -> MoEConfig:
    *sizes, stored = (part.strip().lower() for part in text.split(","))
    if len(sizes) != len(_SIZES):
        raise CommandError(
            f"{text} is not experts,top_k,hidden,intermediate,format, as in 128,8,2048,768,bf16"
        )
    if stored not in _FORMATS:
        raise CommandError(f"unknown format {stored!r}; choose from {', '.join(_FORMATS)}")
    return MoEConfig.model_validate(dict(zip(_SIZES, sizes, strict=True)) | _FORMATS[stored])
