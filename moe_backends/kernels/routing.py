"""Top-k routing of one token by one warp, and the reading of ids that were routed elsewhere."""

import operator
from collections.abc import Callable, Sequence
from math import gcd, inf

from cutlass import Float32

from moe_backends.config import MoEConfig
from moe_backends.kernels import numeric
from moe_backends.kernels.arguments import Arguments, Routes
from moe_backends.kernels.dsl import (
    WARP,
    Registers,
    Value,
    Variable,
    as_float,
    either,
    element,
    in_range,
    loop,
    parts,
    select,
    split,
)
from moe_backends.kernels.layout import Layout
from moe_backends.kernels.memory import (
    atomic,
    load_float,
    load_floats,
    load_int,
    load_words,
    store,
)
from moe_backends.kernels.numeric import fold, maximum, minimum
from moe_backends.kernels.threads import (
    ballot,
    count_bits,
    count_lower_lanes,
    from_lane,
    from_partner,
    lane_index,
    reduce_lanes,
    sync_warp,
    warp_integer,
)

# NaN and -inf become this, and so still rank above the experts that may not be chosen.
_LOWEST = -1e38


def has_logits(args: Arguments) -> Value:
    return args.routes_kind >= int(Routes.LOGITS_FLOAT32)


def load_id(ids: Value, wide: Value, slot: Value, only_if: Value) -> Value:
    """A slot of int32 or, if `wide`, int64 ids; -1 where it is skipped or is no int32."""
    address = element(ids, select(wide, 2 * slot, slot), 4)
    low, high = load_int(address, only_if, -1), load_int(address + 4, only_if & wide)
    return select(high == 0, low, -1)


def local_expert(config: MoEConfig, args: Arguments, expert: Value) -> Value:
    """An id's index among this rank's weights, or -1."""
    index = expert
    if args.expert_map is not None:
        known = in_range(expert, config.routed_experts)
        index = load_int(element(args.expert_map, expert, 4), known, -1)
    return select(in_range(index, config.num_experts), index, -1)


