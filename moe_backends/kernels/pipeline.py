"""Barriers in shared memory, and the rings of buffers that they guard."""

from moe_backends.kernels.dsl import Value, Variable, asm, select

BARRIER_BYTES = 8


class Barrier:
    """An mbarrier."""

    def __init__(self, first: Value, index: Value = 0) -> None:
        self.address = first + index * BARRIER_BYTES

    def initialize(self, arrivals: int, only_if: Value) -> None:
        asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", self.address, only_if=only_if)

    def wait(self, phase: Value) -> None:
        asm(
            "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
            " @!done bra WAIT; }",
            self.address,
            phase,
        )

    def arrive(self, only_if: Value | None = None) -> None:
        asm("mbarrier.arrive.shared.b64 _, [$0];", self.address, only_if=only_if)

    def arrive_and_expect(self, size: int) -> None:
        """Arrive, and hold the phase open for this many bytes of TMA copies."""
        asm(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", self.address)

    def arrive_after_copies(self) -> None:
        """Arrive once this thread's `copy_async` calls so far have landed."""
        asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", self.address)


def publish_barriers() -> None:
    """Make newly initialized barriers visible to the TMA unit."""
    asm("fence.mbarrier_init.release.cluster;")


class RingCursor:
    """A place in a ring of buffers. The phase flips with each lap."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slot, self._phase = Variable(0), Variable(0)

    @property
    def slot(self) -> Value:
        return self._slot.value

    @property
    def phase(self) -> Value:
        return self._phase.value

    @property
    def previous_slot(self) -> Value:
        return select(self.slot == 0, self._size - 1, self.slot - 1)

    def advance(self) -> None:
        wraps = self.slot == self._size - 1
        self._phase.value = select(wraps, self.phase ^ 1, self.phase)
        self._slot.value = select(wraps, 0, self.slot + 1)
