"""The layer for a few tokens: two launches, no sort, each block routing for itself.

A block takes 16 weight rows at a time, and its warps share their depth. Every warp streams its
steps through a ring of its own, with the weights as operand A of `mma.sync` and one column for
each token. For the down projection the depth runs over all routed experts, which is the combine.
"""

import operator
from typing import Any, NamedTuple

from cutlass import Float32, Float64, cute

from moe_backends.kernels.activation import activate
from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dense_step import StepProduct, TokenRows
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
from moe_backends.kernels.layout import Layout
from moe_backends.kernels.memory import (
    commit_copies,
    copy_async,
    load_spread,
    piece_of_row,
    shared_base,
    store,
    store_spread,
    wait_for_copies,
)
from moe_backends.kernels.numeric import fold, pack
from moe_backends.kernels.pipeline import Barrier, RingCursor, publish_barriers
from moe_backends.kernels.plan import DensePlan
from moe_backends.kernels.projection import LINE_BYTES, Projection
from moe_backends.kernels.routed_experts import RoutedExperts
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import (
    busy_blocks,
    lane_index,
    start_next_kernel,
    sync_block,
    sync_warp,
    thread_index,
    wait_for_inputs,
    warp_index,
)
from moe_backends.kernels.weights import Place, WeightTile, prefetch_tensor_map

_ROWS = 16


class Step(NamedTuple):
    """128 bytes of 16 weight rows."""

    real: Value
    place: Value
    """Its expert's, among the routed ones."""
    tile: Value
    depth: Value


