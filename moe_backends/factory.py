"""Chooses the backends of a layer. It knows none of them by name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from moe_backends.arch import RUN_SMS, device_sm, gpu_name, made_current, pick_device, sm_name
from moe_backends.backends.base import LAST_RESORT, Backend
from moe_backends.config import MoEConfig
from moe_backends.errors import FallbackWarning, OverrideError, UnsupportedError
from moe_backends.registry import AUTO, available_backends, find_backend
from moe_backends.resolution import Resolution, Span, Tuning, ends
from moe_backends.settings import OVERRIDE_VARIABLE, settings

if TYPE_CHECKING:
    import torch

    from moe_backends.layer import MoE


def resolve(
    config: MoEConfig, backend: str = AUTO, sm: int | None = None, gpu: str | None = None
) -> Resolution:
    """Choose backends for a layer. It needs no GPU; sm=None is the CPU.

    With a GPU's name it follows that GPU's tuned table. Only an unusable table gives a warning.
    """
    return _resolve(config, backend, sm, _tuning(config, sm, gpu), {})


def resolve_here(config: MoEConfig, backend: str, sm: int | None) -> Resolution:
    """`resolve` for the current GPU: by its table, and without kernels that prove wrong on it."""
    gpu = None if sm is None else gpu_name(sm)
    tuning = _tuning(config, sm, gpu)
    failed: dict[str, str] = {}
    while True:
        resolution = _resolve(config, backend, sm, tuning, failed)
        if not needs_check(sm, gpu):
            return resolution
        from moe_backends.trials.self_check import wrong_backends

        if not (wrong := wrong_backends(config, resolution, sm)):
            return resolution
        failed |= wrong


def needs_check(sm: int | None, gpu: str | None) -> bool:
    """An override has nothing to fall back on, and its tests do their own checking."""
    return gpu is not None and sm not in RUN_SMS and not current_override()


def _tuning(config: MoEConfig, sm: int | None, gpu: str | None) -> Tuning:
    if sm is None or gpu is None:
        return Tuning()
    from moe_backends.tuning.lookup import find_tuning

    return find_tuning(config, sm, gpu)


def _resolve(
    config: MoEConfig, backend: str, sm: int | None, tuning: Tuning, failed: dict[str, str]
) -> Resolution:
    requested = find_backend(backend)
    candidates = _candidates()
    reasons = {
        each.name: reason
        for each in ([requested] if requested else []) + candidates
        if (reason := failed.get(each.name) or _rejection(each, config, sm, requested))
    }
    granted = requested if requested and requested.name not in reasons else None
    eligible = [each for each in candidates if each.name not in reasons]
    spans = _spans(config, granted, eligible, tuning)
    every_reason = _listed(reasons)
    if not spans or ends(spans[-1][1]):
        batches = f" above {spans[-1][1][-1]} tokens" if spans else ""
        raise UnsupportedError(
            f"no backend can run this layer{batches} on {sm_name(sm)} ({every_reason})"
        )

    rejections = {n: why for n, why in reasons.items() if not requested or n == requested.name}
    resolution = Resolution(spans, rejections | failed, tuned=tuning.plans)
    if requested and not granted:
        problem = f"{requested.name} cannot run this layer: {reasons[requested.name]}"
    elif sm is not None and any(b.PRIORITY == LAST_RESORT and b is not granted for b, _ in spans):
        problem = f"{backend} has no kernel for this layer on {sm_name(sm)} ({every_reason})"
    elif failed:
        problem = _listed(failed)
    else:
        return resolution
    return replace(
        resolution, fallback_message=f"{problem}; the fallback is {resolution.describe()}"
    )


def select(config: MoEConfig, backend: str, sm: int | None, strict: bool = False) -> Resolution:
    """`resolve` for a layer about to be built: it obeys `use_backend`, and warns or raises."""
    override = current_override()
    # A backend named in the call stays, or a test's oracle would become the backend under test.
    overridden = override is not None and find_backend(backend) is None
    request = override if override and overridden else backend
    resolution = resolve_here(config, request, sm)
    if message := resolution.fallback_message:
        if override:
            raise OverrideError(f"{message}, which the override {override!r} forbids")
        if strict or settings().strict:
            source = "strict=True" if strict else "MOEB_STRICT"
            raise UnsupportedError(f"{message}, which {source} forbids")
        warnings.warn(message, FallbackWarning, stacklevel=3)
    if overridden and find_backend(request):
        return replace(resolution, spans=resolution.spans[:1])
    return resolution


def create_moe(
    config: MoEConfig,
    backend: str = AUTO,
    device: torch.device | str | int | None = None,
    strict: bool = False,
) -> MoE:
    """Build a layer and its kernels, by default on the current GPU or, without one, the CPU.

    A request that cannot be met gives one `FallbackWarning`, or `UnsupportedError` if `strict`.
    """
    from moe_backends.layer import MoE

    device = pick_device(device)
    with made_current(device):
        return MoE(config, select(config, backend, device_sm(device), strict), device)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make `auto` mean this backend alone, for layers built inside, in child processes too."""
    backend = find_backend(name)
    outer = current_override()
    os.environ[OVERRIDE_VARIABLE] = backend.name if backend else AUTO
    try:
        yield
    finally:
        if outer is None:
            os.environ.pop(OVERRIDE_VARIABLE, None)
        else:
            os.environ[OVERRIDE_VARIABLE] = outer


def current_override() -> str | None:
    """The name that `use_backend` or the pytest plugin has set, or None."""
    return os.environ.get(OVERRIDE_VARIABLE) or None


def _candidates() -> list[type[Backend]]:
    ranked = [each for each in available_backends().values() if each.PRIORITY is not None]
    return sorted(ranked, key=lambda each: each.PRIORITY or 0, reverse=True)


def _rejection(
    backend: type[Backend], config: MoEConfig, sm: int | None, requested: type[Backend] | None
) -> str | None:
    if backend is not requested and backend.name in settings().disable:
        return "MOEB_DISABLE names it"
    if reason := backend.rejection(config, sm):
        return reason
    if backend is not requested and sm in backend.EMULATED_SMS:
        return f"{sm_name(sm)} only emulates its instructions"
    return None


def _spans(
    config: MoEConfig, granted: type[Backend] | None, eligible: list[type[Backend]], tuning: Tuning
) -> tuple[Span, ...]:
    """Give each token count to the first claim that holds it, up to the first unclaimed one."""
    kernels = [each for each in eligible if each.PRIORITY != LAST_RESORT]
    claims = [(granted, _all_tokens(granted))] if granted else []
    # Two backends differ in their last bits, so an invariant layer keeps to the first.
    for each in [] if config.batch_invariant else kernels:
        # A table says nothing of backends that it did not time, so those keep their priority.
        if each in tuning.plans:
            claims += [span for span in tuning.winners if span[0] in eligible]
        best = each.best_tokens(config)
        claims.append((each, range(max(best.start, 1), min(best.stop, each.MAX_TOKENS + 1))))
    claims += [(each, _all_tokens(each)) for each in eligible]

    spans: list[Span] = []
    edges = {edge for _, counts in claims if counts for edge in (counts.start, counts.stop)}
    for start, stop in pairwise(sorted(edges)):
        winner = next((each for each, counts in claims if start in counts), None)
        if winner is None:
            break
        if spans and spans[-1][0] is winner:
            start = spans.pop()[1].start
        spans.append((winner, range(start, stop)))
    return tuple(spans)


def _all_tokens(backend: type[Backend]) -> range:
    return range(1, backend.MAX_TOKENS + 1)


def _listed(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
