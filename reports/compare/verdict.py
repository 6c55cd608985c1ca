"""Judges a new run against its baselines."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..curves import Variant
from ..logs.collectives import COLLECTIVES
from ..records import Collective, SizedJob
from ..results import ExitCode, Run, exit_code_of_blame
from ..units import counted, listed
from .cases import Case, Pair, pair_cases
from .differences import (
    are_other_devices,
    are_other_hosts,
    is_same_run,
    tools_of,
    why_ranks_differ,
    why_times_differ_in_kind,
    why_work_differs,
)
from .noise import Rule
from .ratios import LARGEST_SMALL_SIZE, Ratio, lost_figures, ratios_of
from .rounds import trends_of

DEFAULT_TOLERANCE = 0.05
HALVED, MUCH_SLOWER = math.log(2), math.log(1.3)
ITERATIONS = {"OSU": 100, "perftest": 1000}  # the fewest that they average by default
RAN_RIGHT = ("pass", "slow")
# Every outcome, worst first, with its exit code.
OUTCOMES = {
    "now fails": ExitCode.WRONG_NUMBERS,
    "still fails": ExitCode.WRONG_NUMBERS,
    "missing": ExitCode.WRONG_NUMBERS,
    "not comparable": ExitCode.BAD_USAGE,
    "degrading": ExitCode.TOO_SLOW,
    "now slow": ExitCode.TOO_SLOW,
    "slower": ExitCode.TOO_SLOW,
} | dict.fromkeys(
    ("too noisy", "fixed", "not judged", "not run", "added", "faster", "no slower", "same", "still passes"),
    ExitCode.PASSED,
)


@dataclass(frozen=True)
class Judged:
    """A case with its one outcome. All counts, rows and files are of these."""

    name: str
    outcome: str
    reason: str = ""
    command: str | None = None
    kind: str = ""
    ratio: Ratio | None = None


def _looks_much_slower(ratios: list[Ratio], on_cpu: bool) -> bool:
    """At the largest size, which is the steadiest, or on GPUs at any that bandwidth rules."""
    by_size = defaultdict(list)
    for ratio in ratios:
        by_size[ratio.measure.sample.size].append(ratio.reading)
    smallest = max(by_size) if on_cpu else min(max(by_size), LARGEST_SMALL_SIZE + 1)
    return any(
        all(reading.outcome == "too noisy" and reading.log_ratio > MUCH_SLOWER for reading in readings)
        for size, readings in by_size.items()
        if size >= smallest and (len(readings) > 1 or size == max(by_size))
    )


@dataclass
class Comparison:
    bases: Sequence[Run]
    new: Run
    base_title: str
    title: str
    tolerance: float
    allows_for_hosts: bool = False
    cases: list[Judged] = field(default_factory=list)
    obstacle: str | None = None  # why the runs are not comparable

    @property
    def base(self) -> Run:
        return self.bases[0]

    @property
    def ratios(self) -> list[Ratio]:
        return [case.ratio for case in self.cases if case.ratio]

    def with_outcome(self, *outcomes: str) -> list[Judged]:
        return [case for case in self.cases if case.outcome in outcomes]

    @property
    def is_same_run(self) -> bool:
        return any(is_same_run(base, self.new) for base in self.bases)

    @property
    def blind_spots(self) -> list[str]:
        """What looks much slower but is too noisy to tell, or all, if nowhere would half the speed show."""
        subjects = defaultdict(list)
        for ratio in self.ratios:
            if ratio.reading.outcome != "not judged":
                subjects[ratio.measure.curve or ratio.measure.name].append(ratio)
        readings = [ratio.reading for ratios in subjects.values() for ratio in ratios]
        if all(r.outcome == "too noisy" and r.log_ratio + r.above > HALVED for r in readings):
            return list(subjects)
        on_cpu = self.new.facts.backend == "cpu"
        return [name for name, ratios in subjects.items() if _looks_much_slower(ratios, on_cpu)]

    @property
    def exit_code(self) -> ExitCode:
        codes = {OUTCOMES[case.outcome] for case in self.cases}
        if ExitCode.WRONG_NUMBERS in codes:
            return ExitCode.WRONG_NUMBERS
        if ExitCode.BAD_USAGE in codes:
            return ExitCode.BAD_USAGE
        if ExitCode.TOO_SLOW in codes:
            return ExitCode.TOO_SLOW
        return ExitCode.BAD_USAGE if self.blind_spots else ExitCode.PASSED

    @property
    def verdict(self) -> str:
        code = self.exit_code
        if code == ExitCode.WRONG_NUMBERS:
            return "cases fail or are missing"
        if code == ExitCode.BAD_USAGE:
            return "not comparable" if self.with_outcome("not comparable") else "too noisy to judge"
        if code == ExitCode.TOO_SLOW:
            return "degrading" if self.with_outcome("degrading") else "slower"
        if self.is_same_run:
            return "one run against itself"
        if self.with_outcome("too noisy"):
            return "partly too noisy to judge"
        return "no regression" + " in what was judged" * bool(self.with_outcome("not run", "not judged"))

    @property
    def tolerance_text(self) -> str:
        return f"{self.tolerance * 100:g}%"

    @property
    def summary(self) -> str:
        outcomes = Counter(case.outcome for case in self.cases)
        counts = ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in OUTCOMES if outcomes[outcome])
        return f"{counted(len(self.cases), 'case')}{': ' * bool(counts)}{counts}."


def _only_another_tool_runs(case: Case, base: Run, new: Run) -> bool:
    """In place, OSU times nothing, and nccl-tests even all-to-all, where the data cannot be right."""
    result = case.worst
    if not isinstance(result, Collective) or not result.in_place or tools_of(base) == tools_of(new):
        return False
    unchecked = result.collective in COLLECTIVES and not COLLECTIVES[result.collective].checked_in_place
    return unchecked or not tools_of(new) & {"nccl-tests", "rccl-tests", "shardbench"}


def _change(pair: Pair, base_run: Run, new_run: Run, are_strangers: bool) -> Judged | None:
    """Of the case's status."""
    base, new = pair.base, pair.new
    was = base.status if base else "skip"
    if new is None or new.status == "skip":
        ran_right = base and any(result.status in RAN_RIGHT for result in base.results)
        # A case that failed in the base is not mended by leaving it out.
        was_wrong = base and was == "fail" and base.kind != "log"
        if base is None or not (ran_right or was_wrong) or _only_another_tool_runs(base, base_run, new_run):
            return None
        outcome = "not run" if are_strangers else "missing"
        return Judged(base.name, outcome, new and new.worst.reason or "", base.worst.command, base.kind)
    change = Judged(new.name, "", new.worst.reason or "", new.worst.command, new.kind)
    if new.status not in RAN_RIGHT:
        is_worse = was not in ("fail", new.status)
        return replace(change, outcome="now fails" if is_worse else "still fails")
    if new.status == "slow":
        return replace(change, outcome="now slow")
    if base is None or was == "skip":
        return replace(change, outcome="added")
    if reason := _why_not_alike(base, new):
        return replace(change, outcome="not comparable", reason=reason)
    if base.timing and not new.timing:
        return replace(change, outcome="missing", reason="it has no time")
    return None if was in RAN_RIGHT else replace(change, outcome="fixed")


