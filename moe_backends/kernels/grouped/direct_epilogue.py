"""For weights as operand B: stores a tile's results straight from the registers."""

from moe_backends.kernels.dsl import Value, select
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.memory import store
from moe_backends.kernels.numeric import pack_all, unpack
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.kernels.quantize import Piece, store_quantized
from moe_backends.kernels.weights import SPREAD_ROWS


class DirectEpilogue:
    """A thread holds two tokens. The weights' spread order gives it runs of eight columns."""

    def __init__(self, fragments: Fragments) -> None:
        self.fragments, self.weights = fragments, fragments.weights
        self.tokens = [fragments.token(down) for down in (0, 8)]
        """This thread's, in the tile."""

    def run(self, target: Rows, rows: list[Value], real: list[Value], tile: Value) -> None:
        """Store each of the thread's tokens, if it is real, to its row of the target."""
        weights, projection = self.weights, self.weights.projection
        column = tile * weights.columns + self.fragments.column(0)[0]
        outputs = self.fragments.outputs()
        for token, row, only_if in zip((0, 8), rows, real, strict=True):
            first, pieces = target.address(row, column), []
            for run in range(0, weights.columns, SPREAD_ROWS):
                cores = [outputs[token, at] for at in range(run, run + SPREAD_ROWS, 8)]
                values, kept = [x for core in cores for x in self.fragments.results(core)], only_if
                if 0 < projection.columns % weights.columns <= run:
                    # Past the last column lie other rows' weights, which must not set the scale.
                    inside = column + run < projection.columns
                    values, kept = [select(inside, x, 0.0) for x in values], only_if & inside
                if target.size == 1 and projection.config.batch_invariant:
                    # The staged epilogue quantizes what it has rounded like this.
                    values = unpack(pack_all(values, "bfloat16"), "bfloat16")
                pieces.append(Piece(values, first + run * target.size, kept))
            if target.size == 1:
                count = ACTIVATION_GROUP // SPREAD_ROWS
                for at in range(0, len(pieces), count):
                    scale = target.scale_address(row, column + at * SPREAD_ROWS)
                    store_quantized(pieces[at : at + count], scale)
            else:
                for piece in pieces:
                    words = pack_all(piece.values, projection.config.dtype)
                    store(piece.target, *words, only_if=piece.real)
