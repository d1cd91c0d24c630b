"""Cuts the sorted rows into shares that fit a block's shared memory and cost about the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from moe_backends.kernels.dsl import Value, element, larger, loop, parts, select, smaller, split
from moe_backends.kernels.memory import atomic, load_int, load_words, store
from moe_backends.kernels.plan import ResidentGemm
from moe_backends.kernels.threads import uniform

_ALIGNMENT = 8
"""An MMA's operand starts at a multiple of this many rows."""


class Segment(NamedTuple):
    """One expert's rows within a share."""

    expert: Value
    place: Value
    """Of its first row, among the share's."""
    rows: Value
    first_row: Value


class ExpertTable:
    """In global memory: 16 bytes of totals, then 16 for each expert. The sort writes it."""

    def __init__(self, gemm: ResidentGemm, address: Value) -> None:
        self.experts, self.address = gemm.projection.config.num_experts, address

    def counts(self, rows: Value) -> list[Value]:
        return [parts(rows, _ALIGNMENT) * _ALIGNMENT, select(rows > 0, 1, 0)]

    def write(self, expert: Value, before: list[Value], first_row: Value, rows: Value) -> None:
        totals = [earlier + own for earlier, own in zip(before, self.counts(rows), strict=True)]
        store(self.address, *totals, only_if=expert == self.experts - 1)
        entry = element(self.address, expert + 1, 16)
        store(entry, first_row, rows, *before, only_if=expert < self.experts)


class Shares:
    """Experts lie along one line, each followed by a gap for the cost of reading its weights.

    Shares are equal lengths of that line. There is one for each block where they fit.
    """

    def __init__(self, gemm: ResidentGemm, table: Value, shared: Value, blocks: Value) -> None:
        self.experts, self.table = gemm.projection.config.num_experts, table
        self._count = shared + gemm.shared.offset("segment_count")
        self._segments = shared + gemm.shared.offset("segments")
        rows, experts = map(uniform, load_words(table, 8))
        self.count = blocks * larger(parts(rows, blocks * gemm.rows), 1)
        # A row of outputs is 128 bytes. Where room is short, balance gives way.
        ideal = gemm.projection.row_bytes // 2
        room = split(self.count * gemm.rows - rows, larger(experts, 1))[0]
        self._gap = smaller(room, ideal) & -_ALIGNMENT
        self._length = parts(rows + experts * self._gap, self.count * _ALIGNMENT) * _ALIGNMENT

    def clear(self, only_if: Value) -> None:
        store(self._count, 0, only_if=only_if)

    def list_segments(self, share: Value, thread: Value, threads: int) -> None:
        """Into shared memory, in any order."""
        for first in range(0, self.experts, threads):
            expert = first + thread
            entry = load_words(element(self.table, expert + 1, 16), 16, expert < self.experts)
            first_row, rows, rows_before, experts_before = entry
            start = rows_before + experts_before * self._gap - share * self._length
            place = larger(start, 0)
            held = smaller(start + rows, self._length) - place
            index = atomic("add.s32", self._count, 1, held > 0)
            segment = Segment(expert, place, held, first_row + place - start)
            store(self._segments + 16 * index, *segment, only_if=held > 0)

    @contextmanager
    def each_segment(self) -> Iterator[Segment]:
        with loop(0, uniform(load_int(self._count))) as index:
            yield Segment(*map(uniform, load_words(self._segments + 16 * index, 16)))
