"""Hands bands of per-expert outputs from all blocks to all blocks, through L2."""

from cutlass import Int32

from moe_backends.kernels.dsl import (
    Value,
    Variable,
    asm,
    either,
    element,
    larger,
    parts,
    repeat_while,
    select,
    smaller,
    split,
)
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.memory import atomic
from moe_backends.kernels.pipeline import add_to_counter, read_counter, wait_for_counter
from moe_backends.kernels.plan import ResidentGemm

_LINE = 128
_CLOSED = 1 << 30
_DOOR_NANOSECONDS = 50_000


def _now() -> Value:
    return asm("mov.u32 $0, %globaltimer_lo;", outputs=[Int32])[0]


def join(counters: Value, blocks: Value) -> tuple[Value, Value]:
    """One thread of a block asks for its rank, and for the number of ranks.

    Blocks will wait for each other, so only those that are running may take part. The first
    keeps the door open until all have come or a short time has passed. A later one gets no rank
    below the number of ranks, and no work.
    """
    door, ranks = counters, counters + _LINE
    rank = atomic("add.s32", door, 1)
    first, other = either(rank == 0)
    with first:
        opened, waits = _now(), Variable(1)
        with repeat_while(waits):
            open_still = (read_counter(door) < blocks) & (_now() - opened < _DOOR_NANOSECONDS)
            waits.value = select(open_still, 1, 0)
        atomic("add.s32", ranks, atomic("or.b32", door, _CLOSED))
    with other:
        wait_for_counter(ranks, 1)
    return rank, read_counter(ranks)


class BandRing:
    """A plane holds one tile of columns for every slot; a band is as many as L2 has room for.

    Each place in the ring has a count of the blocks that have written it and of those that have
    read it. One thread of a block waits and signals for its role.
    """

    def __init__(
        self, gemm: ResidentGemm, planes: Value, counters: Value, slots: Value, ranks: Value
    ) -> None:
        self.gemm, self._planes, self._counters = gemm, planes, counters
        self._slots, self._ranks = slots, ranks
        self._tiles = gemm.projection.columns // gemm.columns
        fitting = split(gemm.band_bytes // (2 * gemm.columns), slots)[0]
        # Several bands, or the combine would overlap nothing.
        self._width = larger(smaller(fitting, self._tiles // 8), 1)
        self.bands = parts(self._tiles, self._width)
        # A third band hides the counters' latency. It pays where outputs outweigh weights, for as
        # long as L2 holds it.
        self._size = select((fitting > 0) & (fitting <= 2), gemm.most_bands, 2)

    def locate(self, band: Value) -> tuple[Value, Value]:
        """A band's lap of the ring, and its place in it."""
        return split(band, self._size)

    def tiles(self, band: Value) -> tuple[Value, Value]:
        """A band's first tile, and how many it has."""
        first = band * self._width
        return first, smaller(self._width, self._tiles - first)

    def plane(self, band: Value, index: Value) -> Rows:
        row = (self.locate(band)[1] * self._width + index) * self._slots
        return Rows(element(self._planes, row, 2 * self.gemm.columns), self.gemm.columns)

    def _counter(self, band: Value, reads: bool) -> tuple[Value, Value]:
        """Its address, and its value when the band's lap begins."""
        lap, place = self.locate(band)
        return element(self._counters, 2 + 2 * place + reads, _LINE), lap * self._ranks

    def wait_to_write(self, band: Value) -> None:
        wait_for_counter(*self._counter(band, reads=True))

    def wait_to_read(self, band: Value) -> None:
        address, before = self._counter(band, reads=False)
        wait_for_counter(address, before + self._ranks)

    def signal(self, band: Value, reads: bool) -> None:
        """A reader has used its values by now, so only a writer needs to wait for memory."""
        add_to_counter(self._counter(band, reads)[0], 1, publish=not reads)
