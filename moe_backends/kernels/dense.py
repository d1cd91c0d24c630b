"""The layer for a few tokens: two launches, no sort, each block routing for itself.

A block takes 16 weight rows at a time, and its warps share their depth. Every warp streams its
steps through a ring of its own, with the weights as operand A of `mma.sync` and one column for
each token. For the down projection the depth runs over all routed experts, which is the combine.
"""

import operator
from typing import Any, NamedTuple

from cutlass import Float32, Float64, cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import (
    WARP,
    Registers,
    Value,
    Variable,
    element,
    loop,
    parts,
    select,
    split,
    when,
)
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import (
    commit_copies,
    copy_async,
    load_floats,
    load_matrices,
    load_spread,
    load_words,
    piece_of_row,
    shared_base,
    store,
    store_spread,
    swizzled,
    wait_for_copies,
)
from moe_backends.kernels.mma import warp_mma
from moe_backends.kernels.numeric import fma, fold, pack, swiglu, widen_e4m3
from moe_backends.kernels.pipeline import Barrier, RingCursor, publish_barriers
from moe_backends.kernels.plan import STEP_BYTES, DensePlan, Layout, Projection
from moe_backends.kernels.routed_experts import RoutedExperts
from moe_backends.kernels.threads import (
    busy_blocks,
    lane_index,
    one_lane,
    start_next_kernel,
    sync_block,
    sync_warp,
    thread_index,
    wait_for_inputs,
    warp_index,
)
from moe_backends.kernels.weights import WeightTile, prefetch_tensor_map

_ROWS = 16


class Step(NamedTuple):
    """128 bytes of 16 weight rows."""

    real: Value
    place: Value
    """Its expert's, among the routed ones."""
    tile: Value
    depth: Value


class Dense(Kernel[DensePlan]):
    blocks_per_sm = 2

    def __init__(self, plan: DensePlan, gated: bool) -> None:
        super().__init__(plan)
        self.projection = projection = Projection(plan.config, gated)
        self.name = f"dense_{projection.name}"
        self.threads = plan.warps * WARP
        self.weights = WeightTile(projection, _ROWS, 8, read_once=True)
        self.tiles = projection.columns // self.weights.columns
        self.experts = RoutedExperts(plan)
        # The padding puts the tokens that a warp reads together in different banks.
        self.token_pitch = projection.activation_step_bytes + (32 if projection.decoded else 16)
        # The order of a token's experts depends on the tokens beside it. Sums in float64 keep
        # that order out of its result.
        self.sum_type = Float32 if gated or plan.tokens == 1 else Float64
        self.sums_bytes = 4 * self.sum_type.width // 8
        slots = plan.warps * plan.stages
        self.shared = Layout(
            weights=slots * _ROWS * STEP_BYTES,
            tokens=max(slots * plan.tokens * self.token_pitch, self.experts.routing_bytes),
            scales=slots * 32 * projection.scaled,
            full=slots * 8,
            sums=2 * self.threads * self.sums_bytes,
            experts=self.experts.shared.fixed,
        )
        self.shared_bytes = self.shared.fixed

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.multiprocessors, parts(args.tokens, self.plan.tokens)

    def tensor_map(self, args: Arguments) -> Any:
        return self.weights.tensor_map(args)

    def run(self, args: Arguments, tensor_map: Any) -> None:
        _Stream(self, args, tensor_map).run()


