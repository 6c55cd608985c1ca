"""The cases of a run, and which case of another run each one corresponds to."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

from ..curves import REDUCING, Variant
from ..logs.collectives import COLLECTIVES
from ..records import Collective, Estimate, Job, Log, Result, Step, Verify
from ..results import Run
from .noise import Timing

PART_ALIGNMENT = 16  # each rank's part of a buffer is rounded down to this many bytes
WIDEST_ELEMENT = 8
WORST_FIRST = ("fail", "error", "slow", "skip", "pass")
USUAL_ITERATIONS = 5  # for a log that has a spread, and has lost the line with its settings
MOST_ITERATIONS = 10**9  # more would round a quantile of them to 1
COPY = re.compile(r" #\d+$")  # a suite numbers the cases that it holds more than once

T = TypeVar("T")


def _times(result: Result) -> tuple[float | None, float | None, float | None, int | None]:
    """The median, the least, the most, and the number of iterations."""
    if isinstance(result, Collective):
        return result.time_s, result.time_min_s, result.time_max_s, result.repeats
    if isinstance(result, Step):
        return result.step_time_s, result.step_time_min_s, result.step_time_max_s, result.iters
    return result.predicted_step_time_s if isinstance(result, Estimate) else None, None, None, None


def timing_of(results: Sequence[Result]) -> Timing | None:
    timed = [(seconds, least, most, count) for seconds, least, most, count in map(_times, results) if seconds]
    if not timed:
        return None
    rounding = max((r.time_rounding or 0 for r in results if isinstance(r, Collective)), default=0)
    times = tuple(each[0] for each in timed)
    spreads = [
        (math.log(seconds / least), math.log(most / seconds), count or USUAL_ITERATIONS)
        for seconds, least, most, count in timed
        if least and most and least <= seconds <= most
    ]
    if not spreads:
        return Timing(times, rounding=rounding)
    below, above, iterations = map(median, zip(*spreads, strict=True))
    return Timing(times, below, above, min(int(iterations), MOST_ITERATIONS), rounding)


@dataclass(eq=False)
class Case:
    """More than one result if it was measured again, as in a burn-in, or by several baselines."""

    results: list[Result] = field(default_factory=list)

    @property
    def worst(self) -> Result:
        return min(self.results, key=lambda result: WORST_FIRST.index(result.status))

    @property
    def status(self) -> str:
        return self.worst.status

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def kind(self) -> str:
        return self.results[0].kind

    @property
    def collectives(self) -> list[Collective]:
        return [result for result in self.results if isinstance(result, Collective)]

    @property
    def size(self) -> int:
        first = self.results[0]
        return first.bytes if isinstance(first, Collective) else 0

    @property
    def timing(self) -> Timing | None:
        return timing_of(self.results)


@dataclass(frozen=True, eq=False)
class Pair:
    base: Case | None
    new: Case | None

    @property
    def either(self) -> Case:
        case = self.base or self.new
        assert case is not None
        return case


def _match(
    ours: Sequence[T], theirs: Sequence[T], *keys: Callable[[T], Hashable]
) -> list[tuple[T | None, T | None]]:
    """One to one, by the first key, and what that leaves over by the next."""
    partners: dict[int, T] = {}
    spare = dict(enumerate(theirs))
    for key in keys:
        waiting = defaultdict(list)
        for place in reversed(spare):
            waiting[key(spare[place])].append(place)
        for place, item in enumerate(ours):
            if place not in partners and (found := waiting[key(item)]):
                partners[place] = spare.pop(found.pop())
    pairs: list[tuple[T | None, T | None]] = [(item, partners.get(place)) for place, item in enumerate(ours)]
    return pairs + [(None, item) for item in spare.values()]


def copy_number(result: Result) -> str:
    match = COPY.search(result.name)
    return match[0] if match else ""


@dataclass(frozen=True)
class Sweep:
    variant: Variant
    in_place: bool
    copy: str
    ranks: int | None
    cases: dict[int, Case]  # by size


def is_sized(result: Collective) -> bool:
    """A size that was rounded down to nothing measures nothing."""
    return result.bytes > 0 or result.collective == "barrier"


def sweeps_of(run: Run) -> list[Sweep]:
    found: dict[tuple[Variant, bool, str, int | None], dict[int, Case]] = defaultdict(
        lambda: defaultdict(Case)
    )
    for result in filter(is_sized, run.of_kind(Collective)):
        key = Variant.of(result), result.in_place, copy_number(result), result.ranks
        found[key][result.bytes].results.append(result)
    return [Sweep(*key, dict(cases)) for key, cases in found.items()]


def named_cases(run: Run) -> list[Case]:
    cases: dict[Hashable, Case] = defaultdict(Case)
    for result in run.results:
        if isinstance(result, Collective) and (is_sized(result) or result.status in ("pass", "skip")):
            continue
        name = (result.collective, result.status) if isinstance(result, Log) else result.name_without_round
        cases[result.kind, name].results.append(result)
    return list(cases.values())


def model_keys(results: Iterable[Result]) -> list[str]:
    """The sizes that all the models record. A model's name may be only that of its folder."""
    keys = [set(result.model.extra) for result in results if isinstance(result, Job) and result.model.extra]
    return sorted(set.intersection(*keys)) if keys else []


