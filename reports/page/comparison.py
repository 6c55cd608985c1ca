"""The sections of a comparison's page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..compare.ranking import Ranking, collective_test
from ..compare.standings import Rows, figures_table, places_table
from ..compare.summary import COLUMNS, Row, all_findings, rows_of
from ..compare.verdict import Comparison
from ..compare.writers import status_of
from ..curves import Curve, curves_of
from ..figures.comparison import overlay_figure, ranking_figure, ratios_figure
from ..figures.style import WIDE, Picture
from ..overview import KeyFigure, Overview, caveats_of, describe_setting
from ..records import Difference
from ..results import ExitCode, Run
from ..units import listed
from .blocks import Cell, Section, Table, code, grid, words

MOST_FIGURES = 24
STYLES = {"too noisy": "warning", "faster": "pass", "fixed": "pass"}


def _outcome(outcome: str) -> Cell:
    status = status_of(outcome)
    return words(outcome, STYLES.get(outcome, "" if status in ("pass", "skip") else status))


def _status(comparison: Comparison) -> str:
    """Green is for a pass that leaves no doubt."""
    if comparison.exit_code != ExitCode.PASSED:
        return comparison.exit_code.verdict
    return "pass" if comparison.verdict == "no regression" else "warning"


def comparison_overview(comparison: Comparison) -> Overview:
    rows = rows_of(comparison)
    figures = []
    for name, outcome in (("Largest slowdown", "slower"), ("Largest gain", "faster")):
        if found := [(row.name, row.ratio) for row in rows if row.outcome == outcome and row.ratio]:
            what, ratio = max(found, key=lambda each: abs(each[1].reading.log_ratio))
            figures.append(KeyFigure(name, ratio.change, what))
    figures.append(
        KeyFigure("Tolerance", comparison.tolerance_text, "a slowdown must exceed this and the noise")
    )
    return Overview(
        f"{comparison.title} against {comparison.base_title}",
        _status(comparison),
        comparison.verdict.upper(),
        comparison.summary,
        f"Base: {describe_setting(comparison.base)}\nNew: {describe_setting(comparison.new)}",
        list(dict.fromkeys(caveats_of(comparison.base) + caveats_of(comparison.new))),
        figures,
        all_findings(comparison),
    )


def _rows_table(title: str, rows: Sequence[tuple[str, Row]], folded: bool) -> Table | None:
    """Each row comes with its run's title."""

    def cells(run: str, row: Row) -> list[Cell]:
        name, count, size, base, new, ratio, outcome = row.cells
        change = Cell(ratio, row.ratio.slowdown) if row.ratio else words("")
        return [
            words(run),
            words(name),
            Cell(count, row.count),
            *map(words, (size, base, new)),
            change,
            _outcome(outcome),
        ]

    return grid(title, ["Run", *COLUMNS], (cells(*each) for each in rows), folded)


def _overlays(
    groups: Sequence[tuple[str, Sequence[Run]]], comparisons: Sequence[Comparison], origin: str
) -> Iterator[Picture]:
    """Each group of runs has a name and a colour. Those of a ranking are drawn only where they meet."""
    by_test: dict[str, list[tuple[int, str, Curve]]] = defaultdict(list)
    for number, (title, runs) in enumerate(groups):
        for curve in (curve for run in runs for curve in curves_of(run)):
            by_test[collective_test(curve.variant)].append((number, title, curve))
    for name, curves in list(by_test.items())[:MOST_FIGURES]:
        types = {curve.variant.dtype for _, _, curve in curves}
        if len(types) > 1:
            curves = [(number, f"{title}, {curve.variant.dtype}", curve) for number, title, curve in curves]
        ratios = defaultdict(list)
        for number, comparison in enumerate(comparisons, 1):
            for ratio in comparison.ratios:
                if ratio.measure.variant and collective_test(ratio.measure.variant) == name:
                    ratios[number].append(ratio)
        if comparisons or len({number for number, _, _ in curves}) > 1:
            title = f"{name} {min(types)}" if len(types) == 1 else name
            yield overlay_figure(
                title, origin, curves, ratios, comparisons[0].tolerance if comparisons else 0
            )


def _origin(runs: Sequence[Run]) -> str:
    return " and ".join(sorted({run.origin for run in runs}))


