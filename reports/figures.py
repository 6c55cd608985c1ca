"""One function per figure. None of them writes a file."""

import io
from collections import defaultdict
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from .results import Result, Run
from .units import as_binary_bytes

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
SERIES = list(zip((BLUE, ORANGE, GREEN, RED, PURPLE, SKY), "osD^vP", strict=True))
WIDTH = 9.5
DTYPES = ("fp64", "fp32", "bf16")
# Results beyond their bound, or NaN, are drawn at this share.
OFF_THE_SCALE = 1.2


def literal(text: object) -> str:
    return str(text).replace("$", r"\$")  # or matplotlib would read it as mathematics


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def new_figure(
    title: str, origin: object, height: float, columns: int = 1, share_rows: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, height), constrained_layout=True)
    figure.suptitle(literal(f"{title} ({origin})"), fontsize=11)
    panels = list(figure.subplots(1, columns, squeeze=False, sharey=share_rows)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.9", linewidth=0.6)
        axes.set_axisbelow(True)
    return figure, panels


def label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [literal(name) for name in names], fontsize=9)
    axes.set_ylim(len(names) - 0.5, -0.5)


def pattern_of(result: Result) -> str:
    return str(result.get("pattern") or result["name"].rsplit(" ", 1)[0])


def verification_figure(results: list[Result]) -> Figure:
    patterns = list(dict.fromkeys(pattern_of(result) for result in results))
    figure, (axes,) = new_figure(
        "Share of each error bound used", results[0].get("origin"), 1.6 + 0.21 * len(patterns)
    )
    for dtype, (colour, marker) in zip(DTYPES, SERIES, strict=False):
        rows = [result for result in results if result["dtype"] == dtype]
        shares = [
            OFF_THE_SCALE if r["bound_used"] is None else min(r["bound_used"], OFF_THE_SCALE) for r in rows
        ]
        if rows:
            places = [patterns.index(pattern_of(result)) for result in rows]
            axes.plot(shares, places, marker, color=colour, label=dtype, markersize=5, alpha=0.85)
    axes.axvspan(1, OFF_THE_SCALE + 0.03, color=RED, alpha=0.12, label="fails")
    axes.set_xlim(-0.02, OFF_THE_SCALE + 0.03)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("worst tensor's error / its bound")
    label_rows(axes, patterns)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def collectives_figure(results: list[Result]) -> Figure:
    first = results[0]
    title = f"Collectives on {first['ranks']} ranks, {first['dtype']}, out of place"
    figure, (bandwidth, latency) = new_figure(title, first.get("origin"), 3.8, columns=2)
    curves: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if not result["in_place"]:
            curves[result["collective"]].append(result)
    for index, (name, points) in enumerate(curves.items()):
        colour, marker = SERIES[index % len(SERIES)]
        sizes = [point["bytes"] for point in points]
        bandwidth.plot(
            sizes,
            [p["busbw_gbs"] for p in points],
            marker=marker,
            color=colour,
            markersize=4,
            label=literal(name),
        )
        latency.plot(sizes, [p["time_s"] * 1e6 for p in points], marker=marker, color=colour, markersize=4)
    for axes, label in ((bandwidth, "bus bandwidth (GB/s)"), (latency, "time (µs)")):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: as_binary_bytes(size)))
        axes.tick_params(labelsize=8)
        axes.set_xlabel("size")
        axes.set_ylabel(label)
    bandwidth.set_ylim(bottom=0)
    bandwidth.legend(fontsize=8, frameon=False)
    latency.set_yscale("log")
    return figure


def steps_figure(results: list[Result]) -> Figure:
    figure, (speed, traffic, memory) = new_figure(
        "Training steps", results[0].get("origin"), 2.0 + 0.35 * len(results), columns=3, share_rows=True
    )
    rows = range(len(results))

    def megabytes(key: str) -> list[float]:
        return [result[key] / 1e6 for result in results]

    speed.barh(rows, [result["tokens_per_s"] for result in results], color=BLUE)
    speed.set_xlabel("throughput (tokens/s)")
    traffic.barh(rows, megabytes("bytes_sent"), color=SKY, label="counted")
    traffic.plot(megabytes("bytes_sent_formula"), rows, "|", color="black", markersize=14, label="formula")
    traffic.set_xlabel("sent by all ranks (MB)")
    memory.barh(rows, megabytes("peak_bytes"), color=ORANGE, label="peak")
    memory.barh(rows, megabytes("state_bytes"), color=GREEN, height=0.45, label="state")
    memory.set_xlabel("memory per rank (MB)")
    for axes in (traffic, memory):
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=2, fontsize=8, frameon=False)
    for axes in (speed, traffic, memory):
        axes.xaxis.set_major_locator(MaxNLocator(4))
    label_rows(speed, [result["name"] for result in results])
    return figure


def timeline_figure(result: Result) -> Figure:
    kinds = {
        "F": (SKY, "forward"),
        "B": (GREEN, "backward"),
        "I": (ORANGE, "input gradient"),
        "W": (PURPLE, "weight gradient"),
    }
    ranks = result["timeline"]
    title = f"{result['name']}: makespan {result['makespan']:g}, bubble {result['bubble_fraction']:.1%}"
    figure, (axes,) = new_figure(title, "simulated", min(1.9 + 0.38 * len(ranks), 16))
    for rank, actions in enumerate(ranks):
        stages = list(dict.fromkeys(action["stage"] for action in actions))
        spans = [(action["start"], action["end"] - action["start"]) for action in actions]
        colours = [
            (kinds[action["action"]][0] + ("80" if stages.index(action["stage"]) % 2 else "ff"))
            for action in actions
        ]
        axes.broken_barh(spans, (rank - 0.42, 0.84), facecolors=colours, edgecolor="white", linewidth=0.5)
        for action, (start, length) in zip(actions, spans, strict=True):
            if length / result["makespan"] > 0.009 * len(str(action["microbatch"])):
                axes.text(
                    start + length / 2, rank, action["microbatch"], ha="center", va="center", fontsize=7
                )
    used = {action["action"] for actions in ranks for action in actions}
    legend = [Patch(color=colour, label=name) for letter, (colour, name) in kinds.items() if letter in used]
    axes.legend(
        handles=legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=4, fontsize=8, frameon=False
    )
    label_rows(axes, [f"rank {rank}" for rank in range(len(ranks))])
    axes.grid(False)
    axes.set_xlim(0, result["makespan"])
    pale = ", and pale boxes a rank's other stage" if len({a["stage"] for a in ranks[0]}) > 1 else ""
    axes.set_xlabel(f"time (units of --costs); numbers are microbatches{pale}")
    return figure


def figures_of(run: Run) -> Iterator[tuple[str, Figure]]:
    """Each with the kind of result that it shows."""
    for kind, draw in (
        ("verify", verification_figure),
        ("collective", collectives_figure),
        ("step", steps_figure),
    ):
        if results := run.measured(kind):
            yield kind, draw(results)
    for result in run.measured("schedule")[:1]:
        yield "schedule", timeline_figure(result)
