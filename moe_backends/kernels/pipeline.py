"""Barriers in shared memory, the rings of buffers that they guard, and global counters."""

from cutlass import Int32

from moe_backends.kernels.dsl import Value, Variable, asm, features, repeat_while, select
from moe_backends.kernels.memory import in_block

BARRIER_BYTES = 8


class Barrier:
    """An mbarrier."""

    def __init__(self, first: Value, index: Value = 0) -> None:
        self.address = first + index * BARRIER_BYTES

    def initialize(self, arrivals: int, only_if: Value) -> None:
        asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", self.address, only_if=only_if)

    def wait(self, phase: Value) -> None:
        if features().tma:
            text = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
        else:
            # This test returns at once, and a warp that spun on it would slow those that work.
            text = "mbarrier.test_wait.parity.shared.b64 done, [$0], $1; @!done nanosleep.u32 20;"
        asm(f"{{ .reg .pred done; WAIT: {text} @!done bra WAIT; }}", self.address, phase)

    def arrive(self, only_if: Value | None = None) -> None:
        asm("mbarrier.arrive.shared.b64 _, [$0];", self.address, only_if=only_if)

    def arrive_in_block(self, rank: Value, only_if: Value) -> None:
        there = in_block(self.address, rank)
        asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", there, only_if=only_if)

    def send(self, rank: int, address: Value, word: Value) -> None:
        """Store a word in another block, whose own copy of this barrier expects it."""
        text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
        asm(text, in_block(address, rank), word, in_block(self.address, rank))

    def arrive_and_expect(self, size: int) -> None:
        """Arrive, and hold the phase open for this many bytes of TMA copies."""
        asm(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", self.address)

    def arrive_after_copies(self) -> None:
        """Arrive once this thread's `copy_async` calls so far have landed."""
        asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", self.address)


def publish_barriers() -> None:
    """Make newly initialized barriers visible to the TMA unit."""
    if features().tma:
        asm("fence.mbarrier_init.release.cluster;")


def read_counter(address: Value) -> Value:
    """What was written before the counter got this value is visible afterwards."""
    return asm("ld.acquire.gpu.global.b32 $0, [$1];", address, outputs=[Int32])[0]


def wait_for_counter(address: Value, least: Value) -> None:
    missing = Variable(1)
    with repeat_while(missing):
        missing.value = least - read_counter(address)


def add_to_counter(
    address: Value, value: Value, only_if: Value = True, publish: bool = True
) -> None:
    """With `publish`, it waits until the writes that this thread has seen are visible."""
    text = f"red.{'release' if publish else 'relaxed'}.gpu.global.add.s32 [$0], $1;"
    asm(text, address, value, only_if=only_if)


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
