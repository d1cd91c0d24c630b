"""Copies a tile's token rows into the stages, from wherever they lie."""

from moe_backends.kernels.dsl import Value, element, loop, parts, select, split
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.grouped.schedule import Job, JobQueue
from moe_backends.kernels.grouped.stages import GATHER_THREADS, Stage
from moe_backends.kernels.memory import (
    commit_copies,
    copy_async,
    load_int,
    piece_of_row,
    swizzled,
    wait_for_copies,
)
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import STEP_BYTES, GroupedGemm

_ROWS_PER_PASS = GATHER_THREADS // (STEP_BYTES // 16)


def gather(
    gemm: GroupedGemm,
    shared: Value,
    queue: JobQueue,
    rows: Rows,
    slots: Value | None,
    thread: Value,
) -> None:
    """`slots` gives each sorted row's slot, and is None if `rows` is sorted already.

    Rows past a tile's last keep old data, which only reaches sums that nobody stores.
    """
    projection, height = gemm.projection, gemm.tile.tokens
    step_bytes = projection.activation_step_bytes
    first, unit = split(thread, STEP_BYTES // 16)
    cursor = RingCursor(gemm.stages)

    def source_row(job: Job, row: Value) -> Value:
        """-1 past the tile's last."""
        if slots is None:
            return select(row < job.rows, job.first_row + row, -1)
        slot = load_int(element(slots, job.first_row + row, 4), row < job.rows)
        return select(row < job.rows, split(slot, projection.config.top_k)[0], -1)

    with queue.follow_each() as job:
        sources = [source_row(job, first + at) for at in range(0, height, _ROWS_PER_PASS)]
        scale_passes = parts(height, GATHER_THREADS) * projection.fp8_activations
        scaled = [source_row(job, thread + at * GATHER_THREADS) for at in range(scale_passes)]
        with queue.tiles_of(job), loop(0, projection.steps) as step:
            stage = Stage(gemm, shared, cursor.slot)
            stage.empty.wait(cursor.phase ^ 1)
            for slab in range(step_bytes // STEP_BYTES):
                column = step * step_bytes + slab * STEP_BYTES + unit * 16
                values, real = piece_of_row(rows.values, column, rows.pitch, step_bytes)
                for index, source in enumerate(sources):
                    # Two passes are a whole number of the swizzle's periods.
                    pairs, odd = divmod(index, 2)
                    target = stage.tokens + swizzled(first + odd * _ROWS_PER_PASS, unit)
                    target += (slab * height + pairs * 2 * _ROWS_PER_PASS) * STEP_BYTES
                    copy_async(target, element(values, source, rows.pitch), 16, source >= 0, real)
            for index, source in enumerate(scaled):
                target = stage.token_scales + 4 * (thread + index * GATHER_THREADS)
                scale = rows.scale_address(source, step * projection.step_depth)
                copy_async(target, scale, 4, source >= 0)
            stage.full.arrive_after_copies()
            cursor.advance()
    commit_copies()
    wait_for_copies()
