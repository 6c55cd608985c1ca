"""Sets a burn-in's later rounds against its earlier ones. tests/vectors/degrading.json states the rule."""

import math
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from ..records import Collective, Links, Result, Step
from ..results import Run
from ..units import counted
from .cases import Case, named_cases, sweeps_of
from .rates import BETWEEN_NODES, INSIDE_NODES, link_rates

LOW_SHARE = 0.75
ROUNDS_OF_A_FALL = 3
SECONDS_OF_A_FALL = 3
STEADY_SECONDS = 5e-3  # on CPUs, a shorter transfer times the scheduler as much as the network


@dataclass(frozen=True)
class Dip:
    """Rounds in a row that are all low."""

    first: int
    last: int
    baseline: float
    best: float
    is_fall: bool


def dips_of(rates: Sequence[float], times: Sequence[float] | None) -> Iterator[Dip]:
    """Each is told once it is a fall, or else when it ends. Without times, the rounds alone decide."""
    early: list[float] = []
    dip = None
    for index, rate in enumerate(rates):
        if len(early) < (index + 2) // 3:
            insort(early, rates[len(early)])
        middle = (early[(len(early) - 1) // 2] + early[len(early) // 2]) / 2 if early else 0
        baseline = dip.baseline if dip else middle
        if rate >= LOW_SHARE * baseline:
            if dip and not dip.is_fall:
                yield dip
            dip = None
            continue
        first, best, was_told = (dip.first, max(dip.best, rate), dip.is_fall) if dip else (index, rate, False)
        is_long = times is None or times[index] - times[first] >= SECONDS_OF_A_FALL
        dip = Dip(first, index, baseline, best, is_long and index - first + 1 >= ROUNDS_OF_A_FALL)
        if dip.is_fall and not was_told:
            yield dip
    if dip and not dip.is_fall:
        yield dip


@dataclass(frozen=True)
class Series:
    name: str
    unit: str
    rates: Sequence[float]
    is_steady: bool  # else it moves with a CPU's other work, and the program does not judge it
    times: Sequence[float] | None = None
    command: str | None = None


@dataclass(frozen=True)
class Trend:
    name: str
    is_settled: bool
    text: str
    command: str | None = None


def _rounds(case: Case) -> list[Result]:
    """The runs of a log may be of any hosts and in any order, so only rounds and cycles count."""
    results = [result for result in case.results if result.has_figures]
    is_burn_in = any(result.round or result.extra.get("cycle") for result in results)
    return sorted(results, key=lambda result: result.round or 1) if is_burn_in else []


def _series_of_results(run: Run) -> Iterator[Series]:
    on_gpus, spans_hosts = run.facts.backend != "cpu", len(run.facts.hosts) > 1
    for sweep in sweeps_of(run):
        largest = sweep.cases[max(sweep.cases)]
        results = [r for r in _rounds(largest) if isinstance(r, Collective) and r.time_s and r.bytes]
        if results and sweep.ranks != 1:
            times = [result.time_s or 0 for result in results]
            moved = (results[0].busbw_gbs or 0) * times[0] or results[0].bytes / 1e9
            is_steady = on_gpus or (spans_hosts and median(times) > STEADY_SECONDS)
            yield Series(
                sweep.variant.name, "GB/s", [moved / t for t in times], is_steady, None, largest.worst.command
            )
    for case in named_cases(run):
        results_in_order, command = _rounds(case), case.worst.command
        if steps := [r for r in results_in_order if isinstance(r, Step) and r.step_time_s]:
            tokens = (steps[0].tokens_per_s or 0) * (steps[0].step_time_s or 0)
            rates = [(tokens or 1) / (step.step_time_s or math.inf) for step in steps]
            yield Series(
                f"step {case.name}", "tokens/s" if tokens else "steps/s", rates, on_gpus, None, command
            )
        links = [result for result in results_in_order if isinstance(result, Links)]
        by_round = [link_rates(result, run) for result in links]
        for name in (INSIDE_NODES, BETWEEN_NODES):
            if rates := [median(found[name]) for found in by_round if name in found]:
                is_long = (links[0].bytes or 0) / 1e9 / median(rates) > STEADY_SECONDS
                yield Series(
                    name, "GB/s", rates, on_gpus or (name == BETWEEN_NODES and is_long), None, command
                )


def _series_of(run: Run) -> Iterator[Series]:
    history = [series for series in run.facts.history if series.points]
    seconds = max((series.points[-1][0] - series.points[0][0] for series in history), default=0)
    for series in _series_of_results(run):
        count = len(series.rates)
        # A result has no clock, so its rounds are taken to be evenly spread over the history.
        times = [index * seconds / max(count - 1, 1) for index in range(count)] if history else None
        if not (history and run.facts.results_not_kept):
            yield Series(series.name, series.unit, series.rates, series.is_steady, times, series.command)
    for each in history:
        crosses_hosts = len(run.facts.hosts) > 1 and each.name.startswith(("burn ", BETWEEN_NODES))
        if each.unit in ("GB/s", "tokens/s") and (run.facts.backend != "cpu" or crosses_hosts):
            rates, times = [point[3] for point in each.points], [point[0] for point in each.points]
            yield Series(each.name, each.unit, rates, True, times)


def _trend(series: Series, was_judged: bool) -> Trend | None:
    rates, count = series.rates, len(series.rates)
    for dip in dips_of(rates, series.times):
        rest = rates[dip.first :]
        lasts = max(rest) < LOW_SHARE * dip.baseline
        # The program goes on until a dip is settled. A stored run cannot, so its last third must do.
        ends_low = lasts and len(rest) >= max(2, count // 3)
        is_settled = (dip.is_fall or ends_low) if series.is_steady else (ends_low and not was_judged)
        if is_settled or ends_low or (lasts and series.is_steady):
            best, rounds = (max(rest), len(rest)) if lasts else (dip.best, dip.last - dip.first + 1)
            text = (
                f"it fell by {1 - best / dip.baseline:.0%} in round {dip.first + 1:,} of {count:,}, from "
                f"{dip.baseline:.4g} {series.unit} to at most {best:.4g}, for {counted(rounds, 'round')}"
            )
            return Trend(series.name, is_settled, text, series.command)
    return None


def trends_of(run: Run) -> list[Trend]:
    """Nothing if the program has told it already, or was told to allow it."""
    if any(blame.code == "degrading" for blame in run.blames):
        return []
    each = (_trend(series, was_judged=bool(run.hosts)) for series in _series_of(run))
    found = sorted(filter(None, each), key=lambda trend: trend.is_settled)
    trends = list({trend.name: trend for trend in found}.values())
    if run.facts.results_not_kept and not run.facts.history:
        trends.append(Trend("The burn-in", False, "the file lacks its later rounds"))
    return trends
