"""Whether a case is slower than chance explains: a control chart with a run rule, in logarithms of ratios.

The limits are Student's t times a standard error. As in any control chart, they come from the base, so that
a new run cannot excuse itself by being erratic. One case beyond a wide limit is a signal, and so are several
in a row beyond a narrower one. docs/compare.md states the method, and what it has been tried on.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist, fmean, median

FALSE_ALARMS = 0.001  # for a whole comparison, if its errors were known. They are estimates, so more occur.
FREEDOM = 8  # degrees of freedom of a standard error, which rests on about so many neighbours or iterations
MOST_INDEPENDENT = 5  # further iterations, or sizes in a row, drift together and add no evidence
NEIGHBOURS = 2  # sizes on either side, which show how noisy a case is
REACH = 8  # a case's noise counts in full for one that takes up to this many times as long
STRAY = math.log(1.25)  # a single case of a healthy sweep can be this far off, however smooth the rest is
HEALTHY_SPREAD = math.log(1.15)  # between healthy pairs of hosts. Wider noise leaves nothing to call "same".
TICK = 4e-3  # seconds that a thread can wait for a core


def _student(chance: float) -> float:
    """The quantile that `chance` lies beyond, by Wallace's approximation."""
    z = NormalDist().inv_cdf(1 - chance)
    return math.sqrt(FREEDOM * math.expm1(z * z * (FREEDOM - 1.5) / (FREEDOM - 1) ** 2))


USUAL_LIMIT = _student(0.05)


def _deviation(half_range: float, count: int) -> float:
    """By Blom's estimate of the largest of n normal draws."""
    return half_range / NormalDist().inv_cdf((count - 0.375) / (count + 0.25)) if count > 1 else 0


def _error_of_median(half_range: float, count: int) -> float:
    return _deviation(half_range, count) * math.sqrt(math.pi / 2 / min(count, MOST_INDEPENDENT))


def _to_fast(half_range: float, count: int) -> float:
    """From the median to the fastest of a handful. That of a thousand would excuse too much."""
    return min(half_range, _deviation(half_range, count) / _deviation(1, MOST_INDEPENDENT))


@dataclass(frozen=True)
class Timing:
    """A case is measured in iterations, and that is repeated by cycles, rounds or several baselines."""

    repeats: tuple[float, ...]  # seconds
    below: float = 0  # from the fastest iteration to the median
    above: float = 0  # from there to the slowest
    iterations: int = 1
    rounding: float = 0  # of a printed figure

    @cached_property
    def seconds(self) -> float:
        return median(self.repeats)

    @cached_property
    def fast(self) -> float:
        """The seconds of a fast iteration, which other work disturbs the least."""
        return self.seconds / math.exp(_to_fast(self.below, self.iterations))

    def stray(self, count: int = 1) -> float:
        """How far so many healthy repeats can be off. The more there are, the worse the worst of them is."""
        return STRAY * (1 + math.log(len(self.repeats) / count))

    @cached_property
    def reach(self) -> tuple[float, float]:
        """Of the repeats, below and above their median. Rare strays are no part of the spread."""
        offsets = [math.log(seconds / self.seconds) for seconds in self.repeats]
        usual = [offset for offset in offsets if offset <= self.stray()]
        are_rare = len(offsets) - len(usual) <= 1 + len(offsets) // 10
        return -min(offsets), max(usual if are_rare else offsets)


@dataclass(frozen=True)
class Sample:
    """One case in both runs."""

    base: Timing
    new: Timing
    size: int = 0
    in_place: bool = False
    shift: float = 0  # turns the ratio of times into that of bus bandwidths
    inexact: float = 0  # what rounded sizes leave open

    @property
    def log_ratio(self) -> float:
        return math.log(self.new.seconds / self.base.seconds) + self.shift

    @cached_property
    def repeat_ratios(self) -> list[float]:
        return [math.log(seconds / self.base.seconds) + self.shift for seconds in self.new.repeats]

    @property
    def stray(self) -> float:
        """What a repeat of the new run is allowed by itself: less if many are as slow."""
        worst_first = enumerate(sorted(self.repeat_ratios, reverse=True), 1)
        return self.new.stray(max((n for n, ratio in worst_first if ratio > self.new.stray(n)), default=1))

    @cached_property
    def evidence(self) -> float:
        """The ratio that is charted: of the fast iterations, or of the new run's fast repeats."""
        new = self.new
        fast = min(new.fast, new.seconds / math.exp(_to_fast(new.reach[0], len(new.repeats))))
        return math.log(fast / self.base.fast) + self.shift


