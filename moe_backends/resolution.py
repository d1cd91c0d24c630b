"""The outcome of choosing backends for a layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from moe_backends.backends.base import LAST_RESORT, UNLIMITED, Backend
from moe_backends.config import MoEConfig
from moe_backends.errors import OverrideError

Span = tuple[type[Backend], range]


class Tuning(NamedTuple):
    """What a table says. It is empty where the cost model chooses."""

    winners: tuple[Span, ...] = ()
    plans: Mapping[type[Backend], Mapping[int, Any]] = {}


@dataclass(frozen=True)
class Resolution:
    """Which backend serves each token count of one layer on one kind of device."""

    spans: tuple[Span, ...]
    """In order, from one token up. Only an override leaves large batches unserved."""
    rejections: dict[str, str]
    """Why the requested backend was refused or, for `auto`, why each candidate was."""
    fallback_message: str | None = None
    """What to tell a user who does not get what was asked for."""
    tuned: Mapping[type[Backend], Mapping[int, Any]] = field(default_factory=dict)
    """The plans that a table gives a backend, by the most tokens that each serves."""

    @classmethod
    def of(cls, backend: type[Backend], plan: Any = None) -> Self:
        """One backend, and perhaps one plan, for all the batches that it can take."""
        tuned = {} if plan is None else {backend: {backend.MAX_TOKENS: plan}}
        return cls(((backend, range(1, backend.MAX_TOKENS + 1)),), {}, tuned=tuned)

    def build(self, backend: type[Backend], config: MoEConfig, sm: int | None) -> Backend:
        return backend(config, sm, *[self.tuned[backend]] if backend in self.tuned else [])

    def backend_for(self, tokens: int) -> type[Backend]:
        """The backend that serves a batch of this many tokens."""
        if tokens < 0:
            raise ValueError(f"tokens is {tokens}, expected 0 or more")
        for backend, counts in self.spans:
            if tokens < counts.stop:
                return backend
        raise OverrideError(f"{backend.name} takes at most {counts[-1]} tokens, not {tokens}")

    def why_no_kernel(self, asked_for: type[Backend] | None) -> str | None:
        """Why the last resort runs although nobody asked for it, or None if it does not."""
        if all(each.PRIORITY != LAST_RESORT or each is asked_for for each, _ in self.spans):
            return None
        reasons = (f"{name}: {why}" for name, why in self.rejections.items())
        return "; ".join(reasons) or "no backend takes large batches"

    def describe(self) -> str:
        """One line, such as "densegemm up to 8 tokens, cutlass up to 511, then deepgemm"."""
        parts = [f"{b.name} up to {counts[-1]}" for b, counts in self.spans if ends(counts)]
        last, counts = self.spans[-1]
        if not parts:
            return last.name
        parts[0] += " token" if len(self.spans[0][1]) == 1 else " tokens"
        return ", ".join(parts if ends(counts) else [*parts, f"then {last.name}"])


def ends(counts: range) -> bool:
    return counts.stop <= UNLIMITED
