"""Runs laid over each other, and their ratios."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from ..compare.ranking import Ranking
from ..compare.ratios import Ratio
from ..compare.summary import rows_of
from ..compare.verdict import Comparison
from ..curves import Curve
from .collectives import finish_axes, plot_series
from .style import (
    GREY,
    INK,
    PALE,
    SERIES,
    SMALL,
    WIDE,
    Drawing,
    Picture,
    label_rows,
    literal,
    rows_height,
    size_axis,
)

MOST_ROWS = 60
RATIO_LABEL = "slowdown"
WIDEST_MARGIN = 1.6  # an interval may leave the panel, so that it does not flatten all else


def style_of(run: int) -> tuple[str, str]:
    return SERIES[run % len(SERIES)]


def _errors(ratios: list[Ratio]) -> list[list[float]]:
    return [[r.slowdown - r.interval[0] for r in ratios], [r.interval[1] - r.slowdown for r in ratios]]


def _ratio_limits(ratios: list[Ratio], tolerance: float) -> tuple[float, float]:
    low = max(min(r.interval[0] for r in ratios), min(r.slowdown for r in ratios) / WIDEST_MARGIN)
    high = min(max(r.interval[1] for r in ratios), max(r.slowdown for r in ratios) * WIDEST_MARGIN)
    return min(low, 1 / (1 + 2 * tolerance)) / 1.08, max(high, 1 + 2 * tolerance) * 1.08


def _ratio_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    choices = (
        [0.8, 0.9, 1, 1.1, 1.25],
        [0.5, 0.7, 1, 1.5, 2, 3],
        *([b**p for p in range(-9, 10)] for b in (2.0, 4.0, 10.0)),
    )
    widths = (1.8, 6, 40, 1000, float("inf"))
    ticks = next(each for each, width in zip(choices, widths, strict=True) if high / low < width)
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}x"))


def _ratio_panel(axes: Axes, by_run: dict[int, list[Ratio]], tolerance: float) -> None:
    axes.axhspan(1 / (1 + tolerance), 1 + tolerance, color=PALE, alpha=0.7, linewidth=0, label="tolerance")
    axes.axhline(1, color=GREY, linewidth=0.8)
    for run, ratios in by_run.items():
        colour, marker = style_of(run)
        # The placements, and the runs, stand a little apart.
        sizes = [
            sample.size * 1.07 ** (2 * (run - 1) + sample.in_place - len(by_run) + 0.5)
            for sample in (ratio.measure.sample for ratio in ratios)
        ]
        values = [ratio.slowdown for ratio in ratios]
        axes.errorbar(
            sizes, values, _errors(ratios), fmt=marker, color=colour, markersize=3.5, elinewidth=0.8
        )
    axes.set_yscale("log")
    axes.set_ylim(*_ratio_limits([ratio for ratios in by_run.values() for ratio in ratios], tolerance))
    _ratio_ticks(axes.yaxis)
    axes.set_ylabel(RATIO_LABEL)


def overlay_figure(
    name: str,
    origin: str,
    curves: list[tuple[int, str, Curve]],
    ratios: dict[int, list[Ratio]],
    tolerance: float,
) -> Picture:
    """Each curve comes with its run's number and title."""
    drawing = Drawing(name, origin, [1.9, 1.5, 1.9] if ratios else [2.1, 2.0])
    bandwidth, time, *rest = drawing.panels
    for run, title, curve in curves:
        plot_series(bandwidth, curve.bandwidths(), *style_of(run), label=literal(title, 60))
        plot_series(time, curve.times(), *style_of(run))
    sizes = [point.bytes for _, _, curve in curves for point in curve.points]
    finish_axes(bandwidth, time, sizes)
    for axes in rest:
        _ratio_panel(axes, ratios, tolerance)
        size_axis(axes, sizes)
        time.set_xlabel("")
    drawing.legend()
    return drawing.picture(f"compare-{name}")


def ratios_figure(comparisons: Sequence[Comparison], origin: str, width: float) -> Picture | None:
    by_run = {
        run: [(row.name, row.ratio) for row in rows_of(comparison) if row.ratio]
        for run, comparison in enumerate(comparisons, 1)
    }
    worst_first = sorted(
        (each for named in by_run.values() for each in named), key=lambda each: -each[1].slowdown
    )
    rows = {name: row for row, name in enumerate(list(dict(worst_first))[:MOST_ROWS])}
    if not rows:
        return None
    tolerance = comparisons[0].tolerance
    height = rows_height(len(rows), 0.14 + 0.1 * min(len(comparisons), 4))
    drawing = Drawing("Slowdown against the base, with the noise", origin, [height], width)
    (axes,) = drawing.panels
    axes.axvspan(1 / (1 + tolerance), 1 + tolerance, color=PALE, alpha=0.7, linewidth=0, label="tolerance")
    axes.axvline(1, color=GREY, linewidth=0.8)
    for run, named in by_run.items():
        if shown := [ratio for name, ratio in named if name in rows]:
            colour, marker = style_of(run)
            places = [
                rows[name] + 0.7 * ((run - 0.5) / len(by_run) - 0.5) for name, _ in named if name in rows
            ]
            values = [ratio.slowdown for ratio in shown]
            axes.errorbar(values, places, xerr=_errors(shown), fmt="none", ecolor=colour, elinewidth=1.2)
            label = literal(comparisons[run - 1].title, 60)
            axes.plot(values, places, marker, color=colour, markersize=5, label=label)
    axes.set_xscale("log")
    axes.set_xlim(*_ratio_limits([ratio for _, ratio in worst_first], tolerance))
    _ratio_ticks(axes.xaxis)
    axes.set_xlabel(f"{RATIO_LABEL} (to the right is slower)")
    label_rows(axes, list(rows), 44)
    drawing.legend()
    return drawing.picture("compare-ratios")


def ranking_figure(ranking: Ranking, origin: str) -> Picture:
    """A group of bars for each test. Each entrant keeps the colour of its place."""
    bars = [(heat, *each) for heat in ranking.heats for each in heat.figures][:MOST_ROWS]
    heats = [heat for heat in ranking.heats if any(heat is bar[0] for bar in bars)]
    drawing = Drawing(
        "Speed, as a share of the best", origin, [0.6 + 0.26 * (len(bars) + len(heats) / 2)], WIDE
    )
    (axes,) = drawing.panels
    places = [row + heats.index(heat) / 2 for row, (heat, _, _) in enumerate(bars)]
    for place, (heat, entrant, figure) in zip(places, bars, strict=True):
        share, (colour, _) = 100 * figure.value / heat.best, style_of(ranking.entrants.index(entrant))
        axes.barh(place, share, 0.82, color=colour)
        text = heat.describe(entrant, figure)
        axes.annotate(
            literal(text, 90),
            (share, place),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=SMALL,
            color=INK,
        )
    middles = [
        fmean(place for place, bar in zip(places, bars, strict=True) if bar[0] is heat) for heat in heats
    ]
    axes.set_yticks(middles, [literal(heat.name) for heat in heats])
    axes.set_ylim(places[-1] + 0.7, -0.7)
    axes.set_xlim(0, 200)
    axes.set_xticks(range(0, 101, 25), [f"{share}%" for share in range(0, 101, 25)])
    axes.spines["bottom"].set_bounds(0, 100)
    axes.tick_params(axis="y", length=0)
    axes.grid(False)
    return drawing.picture("compare-ranking")