def _text_table(title: str, rows: Rows, folded: bool = False) -> Table | None:
    def cell(text: str) -> Cell:
        """A share gets a bar."""
        if text.isascii() and text.isdecimal() and len(text) < 9:
            return Cell(text, int(text))
        share = int(text[:-1]) / 100 if text.endswith("%") and text[:-1].isdecimal() else None
        return words(text) if share is None else Cell(text, share, bar=share)

    return grid(title, rows[0], (map(cell, row) for row in rows[1:]), folded) if rows else None


def ranking_sections(ranking: Ranking) -> list[Section]:
    origin = _origin([run for entrant in ranking.entrants for run in entrant.runs])
    places = Section(
        "Ranking",
        "Which is faster?",
        f"The places follow {listed(heat.name for heat in ranking.deciding)}, as a share of the best. "
        "Bandwidth is bus bandwidth, which allows for the number of GPUs. A ceiling is what the links can "
        "carry, or in training the GPU's peak. An all_reduce can exceed it where the switches do the adding, "
        "and a log from several hosts may have none, since it does not name their network.",
    )
    places.add(_text_table("", places_table(ranking)))
    places.add(ranking_figure(ranking, origin))
    places.add(_text_table("", figures_table(ranking.heats)))
    sizes = Section(
        "Sizes",
        "How does that change with the message size?",
        "Small messages wait for latency, and large ones for bandwidth. Training mostly sends large ones.",
    )
    sizes.add(*_overlays([(entrant.name, entrant.runs) for entrant in ranking.entrants], [], origin))
    sizes.add(_text_table("Every smaller size that they share", figures_table(ranking.smaller_sizes), True))
    return [places, sizes]


def _cases_section(comparisons: Sequence[Comparison], is_ranked: bool) -> Section:
    section = Section(
        "Cases",
        "What is slower, and what is faster?",
        "Cases of one outcome share a row, with the figures of the middle one. The noise is in brackets.",
    )
    titles = [comparison.title * (len(comparisons) > 1) for comparison in comparisons]
    runs = [*comparisons[0].bases, *(comparison.new for comparison in comparisons)]
    if is_ranked:
        section.name, section.title = "Exit code", f"Case by case, against {comparisons[0].base_title}"
        section.introduction = (
            "This gives the exit code, which a CI job reads, and takes the first file as the base."
        )
        verdicts = (
            [words(each.title), words(f"exit {each.exit_code:d}", _status(each)), words(each.summary)]
            for each in comparisons
        )
        section.add(grid("", ["Run", "Exit code", "Cases"], verdicts))
    else:
        section.add(ratios_figure(comparisons, _origin(runs), WIDE))
    both = list(zip(titles, comparisons, strict=True))
    rows = [(title, row) for title, comparison in both for row in rows_of(comparison)]
    section.add(_rows_table("By outcome" * is_ranked, rows, is_ranked))
    if not is_ranked:
        groups = [
            (comparisons[0].base_title, comparisons[0].bases),
            *((c.title, [c.new]) for c in comparisons),
        ]
        section.add(*_overlays(groups, comparisons, _origin(runs)))
    cases = (
        [words(title), words(case.name), *map(words, case.ratio.figures if case.ratio else ("", ""))]
        + [Cell(case.ratio.text, case.ratio.slowdown) if case.ratio else words(""), _outcome(case.outcome)]
        + [words(case.reason), code(case.command if status_of(case.outcome) != "pass" else None)]
        for title, comparison in both
        for case in comparison.cases
    )
    columns = ["Run", "Case", "Base", "New", "New / base", "Outcome", "Reason", "Command"]
    section.add(grid("Every case", columns, cases, folded=True))
    return section


def comparison_sections(
    comparisons: list[Comparison], titles: list[str], differences: list[Difference], is_ranked: bool
) -> list[Section]:
    setting = Section(
        "Differences", "What differs?", "Hardware, versions and settings that the runs recorded."
    )
    rows = ([words(d.topic), words(d.name), *map(words, d.values)] for d in differences)
    same = [[words("The runs recorded the same hardware, versions and settings.")]]
    setting.add(grid("", ["Topic", "What", *titles], rows) or grid("", ["Differences"], same))
    return [setting, _cases_section(comparisons, is_ranked)]