def model_of(job: Job, keys: Sequence[str]) -> str:
    return repr([job.model.extra.get(key) for key in keys]) if job.model.extra else job.model.name or ""


def _by_name(case: Case) -> Hashable:
    result = case.results[0]
    if isinstance(result, Verify) and result.pattern:  # the name holds degrees, which follow the ranks
        return result.kind, result.pattern, result.model.name, result.dtype, result.fault
    if isinstance(result, Log):
        return result.kind, result.collective, result.status
    return result.kind, result.name_without_round


def _pair_named(base: Run, new: Run) -> list[Pair]:
    keys = model_keys([*base.results, *new.results])

    def by_work(case: Case) -> Hashable:
        job = case.results[0]
        if not isinstance(job, Job):
            return _by_name(case)
        if isinstance(job, Verify) and job.pattern:
            return job.kind, job.pattern, model_of(job, keys), job.dtype, job.fault
        layout = COPY.sub("", job.name_without_round).replace(f"{job.model.name} ", "", 1)
        return job.kind, layout, model_of(job, keys), job.seq, job.micro_batch, job.microbatches

    matches = _match(
        named_cases(base), named_cases(new), lambda c: (by_work(c), _by_name(c)), by_work, _by_name
    )
    pairs = [Pair(*match) for match in matches]
    # Two runs of one step each are a comparison of two layouts.
    for kind in ("step", "estimate", "burn"):
        steps = [pair for pair in pairs if pair.either.kind == kind]
        if len(steps) == 2 and steps[0].new is None and steps[1].base is None:
            pairs = [pair for pair in pairs if pair.either.kind != kind] + [Pair(steps[0].base, steps[1].new)]
    return pairs


def _rounding_step(collective: str, ranks: int | None) -> int:
    in_parts = collective in COLLECTIVES and COLLECTIVES[collective].in_parts
    return PART_ALIGNMENT * (ranks or 1) if in_parts else WIDEST_ELEMENT


def _pair_sizes(base: dict[int, Case], new: dict[int, Case], base_step: int, new_step: int) -> Iterator[Pair]:
    """Two sizes correspond if one requested size could have been rounded down to both."""
    spare = sorted(new.keys() - base.keys())
    for size in sorted(base, reverse=True):
        if size in new:
            yield Pair(base[size], new[size])
            continue
        index = bisect_left(spare, size)
        near = [
            other
            for other in spare[max(index - 1, 0) : index + 1]
            if size - new_step < other < size + base_step and size < 2 * other < 4 * size
        ]
        if near:
            nearest = min(near, key=lambda other: abs(other - size))
            spare.remove(nearest)
            yield Pair(base[size], new[nearest])
        elif size >= new_step or new_step <= base_step:  # else the new run's ranks round it to nothing
            yield Pair(base[size], None)
    yield from (Pair(None, new[size]) for size in spare)


def _pair_sweeps(base: Run, new: Run, any_type: bool) -> Iterator[Pair]:
    def typed(sweep: Sweep) -> Hashable:
        return sweep.variant, sweep.in_place, sweep.copy

    def untyped(sweep: Sweep) -> Hashable:
        """A collective that does not reduce moves the same bytes whatever their type."""
        matters = sweep.variant.collective in REDUCING and not any_type
        return sweep.variant if matters else sweep.variant._replace(dtype=""), sweep.in_place, sweep.copy

    both = sweeps_of(base), sweeps_of(new)
    counts: dict[tuple[int, Hashable], set[int | None]] = defaultdict(set)
    for side, sweeps in enumerate(both):
        for sweep in sweeps:
            counts[side, untyped(sweep)].add(sweep.ranks)

    def scale(sweep: Sweep) -> int | None:
        """Rank counts may differ where each run has just one."""
        return sweep.ranks if any(len(counts[side, untyped(sweep)]) > 1 for side in (0, 1)) else 0

    for ours, theirs in _match(*both, lambda s: (typed(s), scale(s)), lambda s: (untyped(s), scale(s))):
        if ours and theirs:
            steps = [_rounding_step(ours.variant.collective, sweep.ranks) for sweep in (ours, theirs)]
            yield from sorted(_pair_sizes(ours.cases, theirs.cases, *steps), key=lambda p: p.either.size)
        elif ours:
            yield from (Pair(case, None) for case in ours.cases.values())
        elif theirs:
            yield from (Pair(None, case) for case in theirs.cases.values())


def pair_cases(bases: Sequence[Run], new: Run, any_type: bool) -> list[Pair]:
    """The baselines' results of one case become its repeats."""
    pooled: dict[Hashable, Pair] = {}
    for base in bases:
        for pair in [*_pair_named(base, new), *_pair_sweeps(base, new, any_type)]:
            first = pair.either.results[0]
            ranks = first.ranks if isinstance(first, Collective) else None
            key = id(pair.new.results[0]) if pair.new else (_by_name(pair.either), first.name, ranks)
            earlier = pooled[key].base if key in pooled else None
            results = [result for case in (earlier, pair.base) if case for result in case.results]
            # What one baseline skipped, another may have measured.
            ran = [result for result in results if result.status != "skip"]
            pooled[key] = Pair(Case(ran or results) if results else None, pair.new)
    return list(pooled.values())
