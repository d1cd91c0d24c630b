"""Lists the distinct experts that a few tokens chose, in a block's shared memory."""

from cutlass import Float32, Int32

from moe_backends.kernels.arguments import Arguments, Routes
from moe_backends.kernels.dsl import WARP, Value, Variable, either, element, loop, select, when
from moe_backends.kernels.layout import Layout
from moe_backends.kernels.memory import atomic, load_float, load_floats, load_int, load_words, store
from moe_backends.kernels.plan import DensePlan
from moe_backends.kernels.routing import Router, has_logits, load_id, local_expert
from moe_backends.kernels.threads import (
    ballot,
    count_bits,
    count_lower_lanes,
    from_lane,
    lane_index,
    sync_block,
    thread_index,
    uniform,
    warp_index,
)


class RoutedExperts:
    """Experts are listed in the order of their first slots, which every block finds alike."""

    def __init__(self, plan: DensePlan) -> None:
        self.plan, self.config = plan, plan.config
        self.router = Router(plan.config)
        self.slots = plan.tokens * self.config.top_k
        self._weights_pitch = 4 * max(plan.tokens, 2)
        self.shared = Layout(
            by_expert=8 * self.config.num_experts * (plan.tokens > 1),
            by_slot=4 * self.slots,
            listed=4 * self.slots,
            count=4,
            weights=self._weights_pitch * self.slots + 32,
        )
        self.routing_bytes = plan.tokens * self.router.shared.fixed
        """Of the shared memory that `find` borrows."""

    def clear(self, shared: Value) -> None:
        """Needs no input, so it may come before the wait for inputs."""
        if self.plan.tokens > 1:
            with loop(thread_index(), self.config.num_experts, self.plan.warps * WARP) as expert:
                store(shared + 8 * expert, self.slots, 0)
            sync_block()

    def find(
        self, args: Arguments, first_token: Value, shared: Value, borrowed: Value, weighted: bool
    ) -> Value:
        """Route, with a warp for each token, and return the number of experts listed."""
        top_k, warp, lane = self.config.top_k, warp_index(), lane_index()
        by_slot, listed, count, weights = (
            shared + self.shared.offset(name) for name in ("by_slot", "listed", "count", "weights")
        )
        expert, weight = Variable(-1), Variable(0.0, Float32)
        with when((warp < self.plan.tokens) & (first_token + warp < args.tokens)):
            routers = borrowed + warp * self.router.shared.fixed
            self._route(args, first_token + warp, routers, expert, weight, weighted)
        chosen, slot = expert.value >= 0, warp * top_k + lane

        if self.plan.tokens == 1:
            with when(warp == 0):
                votes = ballot(chosen)
                entry = _entry(expert.value, 1, slot)
                store(listed + 4 * count_lower_lanes(votes), entry, only_if=chosen)
                store(count, count_bits(votes), only_if=lane == 0)
            first_slot = slot
        else:
            store(by_slot + 4 * slot, expert.value, only_if=(lane < top_k) & (slot < self.slots))
            atomic("min.s32", shared + 8 * expert.value, slot, chosen)
            atomic("or.b32", shared + 8 * expert.value + 4, Int32(1) << warp, chosen)
            sync_block()
            first_slot = load_int(shared + 8 * expert.value, chosen)
            with when(warp == 0):
                self._list(shared)
        if weighted:
            at = weights + first_slot * self._weights_pitch + 4 * warp
            store(at, weight.value, only_if=chosen)
        sync_block()
        return uniform(load_int(count))

    def _route(
        self,
        args: Arguments,
        token: Value,
        shared: Value,
        expert: Variable,
        weight: Variable,
        weighted: bool,
    ) -> None:
        top_k, lane = self.config.top_k, lane_index()
        routes, reads = either(has_logits(args))
        with routes:
            expert.value, weight.value = self.router.route(args, token, shared)
        with reads:
            slot = token * top_k + lane
            given = load_id(args.routes, args.routes_kind == int(Routes.IDS_64), slot, lane < top_k)
            share = load_float(element(args.route_weights, slot, 4), lane < top_k)
            # An expert that a token names twice keeps its first slot, with both weights.
            repeated, total = Variable(0), Variable(0.0, Float32)
            with loop(0, top_k, unroll=4) as other:
                same = from_lane(given, other) == given
                repeated.value |= select(same & (other < lane), 1, 0)
                if weighted:
                    total.value += select(same, from_lane(share, other), 0.0)
            expert.value, weight.value = select(repeated.value == 0, given, -1), total.value
        expert.value = local_expert(self.config, args, select(lane < top_k, expert.value, -1))

    def _list(self, shared: Value) -> None:
        lane, count = lane_index(), 0
        for base in range(0, self.slots, WARP):
            slot = base + lane
            expert = load_int(
                shared + self.shared.offset("by_slot") + 4 * slot, slot < self.slots, -1
            )
            first_slot, tokens = load_words(shared + 8 * expert, 8, expert >= 0, -1)
            votes = ballot(first_slot == slot)
            at = shared + self.shared.offset("listed") + 4 * (count + count_lower_lanes(votes))
            store(at, _entry(expert, tokens, slot), only_if=first_slot == slot)
            count += count_bits(votes)
        store(shared + self.shared.offset("count"), count, only_if=lane == 0)

    def _listed(self, shared: Value, place: Value) -> Value:
        return load_int(shared + self.shared.offset("listed") + 4 * place)

    def expert(self, shared: Value, place: Value) -> Value:
        return self._listed(shared, place) >> 16

    def tokens(self, shared: Value, place: Value) -> Value:
        """A bit for each token that chose the expert."""
        return self._listed(shared, place) & 0xFF

    def weights(self, shared: Value, place: Value, token: Value) -> list[Value]:
        """The router's weights for two neighbouring tokens; junk for one that did not choose it."""
        first_slot = (self._listed(shared, place) >> 8) & 0xFF
        row = shared + self.shared.offset("weights") + first_slot * self._weights_pitch
        return load_floats(row + 4 * token, 2)


def _entry(expert: Value, tokens: Value, first_slot: Value) -> Value:
    return (expert << 16) | (first_slot << 8) | tokens
