"""The down projection and the combine in one launch, for narrow experts.

Each block keeps a share of the sorted rows in shared memory and sweeps the output's columns. Its
other warps sum the last band of columns for a share of the tokens. So the per-expert outputs,
which are most of such a layer's traffic, never leave L2.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import (
    WARP,
    Value,
    Variable,
    asm,
    either,
    element,
    loop,
    parts,
    select,
    split,
    when,
)
from moe_backends.kernels.grouped.band_ring import BandRing, join
from moe_backends.kernels.grouped.combine import load_route, weighted_sum
from moe_backends.kernels.grouped.direct_epilogue import DirectEpilogue
from moe_backends.kernels.grouped.fragments import MMA_ROWS, Fragments, weight_tile
from moe_backends.kernels.grouped.resident_share import Shares
from moe_backends.kernels.grouped.rows import Rows, rows_for
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.grouped.step import Share, add_step
from moe_backends.kernels.grouped.warpgroup_multiplier import WarpgroupMultiplier
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import (
    commit_copies,
    copy_async,
    load_int,
    load_words,
    piece_of_row,
    shared_base,
    store,
    store_last_use,
    swizzled,
    wait_for_copies,
)
from moe_backends.kernels.pipeline import Barrier, RingCursor, publish_barriers
from moe_backends.kernels.plan import GroupedPlan, ResidentGemm
from moe_backends.kernels.projection import LINE_BYTES
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import (
    from_lane,
    lane_index,
    start_next_kernel,
    sync_block,
    sync_team,
    sync_warp,
    thread_index,
    uniform,
    wait_for_inputs,
    warp_index,
)
from moe_backends.kernels.weights import Place, prefetch_tensor_map

_MMA_THREADS = ResidentGemm.tile.mma_threads
_MMA_WARPS = _MMA_THREADS // WARP
_FIRST_COMBINER = _MMA_THREADS + 3 * WARP
"""One warp fetches weights, and two spare the MMA warps the latency of the ring's counters."""
_COMBINERS = 8 * WARP
_UNITS = 8
"""Of 16 bytes, in a row of a plane or of one step."""
_MMA_BARRIER, _SHARE_BARRIER, _COMBINE_BARRIER = 1, 2, 3


class ResidentDown(Kernel[GroupedPlan]):
    name = "resident_down"
    threads = _FIRST_COMBINER + _COMBINERS
    blocks_per_sm = 1

    def __init__(self, plan: GroupedPlan, gemm: ResidentGemm) -> None:
        super().__init__(plan)
        self.gemm, self.shared_bytes = gemm, gemm.shared.fixed
        self.weights = weight_tile(gemm.projection, gemm.tile)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.multiprocessors, 1

    def tensor_maps(self, args: Arguments) -> list[Any]:
        return [self.weights.tensor_map(args)]

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        (tensor_map,) = tensor_maps
        gemm, shared, thread = self.gemm, uniform(shared_base()), thread_index()
        scale_lanes = WARP * gemm.projection.has_scales
        for name, count, arrivals in (
            ("full", gemm.stages, gemm.projection.steps + scale_lanes),
            ("empty", gemm.stages, _MMA_WARPS),
            ("writable", gemm.most_bands, 1),
            ("written", gemm.most_bands, _MMA_WARPS),
        ):
            Barrier(shared + gemm.shared.offset(name), thread).initialize(arrivals, thread < count)
        publish_barriers()
        wait_for_inputs()
        place = shared + gemm.shared.offset("rank")
        with when(thread == 0):
            prefetch_tensor_map(tensor_map)
            store(place, *join(self.scratch(args, "counters"), cute.arch.grid_dim()[0]))
        sync_block()
        start_next_kernel()
        rank, ranks = map(uniform, load_words(place, 8))
        with when(rank < ranks):
            _Block(self, args, shared, rank, ranks).run(tensor_map)


