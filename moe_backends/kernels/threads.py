"""Where a thread stands, and how it meets other threads and kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from cutlass import Boolean, Int32, cute

from moe_backends.kernels.dsl import WARP, Value, asm, features, parts, select, split, when


def thread_index(anew: bool = False) -> Value:
    """Read `anew`, what follows from it does not sit in registers across loops."""
    # Without warpgroups that hand registers over, every kernel is short of them.
    if features().warpgroup_mma and not anew:
        return cute.arch.thread_idx()[0]
    return asm("mov.u32 $0, %tid.x;", outputs=[Int32])[0]


def lane_index(anew: bool = False) -> Value:
    return thread_index(anew) & (WARP - 1)


def warp_index() -> Value:
    return uniform(split(thread_index(), WARP)[0])


def busy_blocks(jobs: Value, blocks: Value) -> Value:
    """The fewest blocks that take no more rounds than all would.

    Fewer blocks still fill the memory bus, which the stragglers of a last round would not.
    """
    jobs = select(jobs > 0, jobs, 1)
    return parts(jobs, parts(jobs, blocks))


def uniform(value: Value) -> Value:
    """Tell the compiler that a warp's lanes agree, so that it may use uniform registers."""
    return from_lane(value, 0)


def one_lane() -> AbstractContextManager[None]:
    """Run the body in one lane of a converged warp."""
    return when(asm("elect.sync _|$0, -1;", outputs=[Boolean])[0])


def from_lane(value: Value, lane: Value) -> Value:
    return cute.arch.shuffle_sync(value, lane)


def from_partner(value: Value, distance: int) -> Value:
    """The value of the lane whose index differs in the bits of `distance`."""
    return cute.arch.shuffle_sync_bfly(value, distance)


def reduce_lanes(
    value: Value, combine: Callable[[Value, Value], Value], lanes: int = WARP
) -> Value:
    """Combine over each aligned run of lanes; all of a run get the result."""
    for step in range(lanes.bit_length() - 1):
        value = combine(value, from_partner(value, 1 << step))
    return value


def running_sum(value: Value) -> Value:
    """The sum over this lane and the lower ones."""
    for step in range(WARP.bit_length() - 1):
        lower = from_lane(value, lane_index() - (1 << step))
        value += select(lane_index() >= 1 << step, lower, 0)
    return value


def warp_integer(operation: str, value: Value) -> Value:
    """`add` or `max` over the warp."""
    return asm(f"redux.sync.{operation}.s32 $0, $1, -1;", value, outputs=[Int32])[0]


def ballot(condition: Value) -> Value:
    return asm("vote.sync.ballot.b32 $0, $1, -1;", Boolean(condition), outputs=[Int32])[0]


def count_bits(bits: Value) -> Value:
    return asm("popc.b32 $0, $1;", bits, outputs=[Int32], pure=True)[0]


def count_lower_lanes(votes: Value) -> Value:
    """How many lanes below this one are set in a ballot."""
    return count_bits(votes & ((Int32(1) << lane_index()) - 1))


def sync_warp() -> None:
    cute.arch.sync_warp()


def sync_block() -> None:
    cute.arch.sync_threads()


def sync_team(barrier: Value, threads: int) -> None:
    """A named barrier; 0 is the whole block's."""
    asm(f"bar.sync $0, {threads};", barrier)


def cluster_rank() -> Value:
    """Without clusters, a block stands for one of its own."""
    if not features().clusters:
        return Int32(0)
    return asm("mov.u32 $0, %cluster_ctarank;", outputs=[Int32], pure=True)[0]


def arrive_in_cluster(publish: bool) -> None:
    """With `publish`, the other blocks see this thread's writes after their wait."""
    if features().clusters:
        asm(f"barrier.cluster.arrive.{'release' if publish else 'relaxed'};")


def wait_for_cluster() -> None:
    if features().clusters:
        asm("barrier.cluster.wait;")
    else:
        sync_block()


def wait_for_inputs() -> None:
    """Block until the stream's previous kernel has ended and its writes are visible."""
    if features().tma:
        asm("griddepcontrol.wait;")


def start_next_kernel() -> None:
    """Let the next kernel start beside this one, once every block has said so."""
    if features().tma:
        asm("griddepcontrol.launch_dependents;")


def set_registers(count: int, more: bool) -> None:
    """Move registers between a block's warpgroups."""
    asm(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")
