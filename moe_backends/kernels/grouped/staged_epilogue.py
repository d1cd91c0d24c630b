"""For weights as operand A: turns results into token rows in shared memory, and stores those."""

from moe_backends.kernels.dsl import Value, Variable, select, split, when
from moe_backends.kernels.grouped.fragments import Core, Fragments
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.grouped.schedule import Job
from moe_backends.kernels.memory import load_words, store, store_transposed, swizzled
from moe_backends.kernels.numeric import pack
from moe_backends.kernels.plan import WARPGROUP
from moe_backends.kernels.threads import lane_index, sync_team, thread_index

_CHUNK_TOKENS = 32


class StagedEpilogue:
    """Stages chunks of tokens in two buffers by turns, so that a chunk needs one barrier."""

    def __init__(self, fragments: Fragments, target: Rows) -> None:
        self.fragments, self.weights, self.target = fragments, fragments.weights, target
        quantizes, threads = target.size == 1, fragments.warpgroups * WARPGROUP
        # BF16 has the range for whatever is about to get a scale.
        self.dtype = "bfloat16" if quantizes else fragments.projection.config.dtype
        # The team is the threads that hold whole pieces of output rows between them.
        if quantizes:
            self.team, self.barrier, self.own_row = threads, 1, 0
        else:
            # A warpgroup overwrites only the weights that it alone read, and waits for no other.
            self.team, self.barrier = WARPGROUP, 2 + fragments.warpgroup
            self.own_row = fragments.group_weight_row
        self.first_column = self.weights.locate(self.own_row)[0]
        self.columns = self.weights.columns * self.team // threads
        self.pitch = max(2 * self.columns, 128)
        room = self.weights.bytes * self.team // threads
        self.chunk = min(_CHUNK_TOKENS, room // (2 * self.pitch), fragments.tokens)

    def run(self, weights: Value, job: Job, tile: Value) -> None:
        """Stages over the weights of the tile's last step, which spares memory for one more."""
        staging = weights + self.own_row * self.weights.projection.step_bytes
        sync_team(self.barrier, self.team)
        for index, first in enumerate(range(0, self.fragments.tokens, self.chunk)):
            self._pass_chunk(staging + index % 2 * self.chunk * self.pitch, first, job, tile)

    def run_overflow(self, buffers: Value, turn: Variable, job: Job, tile: Value) -> None:
        """One chunk, in buffers of its own. `turn` counts the chunks so far."""
        self._pass_chunk(buffers + (turn.value & 1) * self.chunk * self.pitch, 0, job, tile)
        turn.value += select(job.rows > 0, 1, 0)

    def _pass_chunk(self, buffer: Value, first: int, job: Job, tile: Value) -> None:
        chunk = [
            (token - first, column, cores)
            for (token, column), cores in self.fragments.outputs().items()
            if first <= token < first + self.chunk
        ]
        with when(first < job.rows):
            if self.weights.spread:
                self._stage_one_by_one(buffer, chunk)
            else:
                for at in range(0, len(chunk), 4):
                    self._stage(buffer, chunk[at : at + 4])
            sync_team(self.barrier, self.team)
            start = tile * self.weights.columns + self.first_column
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
        words = [pack(self.fragments.results(cores), self.dtype) for *_, cores in outputs]
        store_transposed(address, words)

    def _stage_one_by_one(self, buffer: Value, outputs: list[tuple[int, int, list[Core]]]) -> None:
        """Spread rows are no neighbours. Past the last column they are other experts' rows."""
        fragments = self.fragments.with_lane_read_anew()
        for token, _, cores in outputs:
            column = fragments.column(cores[0].weight_row)[0]
            for row, value in enumerate(fragments.results(cores)):
                at = swizzled(fragments.token(token) + row, column >> 3, self.pitch)
                store(buffer + at + 2 * (column & 7), pack([value, 0.0], self.dtype), size=2)

    def _store(self, buffer: Value, first_row: Value, rows: Value, first_column: Value) -> None:
        units = self.columns // 8
        row, unit = split(thread_index() & (self.team - 1), units)
        column, projection = first_column + 8 * unit, self.fragments.projection
        end = self.target.columns if projection.is_up else projection.columns
        inside = end % self.weights.columns == 0 or column < end
        passes = range(0, self.chunk, self.team // units)
        if passes.step > self.chunk:
            inside &= row < self.chunk
        pieces = [load_words(buffer + swizzled(row + at, unit, self.pitch), 16) for at in passes]
        for at, words in zip(passes, pieces, strict=True):
            if self.weights.spread and inside is not True:
                words = [select(inside, word, 0) for word in words]
            real = (row < rows - at) & inside
            self.target.store(first_row + row + at, column, words, self.dtype, real)