class _Block:
    """One block's run."""

    def __init__(
        self, kernel: ResidentDown, args: Arguments, shared: Value, rank: Value, ranks: Value
    ) -> None:
        self.kernel, self.args, self.shared, self.rank, self.ranks = (
            kernel,
            args,
            shared,
            rank,
            ranks,
        )
        self.gemm, self.projection = kernel.gemm, kernel.gemm.projection
        self.top_k = kernel.config.top_k
        planes, counters = kernel.scratch(args, "outputs"), kernel.scratch(args, "counters")
        self.ring = BandRing(self.gemm, planes, counters, args.tokens * self.top_k, ranks)
        self.shares = Shares(self.gemm, kernel.scratch(args, "down_tiles"), shared, ranks)

    def _shared(self, name: str) -> Value:
        return self.shared + self.gemm.shared.offset(name)

    def run(self, tensor_map: Any) -> None:
        warp = warp_index()
        multiplies, others = either(warp < _MMA_WARPS)
        with multiplies:
            self._multiply(warp)
        with others:
            with when(warp == _MMA_WARPS):
                self._fetch_weights(tensor_map)
            with when((warp == _MMA_WARPS + 1) | (warp == _MMA_WARPS + 2)):
                self._pass_bands(opens=warp == _MMA_WARPS + 1)
            with when(warp >= _FIRST_COMBINER // WARP):
                self._combine(thread_index() - _FIRST_COMBINER)

    def _operands(self, slot: Value, step: int, place: Value) -> Operands:
        gemm, index = self.gemm, slot * self.projection.steps + step
        return Operands(
            weights=self._shared("weights") + index * gemm.columns * LINE_BYTES,
            tokens=self._shared("rows") + (step * gemm.rows + place) * LINE_BYTES,
            weight_scales=self._shared("weight_scales") + index * gemm.scale_bytes,
            token_scales=self._shared("token_scales") + (step * gemm.rows + place) * 4,
        )

    @contextmanager
    def _each_share(self, band: Value, loads: bool) -> Iterator[None]:
        """With fewer blocks than it was planned for, a block loads several shares for each band."""
        shares, thread = self.shares, thread_index()
        with loop(self.rank, shares.count, self.ranks) as share:
            with when((band == 0) | (shares.count > self.ranks)):
                sync_team(_SHARE_BARRIER, _MMA_THREADS + WARP)
                if loads:
                    shares.clear(thread == 0)
                    sync_team(_MMA_BARRIER, _MMA_THREADS)
                    shares.list_segments(share, thread, _MMA_THREADS)
                sync_team(_SHARE_BARRIER, _MMA_THREADS + WARP)
                if loads:
                    self._load_rows()
            yield

    def _load_rows(self) -> None:
        source, thread = rows_for(self.projection, self.kernel, self.args), thread_index()
        first, unit = split(thread, _UNITS)
        steps = [self._operands(0, step, 0) for step in range(self.projection.steps)]
        with self.shares.each_segment() as segment:
            with loop(first, segment.rows, _MMA_THREADS // _UNITS) as row:
                start = source.address(segment.first_row + row, 0)
                for step, operands in enumerate(steps):
                    offset = step * LINE_BYTES + 16 * unit
                    piece, real = piece_of_row(start, offset, source.pitch, LINE_BYTES)
                    target = operands.tokens + swizzled(segment.place + row, unit)
                    copy_async(target, piece, 16, True, real)
            with loop(thread, segment.rows, _MMA_THREADS) as row:
                at, place = segment.first_row + row, 4 * (segment.place + row)
                slot = element(self.kernel.scratch(self.args, "slot_of_row"), at, 4)
                copy_async(self._shared("slots") + place, slot, 4, True)
                for step, operands in enumerate(steps if self.projection.fp8_activations else []):
                    scale = source.scale_address(at, step * self.projection.step_depth)
                    copy_async(operands.token_scales + place, scale, 4, True)
        commit_copies()
        wait_for_copies()
        asm("fence.proxy.async.shared::cta;")
        sync_team(_MMA_BARRIER, _MMA_THREADS)

    def _fetch_weights(self, tensor_map: Any) -> None:
        weights, cursor = self.kernel.weights, RingCursor(self.gemm.stages)
        with loop(0, self.ring.bands) as band, self._each_share(band, loads=False):
            first, count = self.ring.tiles(band)
            with loop(first, first + count) as tile, self.shares.each_segment() as segment:
                full = Barrier(self._shared("full"), cursor.slot)
                Barrier(self._shared("empty"), cursor.slot).wait(cursor.phase ^ 1)
                for step in range(self.projection.steps):
                    operands = self._operands(cursor.slot, step, 0)
                    place = Place(segment.expert, tile, step)
                    weights.fetch(self.args, tensor_map, operands.weights, full, place)
                    Scales(weights, operands.weight_scales).fetch(self.args, place)
                if self.projection.has_scales:
                    full.arrive_after_copies()
                cursor.advance()
        commit_copies()
        wait_for_copies()

    def _multiply(self, warp: Value) -> None:
        """The warpgroups take a segment's rows in turns, 64 at a time."""
        warpgroup, place = split(warp, 4)
        fragments = Fragments(
            self.kernel.weights, MMA_ROWS, False, place, self.gemm.tile.warpgroups
        )
        multiplier = WarpgroupMultiplier(fragments, self.gemm.rows)
        epilogue = DirectEpilogue(fragments)
        cursor, turn = RingCursor(self.gemm.stages), Variable(warpgroup)
        with loop(0, self.ring.bands) as band:
            lap, ring_place = self.ring.locate(band)
            Barrier(self._shared("writable"), ring_place).wait(lap & 1)
            with (
                self._each_share(band, loads=True),
                loop(0, self.ring.tiles(band)[1]) as index,
                self.shares.each_segment() as segment,
            ):
                Barrier(self._shared("full"), cursor.slot).wait(cursor.phase)
                with loop(turn.value * MMA_ROWS, segment.rows, 2 * MMA_ROWS) as row:
                    slots = self._shared("slots") + 4 * (segment.place + row)
                    rows = [load_int(slots + 4 * t) for t in epilogue.tokens]
                    multiplier.clear()
                    share = Share(multiplier, MMA_ROWS)
                    for step in range(self.projection.steps):
                        operands = self._operands(cursor.slot, step, segment.place + row)
                        add_step([share], operands, step)
                    share.finish(operands)
                    real = [row + token < segment.rows for token in epilogue.tokens]
                    epilogue.run(self.ring.plane(band, index), rows, real, 0)
                turn.value = (turn.value + parts(segment.rows, MMA_ROWS)) & 1
                sync_warp()
                Barrier(self._shared("empty"), cursor.slot).arrive(lane_index() == 0)
                cursor.advance()
            Barrier(self._shared("written"), ring_place).arrive(lane_index() == 0)

    def _pass_bands(self, opens: Value) -> None:
        """One thread tells the MMA warps that a band is free, another the grid that it is full."""
        with when(lane_index() == 0), loop(0, self.ring.bands) as band:
            lap, place = self.ring.locate(band)
            before, after = either(opens)
            with before:
                self.ring.wait_to_write(band)
                Barrier(self._shared("writable"), place).arrive()
            with after:
                Barrier(self._shared("written"), place).wait(lap & 1)
                self.ring.signal(band, reads=False)

    def _combine(self, thread: Value) -> None:
        args, top_k, threads = self.args, self.top_k, _COMBINERS
        out = Rows(args.out, self.projection.columns)
        share = parts(args.tokens, self.ranks)
        start = self.rank * share
        own, unit = split(thread, _UNITS)
        with loop(0, self.ring.bands) as band:
            with when(thread == 0):
                self.ring.wait_to_read(band)
            sync_team(_COMBINE_BARRIER, threads)
            first, count = self.ring.tiles(band)
            with loop(0, count * share, threads // _UNITS) as base:
                index, token = split(base + own, share)
                token += start
                real = (index < count) & (token < args.tokens)
                plane = self.ring.plane(band, index).address(token * top_k, 8 * unit)
                pieces = [load_words(plane + 16 * _UNITS * j, 16, real) for j in range(top_k)]
                routes = [
                    load_route(
                        self.kernel, args, token * top_k + j + unit, real & (j + unit < top_k)
                    )
                    for j in range(0, top_k, _UNITS)
                ]
                terms = []
                for j, words in enumerate(pieces):
                    lane = (lane_index() & -_UNITS) + j % _UNITS
                    row, weight = (from_lane(value, lane) for value in routes[j // _UNITS])
                    terms.append((weight, [select(row >= 0, word, 0) for word in words]))
                target = out.address(token, (first + index) * self.gemm.columns + 8 * unit)
                store_last_use(target, weighted_sum(terms, self.kernel.config.dtype), real)
            sync_team(_COMBINE_BARRIER, threads)
            with when(thread == WARP):
                self.ring.signal(band, reads=True)
