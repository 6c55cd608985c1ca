"""A comparison in brief: its cases gathered into rows, and what a reader should know of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..findings import Finding, Level, worst_first
from ..units import as_binary_bytes, counted, listed
from .differences import caveats
from .ratios import LARGEST_SMALL_SIZE, Ratio
from .verdict import OUTCOMES, Comparison, Judged

COLUMNS = ("What", "Cases", "At", "Base", "New", "New / base", "Outcome")
WORDS = {
    "now fails": (Level.WRONG, "now fails"),
    "still fails": (Level.WRONG, "fails in both runs"),
    "not comparable": (Level.BROKEN, "cannot be compared"),
    "degrading": (Level.SLOW, "is degrading"),
    "now slow": (Level.SLOW, "is too slow"),
    "too noisy": (Level.WARNING, "cannot be judged"),
}


@dataclass(frozen=True)
class Row:
    """Cases of one outcome. That with the median ratio gives the figures."""

    name: str
    outcome: str
    count: int
    ratio: Ratio | None
    command: str | None

    @property
    def cells(self) -> tuple[str, ...]:
        ratio = self.ratio
        size = as_binary_bytes(ratio.measure.sample.size) if ratio and ratio.measure.curve else ""
        figures = (*ratio.figures, ratio.text) if ratio else ("", "", "")
        return self.name, f"{self.count:,}", size, *figures, self.outcome


def _row(cases: list[Judged], has_both_placements: set[str]) -> Row:
    ordered = sorted(cases, key=lambda case: case.ratio.reading.log_ratio if case.ratio else 0)
    middle = ordered[(len(ordered) - 1) // 2]
    name = middle.name if len(cases) == 1 else f"{cases[0].name} and others"
    if middle.ratio and (curve := middle.ratio.measure.curve):
        samples = [case.ratio.measure.sample for case in cases if case.ratio]
        sizes = sorted(sample.size for sample in samples)
        name = f"{curve}, " + " to ".join(dict.fromkeys(map(as_binary_bytes, (sizes[0], sizes[-1]))))
        if curve in has_both_placements and len({sample.in_place for sample in samples}) == 1:
            name += ", in-place" if samples[0].in_place else ", out-of-place"
    return Row(name, middle.outcome, len(cases), middle.ratio, middle.command)


def rows_of(comparison: Comparison) -> list[Row]:
    """Each case is in one row. The worst come first."""
    groups: dict[Hashable, list[Judged]] = defaultdict(list)
    for place, case in enumerate(comparison.cases):
        subject: Hashable = place if case.ratio or not case.kind else case.kind
        if case.ratio and (curve := case.ratio.measure.curve):
            subject = curve, case.ratio.measure.sample.size > LARGEST_SMALL_SIZE
        groups[subject, case.outcome].append(case)
    in_place = {ratio.measure.curve for ratio in comparison.ratios if ratio.measure.sample.in_place}
    rows = [_row(cases, in_place) for cases in groups.values()]
    return sorted(rows, key=lambda row: list(OUTCOMES).index(row.outcome))


def speed_findings(comparison: Comparison) -> Iterator[Finding]:
    rows = [(row, row.ratio) for row in rows_of(comparison) if row.ratio]
    for row, ratio in sorted(rows, key=lambda each: -abs(each[1].reading.log_ratio)):
        text = "{}: {}, from {} to {}.".format(row.name, ratio.text, *ratio.figures)
        if row.outcome == "slower":
            yield Finding(Level.SLOW, text, row.command)
        elif row.outcome == "faster":
            yield Finding(Level.GOOD, text)


def _noise_findings(comparison: Comparison) -> Iterator[Finding]:
    noisy = [(row, row.ratio) for row in rows_of(comparison) if row.outcome == "too noisy" and row.ratio]
    noisy.sort(key=lambda each: -each[1].reading.log_ratio)
    if comparison.verdict == "too noisy to judge" and (blind := comparison.blind_spots):
        yield Finding(Level.BROKEN, f"The noise could hide a large slowdown of {listed(blind, 3)}.")
    if noisy:
        names = listed((f"{row.name} ({ratio.change})" for row, ratio in noisy), 3)
        advice = "More iterations, larger sizes or a quieter machine narrow the noise."
        if comparison.allows_for_hosts:
            advice = "The hosts differ, and healthy ones do so by up to 15%. A --tolerance holds regardless."
        yield Finding(Level.WARNING, f"Too noisy to judge: {names}. {advice}")
    if any(not r.reading.noise_is_known and r.reading.outcome != "not judged" for r in comparison.ratios):
        yield Finding(Level.NOTE, "Some cases were measured just once, so only the tolerance judges them.")


def other_findings(comparison: Comparison) -> list[Finding]:
    found = [
        Finding(level, f"{case.name} {words}: {case.reason}", case.command)
        for outcome, (level, words) in WORDS.items()
        for case in comparison.with_outcome(outcome)
        if case.reason or outcome != "too noisy"
    ]
    if missing := [case.name for case in comparison.with_outcome("missing")]:
        text = f"The new run lacks {counted(len(missing), 'case')} of the base's: {listed(missing, 4)}."
        found.append(Finding(Level.MISSING, text))
    if comparison.is_same_run:
        found.append(Finding(Level.WARNING, "Both files hold the same run, so this shows nothing new."))
    found += _noise_findings(comparison)
    found += [
        Finding(Level.WARNING, text) for base in comparison.bases for text in caveats(base, comparison.new)
    ]
    return worst_first(found)


def all_findings(comparison: Comparison) -> list[Finding]:
    return worst_first([*speed_findings(comparison), *other_findings(comparison)])
