"""Puts a page together: one file that opens offline, with each figure beside it as a PNG too."""

import base64
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..compare.ranking import Ranking
from ..compare.standings import ranking_overview
from ..compare.verdict import Comparison
from ..figures.style import Picture
from ..outputs import as_utf8, stamped
from ..overview import Overview
from ..records import Difference
from ..results import Run
from ..units import one_line
from . import environment, network, training
from .blocks import Section
from .comparison import comparison_overview, comparison_sections, ranking_sections

TEMPLATES = Path(__file__).parent / "templates"
SECTIONS = (
    environment.history_section,
    training.verification_section,
    network.collectives_section,
    network.links_section,
    training.steps_section,
    training.predictions_section,
    training.schedules_section,
    environment.other_results_section,
    environment.environment_section,
)


@dataclass(frozen=True)
class Article:
    overviews: list[Overview]
    sections: list[Section]
    prefix: str = ""  # of its figures' files and its anchors


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _figure_files(page: str, articles: list[Article]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for article in articles:
        for block in (block for section in article.sections for row in section.rows for block in row.blocks):
            if isinstance(block, Picture):
                # The names come from files.
                stem = article.prefix + re.sub(r"[^A-Za-z0-9_-]+", "-", block.name)[:80]
                names = (f"{stem}{f'-{copy}' * (copy > 1)}.png" for copy in range(1, len(files) + 2))
                name = next(name for name in names if name not in files)
                files[name] = stamped(block.png, page, name)
    return files


def _files(page: str, articles: list[Article]) -> dict[str, bytes]:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(base64=_base64, one_line=one_line)
    templates.tests["picture"] = lambda block: isinstance(block, Picture)
    script = (TEMPLATES / "sort.js").read_text(encoding="utf-8")
    html = templates.get_template("page.html").render(
        articles=articles,
        style=Markup((TEMPLATES / "style.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    return _figure_files(page, articles) | {page: as_utf8(html)}


def report_files(runs: list[Run], overviews: list[Overview]) -> dict[str, bytes]:
    articles = []
    for number, (run, overview) in enumerate(zip(runs, overviews, strict=True), 1):
        # In a folder of pairs, the heat map sums up the many curves.
        order = dict.fromkeys([network.links_section, *SECTIONS] if run.facts.sweeps else SECTIONS)
        sections = [section for make in order if (section := make(run)).rows]
        articles.append(Article([overview], sections, f"run{number}-" * (len(runs) > 1)))
    return _files("report.html", articles)


def comparison_files(
    comparisons: list[Comparison], titles: list[str], differences: list[Difference], ranking: Ranking | None
) -> dict[str, bytes]:
    overviews = [ranking_overview(ranking)] if ranking else list(map(comparison_overview, comparisons))
    sections = ranking_sections(ranking) if ranking else []
    sections += comparison_sections(comparisons, titles, differences, bool(ranking))
    return _files("compare.html", [Article(overviews, [section for section in sections if section.rows])])
