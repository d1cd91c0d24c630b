"""Grouped GEMMs on 16-bit tensor cores. Quantized weights are decoded in registers."""

from typing import get_args

from moe_backends.backends.grouped import GroupedBackend
from moe_backends.config import QuantMode


class CutlassMoE(GroupedBackend):
    name = "cutlass"
    SUPPORTED_QUANT_MODES = frozenset(get_args(QuantMode))
    PRIORITY = 10
