"""Where a step's time and memory go, for several layouts side by side."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..records import Breakdown, Estimate, Memory, SizedJob, Step
from ..units import as_bytes, as_digits
from . import style
from .style import Drawing, Picture, byte_unit, label_rows, literal, rows_height

Parts = dict[str, tuple[str, str, list[float]]]  # by label: colour, hatch and a value for each row


def short_names(results: Sequence[SizedJob]) -> list[str]:
    """Without the model and the type, where all share them, and with their places in a plan."""
    words = [result.name.split() for result in results]
    shared = set.intersection(*map(set, words)) if len(results) > 1 else set()
    shared &= {words[0][0], words[0][-1]} if words[0] else set()
    names = [" ".join(word for word in name if word not in shared) or " ".join(name) for name in words]
    places = [f"{r.plan.rank}. " if isinstance(r, Estimate) and r.plan else "" for r in results]
    return [place + name for place, name in zip(places, names, strict=True)]


def _label_layouts(axes: Axes, results: Sequence[SizedJob]) -> None:
    wrapped = (
        textwrap.wrap(name, 33, break_on_hyphens=False, max_lines=2, placeholder="…")
        for name in short_names(results)
    )
    label_rows(axes, ["" for _ in results])
    axes.set_yticklabels(["\n".join(map(literal, lines)) for lines in wrapped], linespacing=1)


def _stack(axes: Axes, parts: Parts, scale: float) -> list[float]:
    ends = [0.0] * len(next(iter(parts.values()))[2])
    for label, (colour, hatch, values) in parts.items():
        if any(values):
            widths = [value * scale for value in values]
            looks = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}
            axes.barh(range(len(ends)), widths, 0.62, left=ends, label=label, **looks)  # type: ignore[arg-type]
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    return ends


def _write_beside(axes: Axes, ends: list[float], texts: list[str], room: float = 1.18) -> None:
    for row, (end, text) in enumerate(zip(ends, texts, strict=True)):
        beside = axes.annotate(
            text,
            (end, row),
            (4, 0),
            textcoords="offset points",
            va="center",
            size=style.SMALL,
            color=style.INK,
        )
        beside.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 1})
    axes.set_xlim(0, max(ends) * room or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def _time_of(result: SizedJob) -> float:
    return (result.step_time_s if isinstance(result, Step) else result.predicted_step_time_s) or 0


def _tokens_per_s(result: SizedJob) -> float:
    recorded = result.tokens_per_s if isinstance(result, Step) else None
    return recorded or (result.global_batch or 0) * (result.seq or 0) / _time_of(result)


def split_figure(results: Sequence[SizedJob], origin: str, name: str) -> Picture | None:
    """Layouts differ in their batches, so their throughputs stand side by side, and not their times."""
    results = list(filter(_time_of, results))
    if not results:
        return None
    totals = list(map(_time_of, results))
    known = [result.breakdown if isinstance(result, Step) else result.prediction for result in results]
    splits = [split or Breakdown(compute_s=0, exposed_comm_s=0, bubble_s=0) for split in known]
    unsplit = [0 if split else total for split, total in zip(known, totals, strict=True)]
    parts: Parts = {
        "compute": (style.BLUE, "", [max(split.compute_s or 0, 0) for split in splits]),
        "exposed communication": (style.ORANGE, "", [max(split.exposed_comm_s or 0, 0) for split in splits]),
        "pipeline bubble": (style.PALE, "////", [max(split.bubble_s or 0, 0) for split in splits]),
        "whole step, not split": (style.GREY, "", unsplit),
    }
    marks = [" *" * (isinstance(result, Step) and result.overlap.within_noise) for result in results]
    origin += " · * the exposed part is within noise" * any(marks)
    heights = [rows_height(len(results))] * 2
    drawing = Drawing("Throughput, and where a step's time goes", origin, heights, one_x=False)
    speed, split = drawing.panels
    rates = list(map(_tokens_per_s, results))
    speed.barh(range(len(rates)), rates, 0.62, color=style.GREEN)
    _write_beside(speed, rates, list(map(as_digits, rates)), 1.28)
    speed.set_xlabel("throughput (tokens/s)")
    speed.xaxis.set_major_formatter(EngFormatter(sep=""))
    shares = {
        label: (colour, hatch, [value / total for value, total in zip(values, totals, strict=True)])
        for label, (colour, hatch, values) in parts.items()
    }
    _write_beside(split, _stack(split, shares, 100), marks, 1.06)
    split.set_xlabel("share of the step's time (%)")
    for axes in drawing.panels:
        _label_layouts(axes, results)
    drawing.legend()
    return drawing.picture(name)


def prediction_figure(steps: list[Step], origin: str) -> Picture | None:
    steps = [
        step for step in steps if step.step_time_s and step.predicted_step_time_s and _tokens_per_s(step)
    ]
    if not steps:
        return None
    measured = list(map(_tokens_per_s, steps))
    predicted = [_tokens_per_s(step) * _time_of(step) / (step.predicted_step_time_s or 1) for step in steps]
    drawing = Drawing("Measured against predicted", origin, [rows_height(len(steps))])
    (axes,) = drawing.panels
    rows = range(len(steps))
    axes.barh([row - 0.17 for row in rows], measured, 0.32, color=style.BLUE, label="measured")
    looks = {"color": style.SKY, "hatch": "////", "edgecolor": "white", "linewidth": 0}
    axes.barh([row + 0.17 for row in rows], predicted, 0.32, label="predicted, and its error", **looks)  # type: ignore[arg-type]
    errors = [f"{guess / truth - 1:+.0%}" for guess, truth in zip(predicted, measured, strict=True)]
    _write_beside(axes, list(map(max, measured, predicted)), errors)
    axes.set_xlabel("throughput (tokens/s)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _label_layouts(axes, steps)
    drawing.legend()
    return drawing.picture("step-prediction")


def memory_figure(results: Sequence[SizedJob], origin: str, name: str) -> Picture | None:
    results = [result for result in results if result.peak_bytes]
    if not results:
        return None
    peaks = [result.peak_bytes or 0 for result in results]
    scale, unit = byte_unit(max(peaks))
    memories = [result.memory if isinstance(result, Estimate) else Memory() for result in results]
    parts: Parts = {
        "weights": (style.BLUE, "", [memory.weight_bytes for memory in memories]),
        "gradients": (style.SKY, "", [memory.gradient_bytes for memory in memories]),
        "optimizer": (style.GREEN, "", [memory.optimizer_bytes for memory in memories]),
        "activations": (style.PURPLE, "////", [memory.activation_bytes for memory in memories]),
    }
    if not all(memory.weight_bytes or memory.activation_bytes for memory in memories):
        # The state includes what is offloaded, and the two can peak on different ranks.
        rest = [min(result.activation_bytes, peak) for result, peak in zip(results, peaks, strict=True)]
        state = [peak - part for peak, part in zip(peaks, rest, strict=True)]
        parts = {"weights, gradients, optimizer": (style.GREEN, "", state)}
        parts["activations, buffers"] = (style.PURPLE, "////", rest)
    drawing = Drawing("Peak memory of the fullest rank", origin, [rows_height(len(results))])
    (axes,) = drawing.panels
    _write_beside(axes, _stack(axes, parts, scale), [as_digits(peak * scale) for peak in peaks])
    if capacity := memories[0].capacity_bytes:
        label = f"the device's {as_bytes(capacity)}"
        axes.axvline(capacity * scale, color=style.GREY, linestyle="--", linewidth=1, zorder=0.8, label=label)
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.05 * capacity * scale))
    axes.set_xlabel(f"memory ({unit})")
    _label_layouts(axes, results)
    drawing.legend()
    return drawing.picture(name)


def memory_by_rank_figure(results: Sequence[SizedJob], origin: str, name: str) -> Picture | None:
    results = [result for result in results if len(result.peak_bytes_by_rank) > 1][: len(style.SERIES)]
    if not results:
        return None
    scale, unit = byte_unit(max(max(result.peak_bytes_by_rank) for result in results))
    drawing = Drawing("Peak memory of each rank", origin, [2.5])
    (axes,) = drawing.panels
    for result, label, (colour, marker) in zip(results, short_names(results), style.SERIES, strict=False):
        peaks = [peak * scale for peak in result.peak_bytes_by_rank]
        every, label = max(1, len(peaks) // 12), literal(label, 30)
        axes.plot(
            peaks, color=colour, marker=marker, markersize=4, markevery=every, linewidth=1.3, label=label
        )
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("rank")
    axes.set_ylabel(f"memory ({unit})")
    drawing.legend()
    return drawing.picture(name)
