"""The work of a grouped GEMM: the table of token tiles, and the order that blocks take it in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cutlass import cute

from moe_backends.kernels.dsl import (
    Value,
    Variable,
    element,
    loop,
    parts,
    repeat_while,
    select,
    smaller,
    split,
    when,
)
from moe_backends.kernels.memory import atomic, load_int, load_words, store
from moe_backends.kernels.pipeline import Barrier, RingCursor
from moe_backends.kernels.plan import MAX_BANDS, GroupedGemm
from moe_backends.kernels.threads import lane_index, uniform

_CREW_TILES = 12
"""An expert's token tiles that run side by side, so that they meet the same weights in L2."""


class Job(NamedTuple):
    """Some sorted rows of one expert, against a sweep of its weight tiles. No rows is the end."""

    rows: Value
    first_row: Value
    first_tile: Value
    expert: Value
    alone: Value = None
    """Whether these are the expert's only rows. Only the claiming warp knows."""


class TileTable:
    """In global memory: the count of token tiles, a ticket counter a band, 16 bytes a tile."""

    def __init__(self, gemm: GroupedGemm, address: Value) -> None:
        self.gemm, self.address = gemm, address
        self.sweeps = parts(gemm.band_tiles, gemm.tile.sweep)

    def counts(self, rows: Value) -> list[Value]:
        """What `write` needs summed over the earlier experts."""
        return [parts(rows, self.gemm.tile.tokens)]

    def write(self, expert: Value, before: list[Value], first_row: Value, rows: Value) -> None:
        """Enter one expert, its rows shared evenly between its tiles."""
        (first_tile,), (tiles,) = before, self.counts(rows)
        is_last = expert == self.gemm.projection.config.num_experts - 1
        store(self.address, first_tile + tiles, *[0] * MAX_BANDS, only_if=is_last)
        height = Variable(self.gemm.tile.tokens)
        with when(tiles > 1):
            even = parts(rows, tiles)
            for width in reversed(self.gemm.tile.widths[:-1]):
                height.value = select(even <= width, width, height.value)
        with loop(0, tiles) as tile:
            place = split(tile, _CREW_TILES)[1]
            skipped = (tile - place) * height.value
            shape = (height.value << 16) | (smaller(tiles - tile + place, _CREW_TILES) << 8) | place
            entry = element(self.address, first_tile + tile + 1, 16)
            store(entry, expert, first_row + skipped, rows - skipped, shape)

    def job(self, index: Value, jobs: Value) -> Job:
        """Within a crew of token tiles, jobs go through the tokens first and then the weights."""
        tile, sweep = split(index, self.sweeps)
        real = index < jobs
        entry = load_words(element(self.address, tile + 1, 16), 16, real, otherwise=0x100)
        expert, first_row, rows, shape = map(uniform, entry)
        height = shape >> 16
        sweep, place = split((shape & 0xFF) * self.sweeps + sweep, (shape >> 8) & 0xFF)
        rows = select(real, smaller(rows - place * height, height), 0)
        return Job(
            rows,
            first_row + place * height,
            sweep * self.gemm.tile.sweep,
            expert,
            shape & 0xFFFF == 0x100,
        )


class JobQueue:
    """Hands jobs from the warp that claims them to the block's other warps.

    It has one slot more than the GEMM has stages, and a job fills at least one stage. So whoever
    could take a stage for the last job knows that the next job's slot has been read.
    """

    def __init__(self, gemm: GroupedGemm, shared: Value, band: Value) -> None:
        self.gemm, self.band = gemm, band if gemm.bands > 1 else 0
        self.size = gemm.stages + 1
        self._jobs = shared + gemm.shared.offset("jobs")
        self._ready = shared + gemm.shared.offset("job_ready")

    def initialize(self, thread: Value) -> None:
        Barrier(self._ready, thread).initialize(1, thread < self.size)

    @contextmanager
    def claim_each(self, table: TileTable) -> Iterator[Job]:
        """The loop of the one warp that claims jobs."""
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        jobs = uniform(load_int(table.address)) * table.sweeps
        tickets = element(table.address, 1 + self.band, 4)
        cursor, index, rows = RingCursor(self.size), Variable(block), Variable(1)
        with repeat_while(rows):
            job = table.job(index.value, jobs)
            leads = lane_index() == 0
            store(self._jobs + 16 * cursor.slot, *job[:4], only_if=leads)
            Barrier(self._ready, cursor.slot).arrive(leads)
            cursor.advance()
            rows.value = job.rows
            with when(job.rows > 0):
                yield job
                index.value = blocks + uniform(atomic("add.s32", tickets, 1, leads))

    @contextmanager
    def follow_each(self) -> Iterator[Job]:
        """The loop of every other warp."""
        cursor, rows = RingCursor(self.size), Variable(1)
        with repeat_while(rows):
            Barrier(self._ready, cursor.slot).wait(cursor.phase)
            job = Job(*map(uniform, load_words(self._jobs + 16 * cursor.slot, 16)))
            cursor.advance()
            rows.value = job.rows
            with when(job.rows > 0):
                yield job

    @contextmanager
    def tiles_of(self, job: Job) -> Iterator[Value]:
        """The loop over a job's weight tiles."""
        sweep = self.gemm.tile.sweep
        start = self.band * self.gemm.band_tiles
        if sweep == 1:
            yield start + job.first_tile
        else:
            stop = start + smaller(job.first_tile + sweep, self.gemm.band_tiles)
            with loop(start + job.first_tile, stop) as tile:
                yield tile
