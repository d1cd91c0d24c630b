"""The work of a grouped GEMM: the table of token tiles, and the order that blocks take it in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from moe_backends.kernels.dsl import (
    Value,
    Variable,
    either,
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
from moe_backends.kernels.threads import cluster_rank, lane_index, uniform

_CREW_TILES = 12
"""An expert's token tiles that run side by side, so that they meet the same weights in L2."""


class Job(NamedTuple):
    """Some sorted rows of one expert, against a sweep of its weight tiles. Expert -1 ends."""

    rows: Value
    first_row: Value
    first_tile: Value
    expert: Value
    alone: Value = None
    """Whether no other cluster reads these weights. Only the claiming warp knows."""


class TileTable:
    """In global memory: the count of token tiles, a ticket counter a band, 16 bytes a tile.

    An entry stands for the tiles of all of a cluster's blocks.
    """

    def __init__(self, gemm: GroupedGemm, address: Value, band: Value = 0) -> None:
        self.gemm, self.address, self.cluster = gemm, address, gemm.tile.cluster
        self.sweeps = parts(_tiles_in_band(gemm, band), gemm.tile.sweep)

    def counts(self, rows: Value) -> list[Value]:
        """What `write` needs summed over the earlier experts."""
        return [parts(rows, self.gemm.tile.tokens * self.cluster)]

    def write(self, expert: Value, before: list[Value], first_row: Value, rows: Value) -> None:
        """Enter one expert, its rows shared evenly between its tiles."""
        (first_tile,), (tiles,) = before, self.counts(rows)
        is_last = expert == self.gemm.projection.config.num_experts - 1
        header = [first_tile + tiles, *[0] * MAX_BANDS]
        for at in (0, 4):
            store(self.address + 4 * at, *header[at : at + 4], only_if=is_last)
        height = Variable(self.gemm.tile.tokens)
        with when(tiles * self.cluster > 1):
            even = parts(rows, tiles * self.cluster)
            for width in reversed(self.gemm.tile.widths[:-1]):
                height.value = select(even <= width, width, height.value)
        with loop(0, tiles) as tile:
            place = split(tile, _CREW_TILES)[1]
            skipped = (tile - place) * self.cluster * height.value
            shape = (height.value << 16) | (smaller(tiles - tile + place, _CREW_TILES) << 8) | place
            entry = element(self.address, first_tile + tile + 2, 16)
            store(entry, expert, first_row + skipped, rows - skipped, shape)

    def job(self, index: Value, jobs: Value) -> Job:
        """Within a crew of token tiles, jobs go through the tokens first and then the weights."""
        tile, sweep = split(index, self.sweeps)
        real = index < jobs
        entry = load_words(element(self.address, tile + 2, 16), 16, real, otherwise=0x100)
        expert, first_row, rows, shape = map(uniform, entry)
        height = shape >> 16
        sweep, place = split((shape & 0xFF) * self.sweeps + sweep, (shape >> 8) & 0xFF)
        if self.cluster > 1:
            place = place * self.cluster + cluster_rank()
        return Job(
            smaller(rows - place * height, height),
            first_row + place * height,
            sweep * self.gemm.tile.sweep,
            select(real, expert, -1),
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
        self._tickets = shared + gemm.shared.offset("tickets")
        self._ticket_ready = shared + gemm.shared.offset("ticket_ready")

    def initialize(self, thread: Value) -> None:
        for barriers in self._ready, self._ticket_ready:
            Barrier(barriers, thread).initialize(1, thread < self.size)

    @contextmanager
    def claim_each(self, table: TileTable) -> Iterator[Job]:
        """The loop of the one warp that claims jobs."""
        leads = lane_index() == 0
        claims = leads & (self.gemm.tile.cluster == 1 or cluster_rank() == 0)
        tiles, tickets = load_int(table.address), element(table.address, 1 + self.band, 4)
        cursor, running = RingCursor(self.size), Variable(1)
        with repeat_while(running):
            ticket = self._share(atomic("add.s32", tickets, 1, claims), cursor)
            job = table.job(uniform(ticket), uniform(tiles) * table.sweeps)
            running.value = job.expert + 1
            store(self._jobs + 16 * cursor.slot, *job[:4], only_if=leads)
            Barrier(self._ready, cursor.slot).arrive(leads)
            cursor.advance()
            with when(job.expert >= 0):
                yield job

    def _share(self, ticket: Value, cursor: RingCursor) -> Value:
        """The ticket that the cluster's first block took, in lane 0."""
        if self.gemm.tile.cluster == 1:
            return ticket
        ready, place = Barrier(self._ticket_ready, cursor.slot), self._tickets + 4 * cursor.slot
        shared = Variable(ticket)
        with when(lane_index() == 0):
            sends, receives = either(cluster_rank() == 0)
            with sends:
                ready.send(1, place, ticket)
            with receives:
                ready.arrive_and_expect(4)
                ready.wait(cursor.phase)
                shared.value = load_int(place)
        return shared.value

    @contextmanager
    def follow_each(self) -> Iterator[Job]:
        """The loop of every other warp."""
        cursor, running = RingCursor(self.size), Variable(1)
        with repeat_while(running):
            Barrier(self._ready, cursor.slot).wait(cursor.phase)
            job = Job(*map(uniform, load_words(self._jobs + 16 * cursor.slot, 16)))
            cursor.advance()
            running.value = job.expert + 1
            with when(job.expert >= 0):
                yield job

    @contextmanager
    def tiles_of(self, job: Job) -> Iterator[Value]:
        """The loop over a job's weight tiles."""
        sweep, start = self.gemm.tile.sweep, self.band * self.gemm.band_tiles
        if sweep == 1:
            yield start + job.first_tile
        else:
            stop = start + smaller(job.first_tile + sweep, _tiles_in_band(self.gemm, self.band))
            with loop(start + job.first_tile, stop) as tile:
                yield tile


def _tiles_in_band(gemm: GroupedGemm, band: Value) -> Value:
    if gemm.tiles % gemm.bands == 0:
        return gemm.band_tiles
    return smaller(gemm.tiles - band * gemm.band_tiles, gemm.band_tiles)
