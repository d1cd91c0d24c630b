"""Counts of unfinished jobs, by which one launch passes from a phase to the next.

A block waits only for jobs whose tickets are taken, so only for blocks that are running.
"""

from moe_backends.kernels.dsl import WARP, Value, element, when
from moe_backends.kernels.memory import store
from moe_backends.kernels.pipeline import add_to_counter, wait_for_counter
from moe_backends.kernels.threads import lane_index, sync_team, sync_warp, thread_index

_BARRIER = 6


class Handover:
    """Each counter starts at minus its jobs: the down projection's, then each expert's up."""

    def __init__(self, counters: Value, mma_threads: int) -> None:
        self._down, self._threads = counters, mma_threads

    def _up(self, expert: Value) -> Value:
        return element(self._down + 128, expert, 4)

    def expect_up(self, expert: Value, jobs: Value, only_if: Value) -> None:
        store(self._up(expert), -(self._threads // WARP) * jobs, only_if=only_if)

    def expect_down(self, jobs: Value, only_if: Value) -> None:
        store(self._down, -jobs, only_if=only_if)

    def finish_up(self, expert: Value) -> None:
        """Each MMA warp calls this after its stores of a job."""
        sync_warp()
        add_to_counter(self._up(expert), 1, lane_index() == 0)

    def wait_for_up(self, expert: Value) -> None:
        wait_for_counter(self._up(expert), 0)

    def finish_down(self, jobs: Value) -> None:
        """The MMA warps hand in all the block's jobs, and wait for every other block's."""
        sync_team(_BARRIER, self._threads)
        with when(thread_index() == 0):
            add_to_counter(self._down, jobs)
            wait_for_counter(self._down, 0)
        sync_team(_BARRIER, self._threads)