class _Stream:
    """One block's run."""

    def __init__(self, kernel: Dense, args: Arguments, tensor_map: Any) -> None:
        self.kernel, self.args, self.tensor_map = kernel, args, tensor_map
        self.plan, self.projection, self.config = kernel.plan, kernel.projection, kernel.config
        self.warp = warp_index()
        self.block, batch = cute.arch.block_idx()[:2]
        self.first_token = batch * self.plan.tokens
        self.routes = self._shared("experts")
        # [routed expert, token, column] for each batch of tokens.
        self.inner_pitch = 2 * self.config.intermediate_size
        batch_bytes = self.plan.tokens**2 * self.config.top_k * self.inner_pitch
        self.inner = element(kernel.scratch(args, "inner"), batch, batch_bytes)

    def _shared(self, name: str) -> Value:
        return shared_base() + self.kernel.shared.offset(name)

    def _buffer(self, name: str, slot: Value, size: int) -> Value:
        return self._shared(name) + (self.warp * self.plan.stages + slot) * size

    def run(self) -> None:
        plan, gated, experts = self.plan, self.projection.gated, self.kernel.experts
        thread = thread_index()
        Barrier(self._shared("full"), thread).initialize(1, thread < plan.warps * plan.stages)
        publish_barriers()
        with when(thread == 0):
            prefetch_tensor_map(self.tensor_map)
        experts.clear(self.routes)
        # The up projection starts the next kernel only after its own wait. So the down projection
        # may route and fetch weights at once, and waits only for its activations.
        if gated:
            wait_for_inputs()
            start_next_kernel()
        routed = experts.find(
            self.args, self.first_token, self.routes, self._shared("tokens"), weighted=not gated
        )

        self.jobs = routed * self.kernel.tiles if gated else self.kernel.tiles
        self.steps = self.projection.steps if gated else routed * self.projection.steps
        self.blocks = busy_blocks(self.jobs, cute.arch.grid_dim()[0])
        first_job = select(self.block < self.blocks, self.block, self.jobs)
        self.next_job, self.next_step = Variable(first_job), Variable(self.warp)

        ahead = [self._take_step() for _ in range(plan.stages)]
        for slot, step in enumerate(ahead):
            self._fetch_weights(step, slot)
        if not gated:
            wait_for_inputs()
            start_next_kernel()
        for slot, step in enumerate(ahead):
            self._fetch_tokens(step, slot)

        cursor, turn = RingCursor(plan.stages), Variable(0)
        with loop(first_job, self.jobs, self.blocks) as job:
            sums = Registers(4, self.kernel.sum_type)
            sums.write([0.0] * 4)
            with loop(self.warp, self.steps, plan.warps) as index:
                wait_for_copies(pending=plan.stages - 1)
                sync_warp()
                Barrier(self._buffer("full", cursor.slot, 8)).wait(cursor.phase)
                self._multiply(sums, self._step(job, index), cursor.slot)
                sync_warp()
                step = self._take_step()
                self._fetch_weights(step, cursor.slot)
                self._fetch_tokens(step, cursor.slot)
                cursor.advance()
            self._finish(sums, job, turn.value)
            turn.value += 1

    def _step(self, job: Value, index: Value) -> Step:
        real = (job < self.jobs) & (index < self.steps)
        if self.projection.gated:
            return Step(real, *split(job, self.kernel.tiles), index)
        place, depth = split(index, self.projection.steps)
        return Step(real, place, job, depth)

    def _take_step(self) -> Step:
        """The next step that this warp has not fetched."""
        job, index = self.next_job.value, self.next_step.value
        ends = index + self.plan.warps >= self.steps
        self.next_job.value = select(ends, job + self.blocks, job)
        self.next_step.value = select(ends, self.warp, index + self.plan.warps)
        return self._step(job, index)

    def _fetch_weights(self, step: Step, slot: Value) -> None:
        weights = self.kernel.weights
        with when(step.real):
            at = self.kernel.experts.expert(self.routes, step.place), step.tile, step.depth
            with one_lane():
                full = Barrier(self._buffer("full", slot, 8))
                target = self._buffer("weights", slot, _ROWS * STEP_BYTES)
                full.arrive_and_expect(weights.bytes)
                weights.fetch(self.tensor_map, target, full, *at)
            if self.projection.scaled:
                weights.fetch_scales(self.args, self._buffer("scales", slot, 32), *at)

    def _fetch_tokens(self, step: Step, slot: Value) -> None:
        """A token that did not choose the expert keeps old data, and its column is passed over."""
        projection, tokens = self.projection, self.plan.tokens
        pitch, step_bytes = 2 * projection.depth, projection.activation_step_bytes
        first, unit = split(lane_index(), step_bytes // 16)
        with when(step.real):
            chosen_by = self.kernel.experts.tokens(self.routes, step.place)
            column = step.depth * step_bytes + 16 * unit
            if projection.gated:
                rows = element(self.args.x, self.first_token + first, pitch)
            else:
                rows = element(self.inner, step.place * tokens + first, pitch)
            source, real = piece_of_row(rows, column, pitch, step_bytes)
            target = self._tokens(slot) + first * self.kernel.token_pitch + 16 * unit
            for at in range(0, tokens, WARP * 16 // step_bytes):
                chose = (chosen_by >> (first + at)) & 1 != 0
                place = target + at * self.kernel.token_pitch
                copy_async(place, source + at * pitch, 16, chose, real, reuse=projection.gated)
        commit_copies()

    def _tokens(self, slot: Value) -> Value:
        return self._buffer("tokens", slot, self.plan.tokens * self.kernel.token_pitch)

    def _operands(self, slot: Value) -> list[tuple[list[Value], list[Value]]]:
        """A and B for each MMA of a step."""
        lane, dtype = lane_index(), self.config.dtype
        weights = self._buffer("weights", slot, _ROWS * STEP_BYTES)
        quarters = [
            load_matrices(weights + swizzled(lane & 15, 2 * at + (lane >> 4))) for at in range(4)
        ]
        last = self.plan.tokens - 1
        if not self.projection.decoded:
            row = self._tokens(slot) + (lane & last) * self.kernel.token_pitch + 16 * (lane >> 3)
            b = [word for at in (0, 64) for word in load_matrices(row + at)]
            return [(a, b[2 * at : 2 * at + 2]) for at, a in enumerate(quarters)]
        # A thread holds four neighbouring FP8 values where the MMA expects two pairs eight apart.
        # That only reorders the depth, and the activations are read in the same order.
        row = self._tokens(slot) + ((lane >> 2) & last) * self.kernel.token_pitch + 8 * (lane & 3)
        eighths = [words[at : at + 2] for words in quarters for at in (0, 2)]
        return [
            (
                [widen_e4m3(word, half, dtype) for half in range(2) for word in words],
                load_words(row + 32 * at, 8),
            )
            for at, words in enumerate(eighths)
        ]

    def _multiply(self, sums: Registers, step: Step, slot: Value) -> None:
        """A thread's sums are two tokens of one row, then of the row eight below."""
        projection, operands = self.projection, self._operands(slot)
        count = len(operands) // max(projection.scales_per_step, 1)
        total = sums.read() if projection.gated else [0.0] * 4
        for part, at in enumerate(range(0, len(operands), count)):
            partial = [0.0] * 4 if projection.scaled else total
            for a, b in operands[at : at + count]:
                partial = warp_mma(partial, a, b, self.config.dtype)
            if projection.scaled:
                first = self._buffer("scales", slot, 32) + 4 * projection.halves * part
                scales = load_floats(first, projection.halves)
                scales = [scales[0], scales[0], scales[-1], scales[-1]]
                partial = [fma(*terms) for terms in zip(partial, scales, total, strict=True)]
            total = partial
        if projection.gated:
            sums.write(total)
            return
        token = 2 * (lane_index() & 3)
        chosen_by = self.kernel.experts.tokens(self.routes, step.place) >> token
        weights = self.kernel.experts.weights(self.routes, step.place, token)
        for at, value in enumerate(total):
            share = select(chosen_by & (1 << at % 2) != 0, value * weights[at % 2], 0.0)
            sums[at] += self.kernel.sum_type(share)

    def _finish(self, sums: Registers, job: Value, turn: Value) -> None:
        """Add the warps' sums in a fixed order, and store the tile. The warps take turns."""
        warps, lane, dtype = self.plan.warps, lane_index(), self.config.dtype
        kind, size = self.kernel.sum_type, self.kernel.sums_bytes
        mine = self._shared("sums") + (turn & 1) * warps * WARP * size + lane * 16
        store_spread(mine + self.warp * WARP * size, sums.read())
        sync_block()
        with when(self.warp == turn & (warps - 1)):
            shares = [load_spread(mine + warp * WARP * size, 4, kind) for warp in range(warps)]
            total = [Float32(fold(operator.add, column)) for column in zip(*shares, strict=True)]
            row, pair = split(lane, 4)
            for at in range(min(2, self.plan.tokens)):
                token = 2 * pair + at
                real = (token < self.plan.tokens) & (self.first_token + token < self.args.tokens)
                if self.projection.gated:
                    place, tile = split(job, self.kernel.tiles)
                    line = element(self.inner, place * self.plan.tokens + token, self.inner_pitch)
                    results = [(8 * tile + row, swiglu(total[at], total[at + 2]))]
                else:
                    pitch = 2 * self.config.hidden_size
                    line = element(self.args.out, self.first_token + token, pitch)
                    results = [(_ROWS * job + row + 8 * i, total[at + 2 * i]) for i in range(2)]
                for column, value in results:
                    store(element(line, column, 2), pack([value, 0.0], dtype), only_if=real, size=2)
