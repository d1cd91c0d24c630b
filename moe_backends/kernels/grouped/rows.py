"""The matrices of activations in global memory."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_backends.hadamard import LAYER_SEED, flipped_signs
from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, element, parts, select, split
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import store
from moe_backends.kernels.nibbles import interleaved
from moe_backends.kernels.numeric import pack_all, unpack
from moe_backends.kernels.plan import GroupedPlan
from moe_backends.kernels.projection import ACTIVATION_GROUP, Projection
from moe_backends.kernels.quantize import Piece, store_quantized
from moe_backends.kernels.rotation import Rotation


class Rows(NamedTuple):
    values: Value
    columns: int
    size: int = 2
    """Of one value: 1 for FP8, which has scales."""
    scales: Value = None
    interleaves: bool = False
    rotates: bool = False
    room: Value = None
    """The rows of one expert, where each expert's scales are stored by columns."""

    @property
    def pitch(self) -> int:
        return self.columns * self.size

    def address(self, row: Value, column: Value) -> Value:
        return element(element(self.values, column, self.size), row, self.pitch)

    def scale_address(self, row: Value, column: Value) -> Value:
        group, groups = split(column, ACTIVATION_GROUP)[0], parts(self.columns, ACTIVATION_GROUP)
        if self.room is None:
            return element(element(self.scales, group, 4), row, 4 * groups)
        expert, place = split(row, self.room)
        return element(self.scales, (expert * groups + group) * self.room + place, 4)

    def store(
        self, row: Value, column: Value, words: Sequence[Value], dtype: str, real: Value
    ) -> None:
        """Eight 16-bit values. Neighbouring lanes hold the next ones, and all call this."""
        target = self.address(row, column)
        if self.rotates:
            words = pack_all(Rotation(flipped_signs(LAYER_SEED))(unpack(words, dtype)), dtype)
        if self.size == 1:
            piece = Piece(unpack(words, dtype), target, real)
            store_quantized([piece], self.scale_address(row, column))
        else:
            store(target, *(interleaved(words) if self.interleaves else words), only_if=real)


def rows_for(projection: Projection, kernel: Kernel[GroupedPlan], args: Arguments) -> Rows:
    """What a projection reads: a row for each token or, for the second, for each sorted slot."""
    plan, name = kernel.plan, "converted" if projection.is_up else "inner"
    if projection.is_up and not plan.converts_input:
        return Rows(args.x, projection.depth)
    values = kernel.scratch(args, plan.input_buffer if projection.is_up else name)
    scales, room = kernel.scratch(args, f"{name}_scales"), None
    if plan.fp8_activations and projection.is_up:
        given = args.x_scale != 0
        values, scales = select(given, args.x, values), select(given, args.x_scale, scales)
        room = split(args.tokens, plan.config.num_experts)[0] if plan.masked else None
    size = 1 if plan.fp8_activations else 2
    columns = plan.stored_columns(projection)
    return Rows(values, columns, size, scales, plan.interleaves, plan.config.hadamard, room)
