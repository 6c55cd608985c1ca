"""Short summaries for a CI job's page."""

import html
import re
from collections.abc import Sequence

from .compare.ranking import Ranking
from .compare.standings import figures_table, places_table, ranking_overview
from .compare.summary import COLUMNS, all_findings, rows_of
from .compare.verdict import Comparison
from .findings import Finding
from .overview import Overview, caveats_of
from .records import Difference
from .units import one_line

MOST_FINDINGS = 10
MOST_ROWS = 30
# An underscore inside a word is plain. The last three would become links or mentions.
MARKUP = re.compile(r"[\\`*\[\]|$~#!]|(?<![^\W_])_|_(?![^\W_])|^[=+-]|:(?=//)|(?<=www)\.|@")


def escaped(text: object) -> str:
    return html.escape(MARKUP.sub(r"\\\g<0>", one_line(text, 400)), quote=False)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in [columns, *rows[:MOST_ROWS]]]
    lines.insert(1, "|---" * len(columns) + "|")
    return [*lines, ""] + [f"And {len(rows) - MOST_ROWS:,} more.", ""] * (len(rows) > MOST_ROWS)


def _findings(findings: list[Finding]) -> list[str]:
    lines = [f"- **{finding.level.word}:** {escaped(finding.text)}" for finding in findings[:MOST_FINDINGS]]
    more = len(findings) - MOST_FINDINGS
    return [*lines, *[f"- And {more:,} more."] * (more > 0), ""]


def _caveats(caveats: list[tuple[str, str]]) -> list[str]:
    return [line for name, text in caveats for line in (f"> **{name}.** {escaped(text)}", "")]


def run_summary(overview: Overview) -> str:
    lines = [f"## {overview.verdict}: {escaped(overview.title)}", "", escaped(overview.summary), ""]
    lines += [f"Setting: {escaped(overview.setting)}", "", *_caveats(overview.caveats)]
    lines += [f"Hosts: {escaped(overview.hosts_in_brief)}", ""] * bool(overview.hosts)
    lines += _findings(overview.findings)
    lines += _table(
        ("Figure", "Value", "Of what"), [(f.name, f.value, f.detail) for f in overview.key_figures]
    )
    return "\n".join(lines)


def _ranking_summary(ranking: Ranking) -> list[str]:
    overview = ranking_overview(ranking)
    lines = [f"## RANKING: {escaped(overview.verdict)}", "", escaped(overview.summary), ""]
    lines += [f"Setting: {escaped(overview.setting)}", "", *_caveats(overview.caveats)]
    for columns, *rows in (places_table(ranking), figures_table(ranking.heats)):
        lines += _table(columns, rows)
    return lines + _findings(overview.findings)


def comparison_summary(
    comparisons: list[Comparison], titles: list[str], differences: list[Difference], ranking: Ranking | None
) -> str:
    lines = _ranking_summary(ranking) if ranking else []
    for comparison in comparisons:
        title = escaped(f"{comparison.title} against {comparison.base_title}")
        heading = f"### Exit code {comparison.exit_code:d}" if ranking else f"## {comparison.verdict.upper()}"
        lines += [f"{heading}: {title}", ""]
        lines += [f"{comparison.summary} The tolerance is {comparison.tolerance_text}.", ""]
        lines += _caveats(list(dict.fromkeys(caveats_of(comparison.base) + caveats_of(comparison.new))))
        lines += _findings(all_findings(comparison))
        lines += _table(COLUMNS, [row.cells for row in rows_of(comparison)])
    lines += _table(
        ("What differs", *titles), [(difference.name, *difference.values) for difference in differences]
    )
    return "\n".join(lines)
