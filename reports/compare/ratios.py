"""The figures of the cases that both runs have, and what the noise rule makes of their ratios."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median, quantiles

from ..curves import Variant
from ..logs.collectives import COLLECTIVES
from ..records import Collective, Links
from ..results import Run
from ..units import as_bandwidth, as_digits, as_flops, as_percent, as_seconds, counted
from .cases import Case, Pair, copy_number, timing_of
from .noise import STRAY, Reading, Rule, Sample, Timing, stall_of
from .rates import BETWEEN_NODES, GEMM_RATE, burn_rates, link_rates, rates_of_paired_hosts

LARGEST_SMALL_SIZE = 64 << 10  # latency rules up to here, and bandwidth beyond
FAR_WORSE = 2 * STRAY
MOST_NOISE_SHOWN = 100  # a logarithm, so that its interval stays finite


@dataclass(frozen=True)
class Measure:
    """A figure that both runs have, before it is judged."""

    name: str
    pair: Pair
    sample: Sample
    as_text: tuple[Callable[[float], str], Callable[[float], str]] = as_seconds, as_seconds  # given seconds
    what: str = "time"  # or the rate that `as_text` gives
    curve: str = ""  # the name that all its sizes share
    variant: Variant | None = None
    judged: bool = True
    crosses_hosts: bool = True


@dataclass(frozen=True)
class Ratio:
    measure: Measure
    reading: Reading

    @property
    def figures(self) -> tuple[str, str]:
        sample, repeat = self.measure.sample, self.reading.repeat
        ours, theirs = self.measure.as_text
        new = sample.new.seconds if repeat is None else sample.new.repeats[repeat]
        return ours(sample.base.seconds), theirs(new)

    @property
    def slowdown(self) -> float:
        return math.exp(self.reading.log_ratio)

    @property
    def interval(self) -> tuple[float, float]:
        below, above = (min(reach, MOST_NOISE_SHOWN) for reach in (self.reading.below, self.reading.above))
        return self.slowdown / math.exp(below), self.slowdown * math.exp(above)

    @property
    def change(self) -> str:
        return f"{self._as_factor(self.slowdown)} the {self.measure.what}"

    def _as_factor(self, slowdown: float) -> str:
        """The quotient of two figures as they are shown."""
        return f"{slowdown if self.measure.what == 'time' else 1 / slowdown:.2f}x"

    @property
    def text(self) -> str:
        low, high = self.interval
        if self.measure.what != "time":
            low, high = 1 / high, 1 / low
        margin = f"{low:.2f} to {high:.2f}" if self.reading.noise_is_known else "noise unknown"
        if (repeat := self.reading.repeat) is not None:
            margin = f"in repeat {repeat + 1:,} of {len(self.measure.sample.new.repeats):,}"
        elif (
            self.reading.outcome == "slower"
            and self.measure.sample.evidence > self.reading.log_ratio + STRAY / 2
        ):
            margin = f"{self._as_factor(math.exp(self.measure.sample.evidence))} in the fast iterations"
        return f"{self.change} ({margin})"


def bus_factor(result: Collective) -> float:
    collective, ranks = COLLECTIVES.get(result.collective), result.ranks
    return collective.bus_factor(ranks) if collective and ranks and ranks > 1 else 1


def _as_busbw(result: Collective) -> Callable[[float], str]:
    """From the time, since a printed bandwidth has as few as one digit."""
    moved: float = result.moved_bytes or result.bytes
    if result.collective == "hypercube" and result.ranks and not result.moved_bytes:
        moved *= 1 - 1 / result.ranks
    return lambda seconds: as_bandwidth(moved * bus_factor(result) / seconds / 1e9)


def _overall(case: Case) -> tuple[Timing, Callable[[float], str]] | None:
    """Of a non-blocking collective with computation beside it. OSU fits that to the transfer's own time."""
    results = [result for result in case.collectives if result.overall_time_s]
    if not results:
        return None
    overlaps = {result.overall_time_s or 0: result.overlap for result in results}

    def as_text(seconds: float) -> str:
        overlap = overlaps[min(overlaps, key=lambda own: abs(own - seconds))]
        return as_seconds(seconds) + f", {as_percent(overlap)} overlap" * (overlap is not None)

    rounding = max(result.time_rounding or 0 for result in results)
    return Timing(tuple(result.overall_time_s or 0 for result in results), rounding=rounding), as_text


