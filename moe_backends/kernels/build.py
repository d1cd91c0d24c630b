"""The kernels that a plan stands for, compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import Int32, Int64

from moe_backends.formats import get_format
from moe_backends.kernels.arguments import NUMBERS, Arguments, Routes
from moe_backends.kernels.cast import build_cast
from moe_backends.kernels.dense import Dense
from moe_backends.kernels.dsl import Value, larger, loop, parts, select, smaller, tracing_for
from moe_backends.kernels.grouped.combine import Combine
from moe_backends.kernels.grouped.convert import Convert
from moe_backends.kernels.grouped.masks import Masks
from moe_backends.kernels.grouped.persistent import Persistent
from moe_backends.kernels.grouped.resident import ResidentDown
from moe_backends.kernels.grouped.route import Route
from moe_backends.kernels.grouped.sort import Sort
from moe_backends.kernels.launch import Kernel, compile_launches
from moe_backends.kernels.plan import CastPlan, DensePlan, GroupedPlan, Plan, ResidentGemm
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.kernels.routing import has_logits

_BATCH_MULTIPLE = 8
"""Of tokens, which keeps every batch's logits aligned."""


def kernels(plan: Plan) -> tuple[list[Kernel], list[Kernel]]:
    """In the order of their launches: those that run once, then those that run for each band."""
    if isinstance(plan, DensePlan):
        return [Dense(plan, is_up=True), Dense(plan, is_up=False)], []
    first: list[Kernel] = [Masks(plan)] if plan.masked else [Route(plan), Sort(plan)]
    first += [Convert(plan)] if plan.converts_apart else []
    if isinstance(down := plan.down, ResidentGemm):
        return [*first, Persistent(plan, plan.up), ResidentDown(plan, down)], []
    if plan.chained:
        return [*first, Persistent(plan, plan.up, down)], []
    combine = [] if plan.masked else [Combine(plan, down)]
    return [*first, Persistent(plan, plan.up)], [Persistent(plan, down), *combine]


def build(plan: Plan | CastPlan, sm: int) -> Any:
    with tracing_for(plan.features):
        return build_cast(plan, sm) if isinstance(plan, CastPlan) else _build_layer(plan, sm)


def _build_layer(plan: Plan, sm: int) -> Any:
    once, for_each_band = kernels(plan)
    bands = plan.bands if isinstance(plan, GroupedPlan) else 1
    stored = get_format(plan.config.quant).tensors(plan.config)
    names = [n for n in Arguments._fields if n not in Arguments._field_defaults or n in stored]

    def launch_all(values: tuple[Value, ...], stream: Any) -> None:
        with _each_batch(plan, Arguments(**dict(zip(names, values, strict=True)))) as args:
            for kernel in once:
                kernel.launch(args, stream)
            with loop(0, bands) as band:
                for kernel in for_each_band:
                    kernel.launch(args._replace(band=band), stream)

    return compile_launches(launch_all, [Int32] * NUMBERS + [Int64] * (len(names) - NUMBERS), sm)


@contextmanager
def _each_batch(plan: Plan, args: Arguments) -> Iterator[Arguments]:
    """A loop on the host over equal parts of a call whose rows would not all be resident."""
    if isinstance(plan, DensePlan) or not isinstance(down := plan.down, ResidentGemm):
        yield args
        return
    config, kind = plan.config, args.routes_kind
    most = larger(down.most_tokens(args.multiprocessors), _BATCH_MULTIPLE)
    size = parts(args.tokens, parts(args.tokens, most) * _BATCH_MULTIPLE) * _BATCH_MULTIPLE
    ids = select(kind == int(Routes.IDS_64), 8, 4) * config.top_k
    logits = select(kind == int(Routes.LOGITS_FLOAT32), 4, 2) * config.routed_experts
    pitches = {
        "x": select(args.x_scale != 0, 1, 2) * config.hidden_size,
        "x_scale": select(args.x_scale != 0, 4 * parts(config.hidden_size, ACTIVATION_GROUP), 0),
        "out": 2 * config.hidden_size,
        "routes": select(has_logits(args), logits, ids),
        "route_weights": 4 * config.top_k,
        "padding": select(args.padding != 0, 1, 0),
    }
    with loop(0, args.tokens, size) as first:
        moved = {
            name: getattr(args, name) + Int64(first) * pitch for name, pitch in pitches.items()
        }
        yield args._replace(tokens=smaller(size, args.tokens - first), **moved)
