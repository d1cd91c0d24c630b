"""The launch that sums each token's expert outputs, in float32 and in the order of its slots."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, element, parts, select, split
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import load_float, load_int, load_words, store
from moe_backends.kernels.numeric import fma, pack, unpack
from moe_backends.kernels.routing import has_logits
from moe_backends.kernels.threads import (
    from_lane,
    lane_index,
    start_next_kernel,
    thread_index,
    wait_for_inputs,
)

_LOADS = 10
"""The most that a thread keeps in flight."""


class Combine(Kernel):
    name = "combine"
    threads = 128

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.tokens * parts(self.config.hidden_size, 8 * self.threads), 1

    def run(self, args: Arguments, tensor_map: Any) -> None:
        config, lane = self.config, lane_index()
        pitch = 2 * config.hidden_size
        token, piece = split(cute.arch.block_idx()[0], parts(pitch, 16 * self.threads))
        offset = 16 * (piece * self.threads + thread_index())
        inside = offset < pitch
        # The sort ended before the down projection began, so the routes can be read at once.
        slot, has_slot = token * config.top_k + lane, lane < config.top_k
        weights = select(has_logits(args), self.scratch(args, "route_weights"), args.route_weights)
        my_row = load_int(element(self.scratch(args, "row_of_slot"), slot, 4), has_slot)
        my_weight = load_float(element(weights, slot, 4), has_slot)
        my_weight = select(my_row >= 0, my_weight, 0.0)
        outputs = element(self.scratch(args, "outputs"), offset, 1)
        wait_for_inputs()
        start_next_kernel()

        sums: list[Value] = [0.0] * 8
        for first in range(0, config.top_k, _LOADS):
            slots = range(first, min(first + _LOADS, config.top_k))
            rows = [from_lane(my_row, index) for index in slots]
            pieces = [load_words(element(outputs, r, pitch), 16, inside & (r >= 0)) for r in rows]
            for index, words in zip(slots, pieces, strict=True):
                weight, values = from_lane(my_weight, index), unpack(words, config.dtype)
                sums = [fma(weight, x, total) for x, total in zip(values, sums, strict=True)]
        words = [pack(sums[at], sums[at + 1], config.dtype) for at in range(0, 8, 2)]
        store(element(element(args.out, token, pitch), offset, 1), *words, only_if=inside)