def _collective_measures(pair: Pair, base: Case, new: Case, with_ranks: bool) -> Iterator[Measure]:
    first, second = base.collectives[0], new.collectives[0]
    # Baselines of other rank counts have other times.
    ours, theirs = timing_of([r for r in base.collectives if r.ranks == first.ranks]), new.timing
    # Where a collective has no in-place form, shardbench adds a copy, and nccl-tests does not.
    if not (ours and theirs) or bool(first.includes_copy) != bool(second.includes_copy):
        return
    shift = math.log(bus_factor(first) / bus_factor(second)) if first.ranks and second.ranks else 0
    inexact = abs(math.log(max(new.size, 1) / max(base.size, 1)))
    sample = Sample(ours, theirs, base.size, first.in_place, shift, inexact)
    variant = Variant.of(first)
    types = "" if first.dtype == second.dtype else f" → {second.dtype}"
    curve = variant._replace(dtype=first.dtype + types).name + copy_number(first)
    scale = f" on {counted(second.ranks, 'rank')}" if with_ranks and second.ranks else ""
    name, curve = base.name + scale, curve + scale
    measure = Measure(name, pair, sample, curve=curve, variant=variant)
    if shift or (base.size > LARGEST_SMALL_SIZE and first.busbw_gbs and second.busbw_gbs):
        yield replace(measure, as_text=(_as_busbw(first), _as_busbw(second)), what="bandwidth")
    else:
        yield measure
    if (before := _overall(base)) and (after := _overall(new)):
        sample = replace(sample, base=before[0], new=after[0], shift=0)
        beside = " with computation"
        yield Measure(name + beside, pair, sample, (before[1], after[1]), curve=curve + beside)


def _rates_by_round(case: Case, run: Run) -> dict[str, list[list[float]]]:
    found = defaultdict(list)
    for result in case.results:
        if isinstance(result, Links):
            for name, rates in link_rates(result, run).items():
                found[name].append(rates)
    return found


def _link_timing(rounds: list[list[float]], with_spread: bool) -> Timing:
    """The base's links are each other's iterations."""
    times = tuple(1 / median(rates) for rates in rounds)
    if not with_spread or len(rounds[0]) < 2:
        return Timing(times)
    _, middle, fast = quantiles(rounds[0], method="inclusive")
    return Timing(times, below=max(math.log(fast / middle), 0), iterations=3)


def _is_judged(rate: str, run: Run) -> bool:
    """A CPU's own rates move alike on all ranks with the host's load, so their spread shows no noise."""
    return run.facts.backend != "cpu" or rate == BETWEEN_NODES


def _rate_name(case: Case, rate: str) -> str:
    """An import has a result for each test."""
    return rate if case.name == "links" else f"{case.name}: {rate}"


def lost_figures(pair: Pair, base: Run, new: Run) -> Iterator[str]:
    """Such as the links between nodes, when all ranks of the new run are on one."""
    if pair.base and pair.new and pair.new.worst.has_figures:
        kept = _rates_by_round(pair.new, new)
        for name in _rates_by_round(pair.base, base):
            if name not in kept and _is_judged(name, base):
                yield _rate_name(pair.base, name)
        if _overall(pair.base) and not _overall(pair.new):
            yield f"{pair.base.name} with computation"


def _as_rate(as_text: Callable[[float], str]) -> tuple[Callable[[float], str], Callable[[float], str]]:
    return (lambda seconds: as_text(1 / seconds),) * 2


def _latency(case: Case) -> Timing | None:
    links = (result for result in case.results if isinstance(result, Links))
    rounds = ([seconds for _, _, seconds in each.measured_routes(latency=True) if seconds] for each in links)
    medians = tuple(median(latencies) for latencies in rounds if latencies)
    return Timing(medians) if medians else None


