"""For weights as operand A: turns a tile's results into token rows in shared memory."""

from moe_backends.kernels.dsl import Value, select, split, when
from moe_backends.kernels.grouped.fragments import Core, Fragments
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.grouped.schedule import Job
from moe_backends.kernels.grouped.stages import MMA_THREADS, WARPGROUP, Stage
from moe_backends.kernels.memory import load_words, store, store_transposed, swizzled
from moe_backends.kernels.numeric import pack, unpack
from moe_backends.kernels.plan import STEP_BYTES, GroupedGemm
from moe_backends.kernels.quantize import Piece, store_quantized
from moe_backends.kernels.threads import lane_index, sync_team, thread_index
from moe_backends.kernels.weights import WeightTile

_CHUNK_TOKENS = 32


class StagedEpilogue:
    """Stages chunks in the tile's last stage, which spares shared memory for one more of those."""

    def __init__(
        self, gemm: GroupedGemm, weights: WeightTile, fragments: Fragments, target: Rows
    ) -> None:
        self.gemm, self.weights, self.fragments, self.target = gemm, weights, fragments, target
        self.projection = projection = gemm.projection
        self.quantizes = projection.gated and projection.fp8_activations
        # BF16 has the range for whatever is about to get a scale.
        self.dtype = "bfloat16" if self.quantizes else projection.config.dtype
        # The team is the threads that hold whole pieces of output rows between them.
        if self.quantizes:
            self.team, self.barrier, own = MMA_THREADS, 1, 0
        else:
            # A warpgroup overwrites only the weights that it alone read, and waits for no other.
            self.team, self.barrier = WARPGROUP, 2 + fragments.warpgroup
            own = fragments.group_weight_row
        self.first_column, self.staging = weights.locate(own)[0], own * STEP_BYTES
        self.columns = gemm.columns * self.team // MMA_THREADS
        self.pitch = max(2 * self.columns, 128)

    def run(self, stage: Stage, job: Job, tile: Value) -> None:
        outputs = self.fragments.outputs(self.weights)
        sync_team(self.barrier, self.team)
        for index, first in enumerate(range(0, self.gemm.tile.tokens, _CHUNK_TOKENS)):
            buffer = stage.weights + self.staging + index % 2 * _CHUNK_TOKENS * self.pitch
            chunk = [
                (token - first, column, cores)
                for (token, column), cores in outputs.items()
                if first <= token < first + _CHUNK_TOKENS
            ]
            with when(first < job.rows):
                for at in range(0, len(chunk), 4):
                    self._stage(buffer, chunk[at : at + 4])
                sync_team(self.barrier, self.team)
                start = tile * self.gemm.columns + self.first_column
                self._store(buffer, job.first_row + first, job.rows - first, start)

    def _stage(self, buffer: Value, outputs: list[tuple[int, int, list[Core]]]) -> None:
        matrix, row = split(lane_index(), 8)
        top, column = outputs[0][:2]
        down = 0
        for index, (token, offset, _) in enumerate(outputs[1:], 1):
            down = select(matrix == index, token - top, down)
            column = select(matrix == index, offset, column)
        column += self.weights.locate(self.fragments.warp_weight_row)[0] - self.first_column
        address = buffer + swizzled(row + down, column >> 3, self.pitch) + top * self.pitch
        words = [
            pack(self.fragments.results(cores, self.quantizes), self.dtype) for *_, cores in outputs
        ]
        store_transposed(address, words)

    def _store(self, buffer: Value, first_row: Value, rows: Value, first_column: Value) -> None:
        units = self.columns // 8
        row, unit = split(thread_index() & (self.team - 1), units)
        column = first_column + 8 * unit
        columns = self.projection.columns
        inside = columns % self.gemm.columns == 0 or column < columns
        passes = range(0, _CHUNK_TOKENS, self.team // units)
        pieces = [load_words(buffer + swizzled(row + at, unit, self.pitch), 16) for at in passes]
        first = self.target.address(first_row + row, column)
        for at, words in zip(passes, pieces, strict=True):
            real, target = (row < rows - at) & inside, first + at * self.target.pitch
            if self.quantizes:
                scale = self.target.scale_address(first_row + row + at, column)
                store_quantized([Piece(unpack(words, self.dtype), target, real)], scale)
            else:
                store(target, *words, only_if=real)