class Router:
    """Each lane holds a run of consecutive experts, all of one group.

    The k-th best of the lanes' maxima bounds the k-th best score from below, and leaves few
    candidates. These are ranked by counting, so no step waits for k reductions in turn.
    """

    def __init__(self, config: MoEConfig) -> None:
        self.config, self.routing = config, config.routing
        self.groups = self.routing.num_groups
        if self.routing.top_groups == self.groups:
            self.groups = 1
        self.group_size = config.routed_experts // self.groups
        self.group_lanes = 1 << ((WARP // self.groups).bit_length() - 1)
        self.run = parts(self.group_size, self.group_lanes)
        self.shared = Layout(
            maxima=4 * WARP,
            count=4,
            chosen=8 * config.top_k,
            candidates=8 * min(config.top_k, WARP) * self.run,
            scores=4 * WARP * self.run * self.routing.correction_bias,
        )
        """Of one warp."""

    def route(
        self,
        args: Arguments,
        token: Value,
        shared: Value,
        after_loads: Callable[[], None] = lambda: None,
    ) -> tuple[Value, Value]:
        """Lane j below top_k gets the token's j-th expert, -1 for padding, and its weight."""
        routing, lane = self.routing, lane_index()
        group, place = split(lane, self.group_lanes)
        first = group * self.group_size + place * self.run
        held = select(group < self.groups, self.group_size - place * self.run, 0)
        padded = load_words(element(args.padding, token, 1), 1, args.padding != 0)[0] != 0
        if routing.correction_bias:
            bias = self._load_run(args.correction_bias, first, held, "float32")
        logits = self._load_logits(args, token, first, held)
        logits = self._mask([maximum(logit, _LOWEST) for logit in logits], held)
        after_loads()

        softmax = routing.scoring == "softmax"
        # Renormalizing divides by the chosen scores' sum anyway, so theirs need no other.
        among_chosen = softmax and routing.renormalize and not routing.correction_bias
        if softmax and not among_chosen:
            score_of = _softmax_among(logits)
        else:
            score_of = numeric.sigmoid if routing.scoring == "sigmoid" else _sqrt_softplus

        # Scores rise with the logits, which rank better: they do not saturate into ties.
        keys = logits
        if routing.correction_bias:
            scores = [score_of(logit) for logit in logits]
            for index, score in enumerate(scores):
                at = shared + self.shared.offset("scores") + 4 * (first + index)
                store(at, score, only_if=index < held)
            keys = [maximum(a + b, _LOWEST) for a, b in zip(scores, bias, strict=True)]
            keys = self._mask(keys, held)
        if self.groups > 1:
            keys = self._mask(keys, select(self._group_is_chosen(keys, group), held, 0))

        key, expert = self._top_k(keys, first, shared)
        chosen = lane < self.config.top_k
        if routing.correction_bias:
            weight = load_float(shared + self.shared.offset("scores") + 4 * expert, chosen)
        else:
            weight = numeric.exp(key - from_lane(key, 0)) if among_chosen else score_of(key)
        if routing.renormalize:
            lanes = 1 << (self.config.top_k - 1).bit_length()
            total = reduce_lanes(select(chosen, weight, 0.0), operator.add, lanes)
            weight *= numeric.reciprocal(maximum(total, 1e-30))
        return select(padded, -1, expert), weight * routing.scale

    def _mask(self, values: Sequence[Value], held: Value) -> list[Value]:
        return [select(index < held, value, -inf) for index, value in enumerate(values)]

    def _load_run(self, row: Value, first: Value, held: Value, dtype: str) -> list[Value]:
        """This lane's values of a row, by the widest loads that stay aligned."""
        size = 4 if dtype == "float32" else 2
        width = gcd(16 // size, self.run, self.group_size)
        values: list[Value] = []
        for index in range(0, self.run, width):
            words = load_words(element(row, first, size) + index * size, width * size, index < held)
            values += numeric.unpack(words, dtype)[:width]
        return values

    def _load_logits(self, args: Arguments, token: Value, first: Value, held: Value) -> list[Value]:
        logits = Registers(self.run)

        def load(dtype: str, size: int) -> None:
            row = element(args.routes, token, size * self.config.routed_experts)
            logits.write(self._load_run(row, first, held, dtype))

        wide, narrow = either(args.routes_kind == int(Routes.LOGITS_FLOAT32))
        with wide:
            load("float32", 4)
        with narrow:
            brain, half = either(args.routes_kind == int(Routes.LOGITS_BFLOAT16))
            with brain:
                load("bfloat16", 2)
            with half:
                load("float16", 2)
        return logits.read()

    def _group_is_chosen(self, keys: Sequence[Value], group: Value) -> Value:
        if self.routing.correction_bias and self.group_size > 1:
            best, second = fold(_best_two, [(key, Float32(-inf)) for key in keys])
            for step in range(self.group_lanes.bit_length() - 1):
                theirs = from_partner(best, 1 << step), from_partner(second, 1 << step)
                best, second = _best_two((best, second), theirs)
            merit = best + second
        else:
            merit = reduce_lanes(fold(maximum, keys), maximum, self.group_lanes)
        rivals = [from_lane(merit, other * self.group_lanes) for other in range(self.groups)]
        ahead = [_beats(rival, other, merit, group) for other, rival in enumerate(rivals)]
        return fold(operator.add, ahead) < self.routing.top_groups

    def _top_k(self, keys: Sequence[Value], first: Value, shared: Value) -> tuple[Value, Value]:
        """Lane j's result is the j-th best key and its expert."""
        top_k, lane = self.config.top_k, lane_index()
        maxima, count, chosen, candidates = (
            shared + self.shared.offset(name)
            for name in ("maxima", "count", "chosen", "candidates")
        )
        best = fold(maximum, keys)
        store(maxima + 4 * lane, best)
        store(count, 0, only_if=lane == 0)
        sync_warp()
        others = [other for at in range(0, 4 * WARP, 16) for other in load_floats(maxima + at, 4)]
        ahead = fold(operator.add, [select(other > best, 1, 0) for other in others])
        last = warp_integer("max", select(ahead < top_k, ahead * WARP + lane, 0))
        bound = from_lane(best, last)
        # Of the lanes that tie at the bound, only the lowest can hold a winner.
        tied_ahead = select(best == bound, count_lower_lanes(ballot(best == bound)), 0)
        bound = select(ahead + tied_ahead < top_k, bound, float("nan"))

        passing = [key >= bound for key in keys]
        if self.run == 1:
            votes = ballot(passing[0])
            place, total = count_lower_lanes(votes), count_bits(votes)
        else:
            mine = fold(operator.add, [select(passes, 1, 0) for passes in passing])
            place, total = atomic("add.s32", count, mine, mine > 0), warp_integer("add", mine)
        address = candidates + 8 * place
        for index, (key, passes) in enumerate(zip(keys, passing, strict=True)):
            store(address, key, first + index, only_if=passes)
            address = select(passes, address + 8, address)
        sync_warp()

        with loop(0, total, WARP) as start:
            present = start + lane < total
            key, expert = load_words(candidates + 8 * (start + lane), 8, present)
            rank = Variable(0)
            with loop(0, total, 4) as base:
                for index in range(4):
                    there = base + index < total
                    rival, other = load_words(candidates + 8 * (base + index), 8, there)
                    beaten = _beats(as_float(rival), other, as_float(key), expert)
                    rank.value += select(there, beaten, 0)
            store(chosen + 8 * rank.value, key, expert, only_if=present & (rank.value < top_k))
        sync_warp()
        key, expert = load_words(chosen + 8 * lane, 8, lane < top_k)
        return as_float(key), expert


def _beats(key: Value, index: Value, other_key: Value, other_index: Value) -> Value:
    """1 if the first ranks ahead, else 0. Ties go to the lower index."""
    return select((key > other_key) | ((key == other_key) & (other_index > index)), 1, 0)


def _best_two(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    return maximum(a[0], b[0]), maximum(minimum(a[0], b[0]), maximum(a[1], b[1]))


def _softmax_among(logits: Sequence[Value]) -> Callable[[Value], Value]:
    peak = reduce_lanes(fold(maximum, logits), maximum)
    total = fold(operator.add, [numeric.exp(logit - peak) for logit in logits])
    inverse = numeric.reciprocal(reduce_lanes(total, operator.add))
    return lambda logit: numeric.exp(logit - peak) * inverse


def _sqrt_softplus(x: Value) -> Value:
    small = numeric.exp(numeric.magnitude(x), -1.0)
    # 1 + small would round away the digits of a small argument.
    series = small * (1.0 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5)))))
    return numeric.square_root(
        maximum(x, 0.0) + select(small < 1 / 16, series, numeric.log(1.0 + small))
    )