@dataclass(frozen=True)
class Reading:
    outcome: str  # slower, faster, same, no slower, too noisy or not judged
    log_ratio: float
    below: float  # how far the interval reaches
    above: float
    noise_is_known: bool = True
    repeat: int | None = None  # the new run's, if it is slower by itself


def _rms(values: Iterable[float]) -> float:
    return math.sqrt(fmean([value * value for value in values] or [0]))


def _bend(before: Sample, sample: Sample, after: Sample) -> float:
    """How far the base is off the line through its neighbours. Time is latency plus size over a rate."""
    share = (sample.size - before.size) / max(after.size - before.size, 1)
    return math.log(sample.base.fast / ((1 - share) * before.base.fast + share * after.base.fast))


def _scatters(curve: Sequence[Sample], placements: list[list[int]], stall: float) -> list[float]:
    """How much the ratios of nearby sizes and placements disagree, as far as the base is as rough."""
    places = {size: place for place, size in enumerate(sorted({sample.size for sample in curve}))}
    steps, gaps, bends = defaultdict(list), defaultdict(list), defaultdict(list)
    for first, second in pairwise(curve):
        if first.size == second.size:
            gaps[places[first.size]].append((first, (second.evidence - first.evidence) / math.sqrt(2)))
    for placement in placements:
        row = [curve[index] for index in placement]
        for first, second in pairwise(row):
            steps[places[first.size]].append((first, (second.evidence - first.evidence) / math.sqrt(2)))
        for before, middle, after in zip(row, row[1:], row[2:], strict=False):
            bends[places[middle.size]].append((middle, _bend(before, middle, after)))

    def near(sample: Sample, found: dict[int, list[tuple[Sample, float]]], *offsets: int) -> list[float]:
        """Jitter that doubles a microsecond does nothing to a millisecond. Stalls have their own limit."""
        return [
            max(abs(value) - math.log1p(stall / other.base.fast), 0)
            * min(1, REACH * other.base.fast / sample.base.fast)
            for offset in offsets
            for other, value in found[places[sample.size] + offset]
        ]

    def scatter(sample: Sample) -> float:
        around = range(-NEIGHBOURS, NEIGHBOURS + 1)
        # The steps to and from the case itself are left out: a real change is not its own noise.
        other_steps = near(sample, steps, *range(-NEIGHBOURS - 1, -1), *range(1, NEIGHBOURS + 1))
        disagreements = other_steps + near(sample, gaps, *around)
        roughness = _rms(near(sample, bends, *around))
        return min(_rms(disagreements), USUAL_LIMIT * roughness) if disagreements else roughness

    return list(map(scatter, curve))