class Dense(Kernel[DensePlan]):
    def __init__(self, plan: DensePlan, is_up: bool) -> None:
        super().__init__(plan)
        self.projection = projection = Projection(plan.config, is_up, whole_lines=True)
        self.name = f"dense_{projection.name}"
        self.threads = plan.warps * WARP
        self.weights = WeightTile(projection, _ROWS, 8, read_once=True)
        self.tiles = projection.columns // self.weights.columns
        self.experts = RoutedExperts(plan)
        self.weighted = is_up == plan.config.router_weight_on_input
        """Whether this projection applies the router's weights."""
        # The padding puts the tokens that a warp reads together in different banks.
        self.token_pitch = projection.activation_step_bytes + 256 // projection.bits
        self.scale_bytes = projection.scale_layout(_ROWS).fixed
        # The order of a token's experts depends on the tokens beside it. Sums in float64 keep
        # that order out of its result.
        self.sum_type = Float32 if is_up or plan.tokens == 1 else Float64
        self.sums_bytes = 4 * self.sum_type.width // 8
        slots = plan.warps * plan.stages
        self.shared = Layout(
            weights=slots * _ROWS * LINE_BYTES,
            tokens=max(slots * plan.tokens * self.token_pitch, self.experts.routing_bytes),
            scales=slots * self.scale_bytes,
            full=slots * 8,
            sums=2 * self.threads * self.sums_bytes,
            experts=self.experts.shared.fixed,
        )
        self.shared_bytes = self.shared.fixed
        # The down projection starts beside the up projection, where shared memory lets it.
        self.blocks_per_sm = 2 if 2 * self.shared_bytes <= plan.features.shared_bytes else 1

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.multiprocessors, parts(args.tokens, self.plan.tokens)

    def tensor_maps(self, args: Arguments) -> list[Any]:
        return [self.weights.tensor_map(args)]

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        (tensor_map,) = tensor_maps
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
        plan, is_up, experts = self.plan, self.projection.is_up, self.kernel.experts
        thread = thread_index()
        Barrier(self._shared("full"), thread).initialize(1, thread < plan.warps * plan.stages)
        publish_barriers()
        with when(thread == 0):
            prefetch_tensor_map(self.tensor_map)
        experts.clear(self.routes)
        # The up projection starts the next kernel only after its own wait. So the down projection
        # may route and fetch weights at once, and waits only for its activations.
        if is_up:
            wait_for_inputs()
            start_next_kernel()
        borrowed, weighted = self._shared("tokens"), self.kernel.weighted
        routed = experts.find(self.args, self.first_token, self.routes, borrowed, weighted)

        self.jobs = routed * self.kernel.tiles if is_up else self.kernel.tiles
        self.steps = self.projection.steps if is_up else routed * self.projection.steps
        self.blocks = busy_blocks(self.jobs, cute.arch.grid_dim()[0])
        first_job = select(self.block < self.blocks, self.block, self.jobs)
        self.next_job, self.next_step = Variable(first_job), Variable(self.warp)

        ahead = [self._take_step() for _ in range(plan.stages)]
        for slot, step in enumerate(ahead):
            self._fetch_weights(step, slot)
        if not is_up:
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
        if self.projection.is_up:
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
            place = Place(
                self.kernel.experts.expert(self.routes, step.place), step.tile, step.depth
            )
            full = Barrier(self._buffer("full", slot, 8))
            target = self._buffer("weights", slot, weights.bytes)
            weights.fetch(self.args, self.tensor_map, target, full, place)
            self._scales(slot).fetch(self.args, place, factors_each_step=True)

    def _scales(self, slot: Value) -> Scales:
        return Scales(self.kernel.weights, self._buffer("scales", slot, self.kernel.scale_bytes))

    def _fetch_tokens(self, step: Step, slot: Value) -> None:
        """A token that did not choose the expert keeps old data, and its column is passed over."""
        projection, tokens = self.projection, self.plan.tokens
        pitch, step_bytes = 2 * projection.depth, projection.activation_step_bytes
        first, unit = split(lane_index(), step_bytes // 16)
        with when(step.real):
            chosen_by = self.kernel.experts.tokens(self.routes, step.place)
            column = step.depth * step_bytes + 16 * unit
            if projection.is_up:
                rows = element(self.args.x, self.first_token + first, pitch)
            else:
                rows = element(self.inner, step.place * tokens + first, pitch)
            source, real = piece_of_row(rows, column, pitch, step_bytes)
            target = self._tokens(slot) + first * self.kernel.token_pitch + 16 * unit
            for at in range(0, tokens, WARP * 16 // step_bytes):
                chose = (chosen_by >> (first + at)) & 1 != 0
                place = target + at * self.kernel.token_pitch
                copy_async(place, source + at * pitch, 16, chose, real, reuse=projection.is_up)
        commit_copies()

    def _tokens(self, slot: Value) -> Value:
        return self._buffer("tokens", slot, self.plan.tokens * self.kernel.token_pitch)

    def _multiply(self, sums: Registers, step: Step, slot: Value) -> None:
        kernel, token = self.kernel, 2 * (lane_index() & 3)
        weights = self._buffer("weights", slot, kernel.weights.bytes)
        product = StepProduct(self._scales(slot), weights, step.depth)
        route_weights = None
        if kernel.weighted:
            route_weights = kernel.experts.weights(self.routes, step.place, token)
        rows = TokenRows(self._tokens(slot), self.plan.tokens, kernel.token_pitch)
        if self.projection.is_up:
            sums.write(product.added_to(sums.read(), rows, route_weights))
            return
        chosen_by = kernel.experts.tokens(self.routes, step.place) >> token
        for at, value in enumerate(product.added_to([0.0] * 4, rows)):
            share = value * route_weights[at % 2] if route_weights else value
            sums[at] += kernel.sum_type(select(chosen_by & (1 << at % 2) != 0, share, 0.0))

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
                tile, values = job, total[at::2]
                line = element(self.args.out, self.first_token + token, 2 * self.config.hidden_size)
                if self.projection.is_up:
                    place, tile = split(job, self.kernel.tiles)
                    line = element(self.inner, place * self.plan.tokens + token, self.inner_pitch)
                    inputs = [values] if self.projection.gated else [[value] for value in values]
                    values = [activate(self.config, each) for each in inputs]
                for index, value in enumerate(values):
                    column = tile * self.kernel.weights.columns + 8 * index + row
                    store(element(line, column, 2), pack([value, 0.0], dtype), only_if=real, size=2)