def _why_not_alike(base: Case, new: Case) -> str | None:
    theirs = new.worst
    if not (isinstance(theirs, SizedJob) or theirs.kind == "burn"):
        return None
    return next(filter(None, (why_work_differs(ours, theirs) for ours in base.results)), None)


def _judge(pair: Pair, change: Judged | None, ratios: list[Ratio]) -> list[Judged]:
    command, kind = (pair.new or pair.either).worst.command, pair.either.kind
    timed = [Judged(r.measure.name, r.reading.outcome, "", command, kind, r) for r in ratios]
    if change and len(timed) == 1:
        worse = min(change, timed[0], key=lambda case: list(OUTCOMES).index(case.outcome))
        return [replace(worse, ratio=ratios[0])]
    if change or timed:
        return [change, *timed] if change else timed
    if pair.base and pair.new and pair.new.status != "skip":
        return [Judged(pair.new.name, "not judged" if pair.new.timing else "still passes", kind=kind)]
    return []


def _of_the_whole_run(new: Run) -> Iterator[Judged]:
    """A sick host fails no single case, and is no healthier for having been sick in the base."""
    for blame in new.blames:
        if blame.severity == "fail":
            slow = "degrading" if blame.code == "degrading" else "now slow"
            outcome = slow if exit_code_of_blame(blame) == ExitCode.TOO_SLOW else "now fails"
            name = f"{blame.code} on {listed(blame.hosts, 3) or 'the whole job'}"
            yield Judged(name, outcome, blame.message, blame.command)
    for trend in trends_of(new):
        outcome = "degrading" if trend.is_settled else "too noisy"
        yield Judged(f"{trend.name}, round by round", outcome, trend.text, trend.command)


def _contents(run: Run) -> str:
    names = (
        Variant.of(result).name if isinstance(result, Collective) else f"{result.kind} {result.name}"
        for result in run.with_status("pass", "slow", "fail")
    )
    return listed(dict.fromkeys(names), 3) or "no case that ran"