def stall_of(runs: Iterable[Sequence[Timing]]) -> float:
    """Seconds that other work on a CPU adds to an operation, as the short operations of any run show it."""
    stalls = [0.0]
    for timings in runs:
        ranges = sorted(
            timing.seconds * (math.exp(timing.above) - math.exp(STRAY - timing.below))
            for timing in timings
            if timing.seconds < TICK
        )
        stalls += ranges[len(ranges) * 3 // 4 :][:1]
    return min(USUAL_LIMIT * max(stalls), TICK)


@dataclass(frozen=True)
class Limits:
    """How far one case's ratio can be from 1 by chance."""

    error: float  # from repeats and neighbours
    own_error: float  # from the base's iterations
    has_neighbours: bool
    least: float
    alone: float  # the least for a case whose neighbours are not slower
    inexact: float

    def at(self, errors: float) -> float:
        # Neighbours show how steady the fast iterations are, however the others scatter.
        own = min(errors * self.own_error, STRAY if self.has_neighbours else math.inf)
        return max(errors * self.error, own, self.least) + self.inexact


@dataclass(frozen=True)
class Rule:
    tolerance: float
    cases: int = 1  # in the whole comparison
    stall: float = 0
    other_hosts: bool = False
    mean_of: int = 20  # iterations, among which a log's time spreads one wait for a core

    @property
    def allowed(self) -> float:
        return math.log1p(self.tolerance) + 1e-12

    def _limits(self, sample: Sample, own_error: float, scatter: float, has_neighbours: bool) -> Limits:
        base, new, count = sample.base, sample.new, len(sample.base.repeats)
        between = _deviation(sum(base.reach) / 2, count) * math.sqrt(1 + 1 / count)  # of one more repeat
        stalled = math.log1p(self.stall / base.fast)
        return Limits(
            max(between, scatter),
            own_error,
            has_neighbours,
            max(base.reach[1], stalled, HEALTHY_SPREAD * self.other_hosts),
            max(STRAY + stalled, math.log1p(TICK / self.mean_of / base.fast) if new.iterations == 1 else 0),
            sample.inexact + base.rounding + new.rounding,
        )

    def _signals(
        self, ratios: Sequence[float], limits: Sequence[Limits], rows: list[list[int]], tries: int = 1
    ) -> Iterator[tuple[int, float]]:
        """The cases that are beyond a limit, alone or in a row, each with that limit."""
        chance = FALSE_ALARMS / self.cases / tries / len(rows)
        longest = min(len(ratios), MOST_INDEPENDENT)
        for length in range(1, longest + 1):
            errors = max(_student(chance ** (1 / length)), USUAL_LIMIT)
            for row in rows:
                streak: list[tuple[int, float]] = []
                for index in row:
                    limit = limits[index].at(errors)
                    stray = limits[index].alone if length == 1 else STRAY / length
                    if ratios[index] <= max(limit, self.allowed, stray * (length < longest)):
                        streak = []
                        continue
                    streak.append((index, limit))
                    if len(streak) >= length:
                        yield from streak[-length:]

    def _reading(self, sample: Sample, limits: Limits, is_signal: bool) -> Reading:
        ratio, new, allowed = sample.log_ratio, sample.new, self.allowed
        below = limits.at(USUAL_LIMIT) + max(ratio - sample.evidence, 0)
        # Stalls excuse no slowdown, but they do leave a doubt.
        doubt = max(
            _error_of_median((new.below + new.above) / 2, new.iterations),
            _error_of_median(math.log(max(new.repeats) / min(new.repeats)) / 2, len(new.repeats)),
        )
        error = math.hypot(max(limits.error, limits.own_error), doubt)
        above = replace(limits, error=error).at(USUAL_LIMIT)
        width = max(replace(limits, error=error, inexact=0).at(USUAL_LIMIT), limits.inexact)
        if is_signal and ratio > allowed:
            outcome, below = "slower", min(below, ratio)
        elif ratio > allowed or is_signal:
            outcome, below = "too noisy", max(below, ratio)
        elif ratio < -max(allowed, above):
            outcome = "faster"
        elif width + min(ratio + allowed, 0) > max(allowed, HEALTHY_SPREAD):
            outcome = "too noisy"
        else:
            outcome = "same" if ratio >= -allowed else "no slower"
        return Reading(outcome, ratio, below, above, limits.has_neighbours or above > limits.inexact)

    def _slow_repeats(
        self, curve: Sequence[Sample], limits: list[Limits], rows: list[list[int]]
    ) -> dict[int, Reading]:
        """The median hides a repeat that is much slower, so each is also judged as a run of its own."""
        count = max(len(sample.new.repeats) for sample in curve)
        limits = [
            replace(own, least=max(own.least, sample.stray))
            for sample, own in zip(curve, limits, strict=True)
        ]
        repeats: dict[int, dict[int, float]] = defaultdict(dict)
        for index, sample in enumerate(curve):
            for repeat, ratio in enumerate(sample.repeat_ratios):
                if ratio > limits[index].least:
                    repeats[repeat][index] = ratio
        found: dict[int, Reading] = {}
        for repeat, slow in repeats.items() if count > 1 else ():
            ratios = [slow.get(index, 0) for index in range(len(curve))]
            for index, limit in self._signals(ratios, limits, rows, count):
                if index not in found or ratios[index] > found[index].log_ratio:
                    found[index] = Reading("slower", ratios[index], limit, limit, repeat=repeat)
        return found

    def read(self, curve: Sequence[Sample]) -> list[Reading]:
        """Of one collective's sizes in rising order, or of a single case."""
        everything = list(range(len(curve)))
        placements = [[i for i in everything if curve[i].in_place == place] for place in (False, True)]
        rows = [everything, *placements] if all(placements) else [everything]
        has_neighbours = max(map(len, placements)) > NEIGHBOURS
        # A stall only adds time, so the fast half of the iterations shows their spread.
        own = [_error_of_median(sample.base.below, sample.base.iterations) for sample in curve]
        limits = []
        for index, scatter in enumerate(_scatters(curve, placements, self.stall)):
            around = median(own[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1])  # a few agree by luck
            limits.append(self._limits(curve[index], max(own[index], around), scatter, has_neighbours))
        signals = dict(self._signals([sample.evidence for sample in curve], limits, rows))
        readings = [self._reading(curve[i], limits[i], i in signals) for i in everything]
        slow_repeats = self._slow_repeats(curve, limits, rows)
        return [r if r.outcome == "slower" else slow_repeats.get(i, r) for i, r in enumerate(readings)]
