"""Times every candidate plan of a layer for each range of token counts, and makes the table."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.config import MoEConfig
from moe_backends.errors import UnsupportedError
from moe_backends.factory import resolve
from moe_backends.kernels.cache import toolchain
from moe_backends.registry import available_backends
from moe_backends.settings import settings
from moe_backends.tuning import trial
from moe_backends.tuning.lookup import plan_for
from moe_backends.tuning.table import Choice, Key, Range, Stored, Table
from moe_backends.tuning.trial import Candidate
from moe_backends.tuning.worker import Failure, Worker

_LIMITS = (*(2**power for power in range(13)), UNLIMITED)
_WORTH_A_CHANGE = 0.98
"""Of the usual plan's time. A smaller gain may be noise, and costs a further plan to compile."""
_WORTH_ROUNDING = 0.95
"""The same, for FP8 activations in place of 16-bit ones, which have many times the error."""
_COMPILE_SECONDS, _TRIAL_SECONDS = 300, 30
_MOST_COMPILERS = 16
_DECIMALS = 1

Progress = Callable[[str, int, int], None]
"""Takes a phase's name, its steps so far and all its steps."""


class Contest(NamedTuple):
    """The candidates for one range of token counts."""

    tokens: range
    candidates: list[Candidate]
    usual: Candidate | None
    """The cost model's choice, unless another package's backend serves."""

    @property
    def timed_at(self) -> tuple[int, ...]:
        last = self.tokens[-1] if self.tokens[-1] < UNLIMITED else 2 * (self.tokens[0] - 1)
        return tuple(dict.fromkeys([(2 * self.tokens[0] + last) // 3, last]))

    def worth(self, candidate: Candidate) -> float:
        """The share of the usual plan's time that it must be under, to replace that."""
        if self.usual is None or candidate == self.usual:
            return 1
        rounds = candidate.backend.QUANTIZES_ACTIVATIONS > self.usual.backend.QUANTIZES_ACTIVATIONS
        return _WORTH_ROUNDING if rounds else _WORTH_A_CHANGE


class Journal(Stored):
    """All that an interrupted run had found."""

    toolchain: str
    times: dict[str, dict[int, float]]
    """By candidate, and by the last count of the range."""
    dropped: dict[str, str]
    """The reason, by candidate."""


class Tuner:
    def __init__(self, config: MoEConfig, sm: int, gpu: str, resume: bool = True) -> None:
        self.key = Key.of(config, sm, gpu)
        self.config, self.path = config, settings().table_dir / self.key.file_name
        self.contests = list(_contests(config, sm))
        self.journal = Journal(toolchain=toolchain(), times={}, dropped={})
        # A journal is worth minutes, so one that is missing or damaged only means a new start.
        with suppress(OSError, ValueError):
            if resume and (found := Journal.read(self._journal_path)).toolchain == toolchain():
                self.journal = found

    @property
    def _journal_path(self) -> Path:
        return self.path.with_suffix(".journal")

    def run(self, progress: Progress) -> Table:
        """Finish the trials, and write the table."""
        _require_writable(self.path.parent, "MOEB_TABLE_DIR")
        # The process that times kernels gets them through the cache, which is private.
        _require_writable(settings().cache_dir, "MOEB_CACHE_DIR", mode=0o700)
        self.journal.write(self._journal_path)
        self._compile(progress)
        self._time(progress)
        try:
            table = Table(version=1, key=self.key, ranges=tuple(map(self._range, self.contests)))
        except UnsupportedError:
            # The cause may pass, as a full GPU does, so the next run must try again.
            self._journal_path.unlink(missing_ok=True)
            raise
        table.write(self.path)
        self._journal_path.unlink(missing_ok=True)
        return table

    def microseconds(self, candidate: Candidate, contest: Contest) -> float | None:
        """None for a candidate that was dropped, in whichever range, or was not timed."""
        if candidate.name in self.journal.dropped:
            return None
        return self.journal.times.get(candidate.name, {}).get(contest.tokens[-1])

    def untuned_microseconds(self, contest: Contest) -> float | None:
        """Of the cost model's choice, rounded as a table's times are."""
        time = self.microseconds(contest.usual, contest) if contest.usual else None
        return time and round(time, _DECIMALS)

    def _compile(self, progress: Progress) -> None:
        waiting = list(dict.fromkeys(each for _, each in self._untimed()))
        total, done, shared = len(waiting), [], iter(waiting)

        def compile_some(worker: Worker) -> None:
            with worker:
                for candidate in shared:
                    try:
                        worker.call(_COMPILE_SECONDS, trial.compile_candidate, candidate)
                    except Failure as failure:
                        self.journal.dropped[candidate.name] = f"while compiling, {failure}"
                    done.append(candidate)
                    progress("Compiling", len(done), total)

        count = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
        workers = [Worker(trial.start_compiling) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            try:
                list(threads.map(compile_some, workers))
            finally:
                waiting.clear()
                for worker in workers:
                    worker.kill()
        self.journal.write(self._journal_path)

    def _time(self, progress: Progress) -> None:
        waiting, journal = list(self._untimed()), self.journal
        with Worker(trial.start_timing, self.config) as worker:
            for done, (contest, candidate) in enumerate(waiting, 1):
                if candidate.name not in journal.dropped:
                    work = trial.time_candidate, candidate, contest.timed_at
                    try:
                        time = worker.call(_TRIAL_SECONDS, *work)
                        journal.times.setdefault(candidate.name, {})[contest.tokens[-1]] = time
                    except Failure as failure:
                        journal.dropped[candidate.name] = str(failure)
                    journal.write(self._journal_path)
                progress("Timing", done, len(waiting))

    def _untimed(self) -> Iterator[tuple[Contest, Candidate]]:
        for contest in self.contests:
            for each in contest.candidates:
                if each.name not in self.journal.dropped and not self.microseconds(each, contest):
                    yield contest, each

    def _range(self, contest: Contest) -> Range:
        times = {c: t for c in contest.candidates if (t := self.microseconds(c, contest))}
        if not times:
            reasons = (f"{c.name} ({self.journal.dropped[c.name]})" for c in contest.candidates)
            raise UnsupportedError(
                f"no candidate works at {contest.tokens[0]} tokens: {'; '.join(reasons)}"
            )
        ranked = sorted(times, key=lambda each: times[each] / contest.worth(each))
        best: dict[str, Choice] = {}
        for each in ranked:
            name, time = each.backend.name, round(times[each], _DECIMALS)
            best.setdefault(name, Choice(backend=name, plan=each.plan.label, microseconds=time))
        last = contest.tokens[-1]
        return Range(last=last if last < UNLIMITED else None, choices=tuple(best.values()))


def _require_writable(folder: Path, setting: str, mode: int = 0o777) -> None:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"cannot write to {folder} ({error.strerror}); set {setting} to another folder"
        ) from error


def _contests(config: MoEConfig, sm: int) -> Iterator[Contest]:
    usual = resolve(config, sm=sm)
    if reason := usual.why_no_kernel(None):
        raise UnsupportedError(f"there is no kernel to tune for this layer ({reason})")
    backends = [
        each
        for each in available_backends().values()
        if issubclass(each, CompiledBackend) and each.name not in usual.rejections
    ]
    plans = {each: each.plans(config, sm) for each in backends}
    # With the cost model's own limits, its choice is always one of the candidates.
    limits = {*_LIMITS, *(counts[-1] for _, counts in usual.spans)}
    limits |= {limit for each in plans.values() for limit in each}
    for below, limit in pairwise([0, *sorted(limits)]):
        candidates = [
            Candidate(each, plan, sm)
            for each in backends
            for plan in each.candidates(config, sm, limit)
        ]
        backend = usual.backend_for(limit)
        choice = next(
            (Candidate(b, plan_for(plans[b], limit), sm) for b in backends if b is backend), None
        )
        yield Contest(range(below + 1, limit + 1), candidates, choice)