def _link_measures(pair: Pair, base: Case, new: Case, base_run: Run, new_run: Run) -> Iterator[Measure]:
    """The slowest link and the latency have no measure of their noise, so they count only if far worse."""
    before, after = _rates_by_round(base, base_run), _rates_by_round(new, new_run)
    for rate in (rate for rate in before if rate in after):
        name = _rate_name(base, rate)
        usual = Measure(
            f"{name}, median",
            pair,
            Sample(_link_timing(before[rate], True), _link_timing(after[rate], False)),
            _as_rate(as_flops if rate == GEMM_RATE else lambda gbs: f"{gbs:.4g} GB/s"),  # as `links` does
            "rate" if rate == GEMM_RATE else "bandwidth",
            judged=_is_judged(rate, base_run),
            crosses_hosts=rate == BETWEEN_NODES,
        )
        yield usual
        ours, theirs = (Timing((median(1 / min(each) for each in run[rate]),)) for run in (before, after))
        slowest = Sample(ours, theirs)
        if slowest.log_ratio > FAR_WORSE + max(usual.sample.log_ratio, 0):
            yield replace(usual, name=f"{name}, slowest", sample=slowest)
        earlier, later = (rates_of_paired_hosts(case.results) for case in (base, new))
        for host in sorted(earlier.keys() & later.keys()) if rate == BETWEEN_NODES else ():
            own = Sample(Timing((1 / earlier[host],)), Timing((1 / later[host],)))
            if own.log_ratio > STRAY + max(usual.sample.log_ratio, 0):
                yield replace(usual, name=f"{name}, median of {host}", sample=own)
    if new_run.facts.backend != "cpu" and (was := _latency(base)) and (now := _latency(new)):
        latency = Sample(was, now)
        if latency.log_ratio > FAR_WORSE:
            yield Measure(_rate_name(base, "latency of links, median"), pair, latency)


def _measures(pair: Pair, bases: Sequence[Run], new_run: Run, with_ranks: bool) -> Iterator[Measure]:
    base, new = pair.base, pair.new
    if not (base and new):
        return
    name = base.name if base.name == new.name else f"{base.name} → {new.name}"
    if base.collectives and new.collectives:
        yield from _collective_measures(pair, base, new, with_ranks)
    elif base.kind == "links":
        yield from _link_measures(pair, base, new, bases[0], new_run)
    elif base.kind == "burn":
        by_name = {result.name_without_round: result for result in base.results}
        paces = [rate for burn in by_name.values() for rate in burn_rates(burn, bases)]
        if paces and (new_paces := burn_rates(new.worst, [new_run])):
            ranks = [run.facts.ranks or 1 for run in (bases[0], new_run)]
            timings = [Timing(tuple(1 / rate for rate in rates)) for rates in (paces, new_paces)]
            sample = Sample(timings[0], timings[1], shift=math.log(ranks[1] / ranks[0]))
            ours, theirs = (_as_rate(_per_rank(count))[0] for count in ranks)
            yield Measure(f"burn {name}", pair, sample, (ours, theirs), "rate")
    elif (before_timing := base.timing) and (after_timing := new.timing):
        yield Measure(name, pair, Sample(before_timing, after_timing))


def _per_rank(ranks: int) -> Callable[[float], str]:
    return lambda tokens: f"{as_digits(tokens / ranks)} tokens/s a rank"


def ratios_of(pairs: Sequence[Pair], bases: Sequence[Run], new: Run, rule: Rule) -> list[Ratio]:
    with_ranks = len({result.ranks for result in new.measured(Collective)}) > 1
    measures = [measure for pair in pairs for measure in _measures(pair, bases, new, with_ranks)]
    rule = replace(rule, cases=max(len(measures), 1))
    if new.facts.backend == "cpu":
        samples = [measure.sample for measure in measures if measure.variant]
        rule = replace(rule, stall=stall_of([[s.base for s in samples], [s.new for s in samples]]))
    curves: dict[Hashable, list[Measure]] = defaultdict(list)
    for place, measure in enumerate(measures):
        curves[measure.curve or place].append(measure)
    ratios = []
    for curve in curves.values():
        curve.sort(key=lambda measure: (measure.sample.size, measure.sample.in_place))
        first_measure = curve[0]
        own = replace(
            rule,
            stall=rule.stall if first_measure.curve else 0,
            other_hosts=rule.other_hosts and first_measure.crosses_hosts,
        )
        for measure, reading in zip(curve, own.read([measure.sample for measure in curve]), strict=True):
            if measure.pair.either.kind == "estimate":
                reading = replace(reading, noise_is_known=True)  # a prediction has none
            ratios.append(
                Ratio(measure, reading if measure.judged else replace(reading, outcome="not judged"))
            )
    return ratios
