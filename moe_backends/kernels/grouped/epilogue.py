"""Activates a tile's sums, turns them into token rows in shared memory, and stores these."""

from typing import NamedTuple

from moe_backends.kernels.dsl import WARP, Value, element, parts, select, split, when
from moe_backends.kernels.grouped.fragments import Core, Fragments
from moe_backends.kernels.grouped.gather import Rows
from moe_backends.kernels.grouped.schedule import Job
from moe_backends.kernels.grouped.stages import MMA_THREADS, MMA_WARPGROUPS, WARPGROUP, Stage
from moe_backends.kernels.memory import load_words, store, store_matrices, swizzled
from moe_backends.kernels.numeric import pack, swiglu
from moe_backends.kernels.plan import ACTIVATION_GROUP, STEP_BYTES, GroupedGemm
from moe_backends.kernels.quantize import store_quantized
from moe_backends.kernels.threads import lane_index, sync_team, sync_warp, thread_index
from moe_backends.kernels.weights import WeightTile


class Team(NamedTuple):
    """The threads that hold whole pieces of output rows, and move them a chunk at a time."""

    threads: int
    chunk_tokens: int
    chunk_columns: int
    first_column: Value
    staging: Value
    """Its offset in the held stage."""
    buffers: int


class Epilogue:
    """Stages chunks in the tile's last stage, which spares shared memory for one more of those."""

    def __init__(
        self, gemm: GroupedGemm, weights: WeightTile, fragments: Fragments, target: Rows
    ) -> None:
        self.gemm, self.weights, self.fragments, self.target = gemm, weights, fragments, target
        self.projection = projection = gemm.projection
        self.quantizes = projection.gated and projection.fp8_activations
        # BF16 has the range for whatever is about to get a scale.
        self.dtype = "bfloat16" if self.quantizes else projection.config.dtype
        if not fragments.weights_are_a:
            staging = fragments.warp_token * 256
            self.team = Team(WARP, 16, min(gemm.columns, 128), 0, staging, 1)
        elif self.quantizes:
            self.team = Team(MMA_THREADS, 32, gemm.columns, 0, 0, 2)
        else:
            # A warpgroup overwrites only the weights that it alone read, and waits for no other.
            own = fragments.group_weight_row
            columns = gemm.columns // MMA_WARPGROUPS
            self.team = Team(WARPGROUP, 32, columns, weights.locate(own)[0], own * STEP_BYTES, 2)
        self.pitch = max(2 * self.team.chunk_columns, 128)

    def run(self, stage: Stage, job: Job, tile: Value) -> None:
        team = self.team
        self._sync(WARPGROUP if team.threads == WARPGROUP else MMA_THREADS)
        for index, ((token, column), cores) in enumerate(self._chunks().items()):
            buffer = stage.weights + team.staging
            buffer += index % team.buffers * team.chunk_tokens * self.pitch
            first = self.fragments.warp_token + token
            with when(first < job.rows):
                for at in range(0, len(cores), 4):
                    self._stage(buffer, cores[at : at + 4])
                self._sync(team.threads)
                start = tile * self.gemm.columns + team.first_column + column
                self._store(buffer, job.first_row + first, job.rows - first, start)
                if team.buffers == 1:
                    self._sync(team.threads)

    def _sync(self, threads: int) -> None:
        if threads == WARP:
            sync_warp()
        else:
            sync_team(2 + self.fragments.warpgroup if threads == WARPGROUP else 1, threads)

    def _chunks(self) -> dict[tuple[int, int], list[tuple[int, int, list[Core]]]]:
        """By a chunk's first token and column: each output core's place in it, and its sums."""
        outputs: dict[tuple[int, int], list[Core]] = {}
        for block in range(self.fragments.blocks):
            for core in self.fragments.cores(block, self.gemm.tile.tokens):
                column = self.weights.locate(core.weight_row)[0]
                outputs.setdefault((core.token, column), []).append(core)
        chunks: dict[tuple[int, int], list[tuple[int, int, list[Core]]]] = {}
        for (token, column), cores in sorted(outputs.items()):
            row, offset = token % self.team.chunk_tokens, column % self.team.chunk_columns
            chunks.setdefault((token - row, column - offset), []).append((row, offset, cores))
        return chunks

    def _finish(self, cores: list[Core]) -> Value:
        """A thread's two outputs, packed, from a core's sums or from a gate's and its up's."""
        values = [
            [self.fragments.sums[core.block][core.register + index] for core in cores]
            for index in range(2)
        ]
        low, high = (swiglu(*sums) if self.projection.gated else sums[0] for sums in values)
        return pack(low, high, self.dtype)

    def _stage(self, buffer: Value, outputs: list[tuple[int, int, list[Core]]]) -> None:
        matrix, row = split(lane_index(), 8)
        top, column = outputs[0][:2]
        down = 0
        for index, (token, offset, _) in enumerate(outputs[1:], 1):
            down = select(matrix == index, token - top, down)
            column = select(matrix == index, offset, column)
        column += self.weights.locate(self.fragments.warp_weight_row)[0] - self.team.first_column
        address = buffer + swizzled(row + down, column >> 3, self.pitch) + top * self.pitch
        words = [self._finish(cores) for _, _, cores in outputs]
        store_matrices(address, words, transpose=self.fragments.weights_are_a)

    def _store(self, buffer: Value, first_row: Value, rows: Value, first_column: Value) -> None:
        team, columns = self.team, self.projection.columns
        units = team.chunk_columns // 8
        row, unit = split(thread_index() & (team.threads - 1), units)
        column = first_column + 8 * unit
        inside = columns % self.gemm.columns == 0 or column < columns
        size = 1 if self.quantizes else 2
        target = element(element(self.target.values, first_row + row, size * columns), column, size)
        passes = range(0, team.chunk_tokens, team.threads // units)
        pieces = [load_words(buffer + swizzled(row + at, unit, self.pitch), 16) for at in passes]
        for at, words in zip(passes, pieces, strict=True):
            real = (row < rows - at) & inside
            if self.quantizes:
                groups = parts(columns, ACTIVATION_GROUP)
                group = (first_row + row + at) * groups + split(column, ACTIVATION_GROUP)[0]
                scale = element(self.target.scales, group, 4)
                store_quantized(words, self.dtype, target + at * columns, scale, real)
            else:
                store(target + at * size * columns, *words, only_if=real)