def _unfinished(run: Run) -> bool:
    return not run.facts.completed or bool(run.facts.error)


def _obstacle(comparison: Comparison, pairs: list[Pair], min_bytes: int) -> tuple[str | None, bool]:
    """Why the runs are not comparable, and whether that explains the cases that only one of them has."""
    base, new, has_ratios = comparison.base, comparison.new, bool(comparison.ratios)
    both = [p for p in pairs if p.base and p.new and "skip" not in (p.base.status, p.new.status)]
    ranks = next(filter(None, (why_ranks_differ(each, new) for each in comparison.bases)), None)
    # A new run that died, or ran nothing, is not another kind of run: its cases are missing.
    ran_something_else = new.with_status("pass", "slow", "fail") and not _unfinished(new)
    if not both and (ran_something_else or not base.with_status(*RAN_RIGHT)):
        contents = f"The base has {_contents(base)}; the new run has {_contents(new)}"
        return ranks or f"they have no case in common. {contents}", True
    for each in comparison.bases:
        if (kind := why_times_differ_in_kind(each, new)) and (has_ratios or each.origin != new.origin):
            return kind, False
    if ranks:
        return ranks, True
    if min_bytes and not has_ratios and any(pair.either.kind == "collective" for pair in both):
        return "no size that they share is as large as --min-bytes", False
    return None, False


def _add_own_verdict(comparison: Comparison) -> None:
    """A run that did not pass by itself does not pass here, even if none of its cases shows why."""
    new, codes = comparison.new, {OUTCOMES[case.outcome] for case in comparison.cases}
    if _unfinished(new):
        is_told = new.with_status("error") and comparison.with_outcome("now fails")
        if not is_told and not (comparison.obstacle and _unfinished(comparison.base)):
            reason = new.facts.error or "it did not finish"
            comparison.cases.insert(0, Judged("The run as a whole", "now fails", reason))
    elif new.verdict != "pass" and not codes - {ExitCode.PASSED}:
        outcome = "now slow" if new.verdict == "slow" else "now fails"
        comparison.cases.insert(0, Judged("The run as a whole", outcome, f"its verdict is '{new.verdict}'"))


def compare(
    bases: Sequence[Run], new: Run, titles: tuple[str, str], tolerance: float | None, min_bytes: int = 0
) -> Comparison:
    """A tolerance that is given holds on other hosts too."""
    allows_for_hosts = tolerance is None and any(are_other_hosts(base, new) for base in bases)
    rule = Rule(DEFAULT_TOLERANCE if tolerance is None else tolerance, other_hosts=allows_for_hosts)
    rule = replace(rule, mean_of=min(ITERATIONS.get(tool, rule.mean_of) for tool in tools_of(new)))
    comparison = Comparison(bases, new, *titles, rule.tolerance, allows_for_hosts)
    base = comparison.base
    other_devices = are_other_devices(base, new)
    # Logs of other machines come from other people, who chose their own sizes and collectives.
    are_strangers = other_devices and "imported" in (base.origin, new.origin)
    pairs = pair_cases(bases, new, other_devices)
    changes = {pair: _change(pair, base, new, are_strangers) for pair in pairs}
    timed = [
        pair
        for pair in pairs
        if pair.base and pair.new and not _why_not_alike(pair.base, pair.new)
        if pair.either.kind != "collective" or pair.either.size >= min_bytes
    ]
    ratios = defaultdict(list)
    for ratio in ratios_of(timed, bases, new, rule):
        ratios[ratio.measure.pair].append(ratio)
    comparison.cases = [case for pair in pairs for case in _judge(pair, changes[pair], ratios[pair])]

    comparison.obstacle, explains_absence = _obstacle(comparison, pairs, min_bytes)
    if comparison.obstacle:
        comparison.cases = [Judged("The runs", "not comparable", comparison.obstacle)]
        for pair in pairs:
            unjudged = [replace(r, reading=replace(r.reading, outcome="not judged")) for r in ratios[pair]]
            if (pair.new and pair.new.status not in ("pass", "skip")) or ratios[pair] or not explains_absence:
                comparison.cases += _judge(pair, changes[pair], unjudged)
    else:
        lost = (name for pair in pairs for name in lost_figures(pair, base, new))
        comparison.cases += [Judged(name, "not run" if are_strangers else "missing") for name in lost]
    comparison.cases += _of_the_whole_run(new)
    _add_own_verdict(comparison)
    return comparison


def distinct_titles(runs: Sequence[Run]) -> list[str]:
    for titles in ([run.title for run in runs], [str(run.path) for run in runs]):
        if len(set(titles)) == len(runs):
            return titles
    return [f"{run.title} ({number})" for number, run in enumerate(runs, 1)]
