"""Heat maps of the pairs of ranks, or for a sample of a large cluster a dot for each rank."""

import warnings
from collections import defaultdict
from itertools import groupby, permutations
from statistics import median

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from ..records import Links
from ..units import as_binary_bytes, as_digits
from .style import BLUE, INK, RED, SMALL, Drawing, Picture, literal

MOST_RANK_CELLS = 64
MOST_CELLS = 256
MOST_LABELS = 16
MOST_NUMBERED_CELLS = 8

Matrix = NDArray[np.float64]
Route = tuple[int, int, float]


def _blocks(hosts: list[str]) -> tuple[list[list[int]], list[str], str]:
    """The ranks behind each row of the map, its label, and what a row is."""
    if len(hosts) <= MOST_RANK_CELLS:
        one_each = len(set(hosts)) == len(hosts)
        labels = hosts if one_each else [f"{host}:{rank}" for rank, host in enumerate(hosts)]
        return [[rank] for rank in range(len(hosts))], labels, "host" if one_each else "rank"
    order = {host: index for index, host in enumerate(dict.fromkeys(hosts))}
    ranks = sorted(range(len(hosts)), key=lambda rank: order[hosts[rank]])
    blocks = [list(group) for _, group in groupby(ranks, key=lambda rank: hosts[rank])]
    if 1 < len(blocks) <= MOST_CELLS:
        return blocks, list(order), "host"
    each = -(-len(ranks) // MOST_CELLS)
    blocks = [ranks[start : start + each] for start in range(0, len(ranks), each)]
    return blocks, [f"{hosts[block[0]]}:{block[0]}" for block in blocks], "rank"


def _worst_of_blocks(routes: list[Route], blocks: list[list[int]], higher_is_better: bool) -> Matrix:
    """A mean would hide one bad link among 63 good ones."""
    ranks = [rank for block in blocks for rank in block]
    cell_of = np.repeat(range(len(blocks)), list(map(len, blocks)))[np.argsort(ranks)]
    senders, receivers, figures = np.array(routes).T
    cells = np.full((len(blocks), len(blocks)), np.nan)
    worst = np.fmin if higher_is_better else np.fmax
    worst.at(cells, (cell_of[senders.astype(int)], cell_of[receivers.astype(int)]), figures)
    return cells


def _suspect_ranks(result: Links) -> tuple[set[int], list[list[int]]]:
    """Those whose every link is slow, and the pairs that have one slow link between them."""
    row_of = {member.rank: row for row, member in enumerate(result.members)}
    found = [(each.what == "link", [row_of[rank] for rank in each.ranks]) for each in result.findings]
    whole = {row for is_link, rows in found if not is_link for row in rows}
    return whole, [rows for is_link, rows in found if is_link]


def _mark_suspects(axes: Axes, result: Links, hosts: list[str], blocks: list[list[int]]) -> set[int]:
    cell_of = {rank: cell for cell, block in enumerate(blocks) for rank in block}
    whole, links = _suspect_ranks(result)
    cells, count = sorted({cell_of[rank] for rank in whole}), len(blocks)

    def frame(column: float, row: float, width: float, height: float, line: float) -> None:
        box = Rectangle((column, row), width, height, fill=False, edgecolor=RED, linewidth=line)
        axes.add_patch(box).set(clip_on=False, zorder=3)

    # Neighbouring cells share a frame.
    for _, run in groupby(enumerate(cells), key=lambda entry: entry[1] - entry[0]):
        span = [cell for _, cell in run]
        line = 2 if count <= 32 else 0.8
        frame(-0.5, span[0] - 0.5, count, len(span), line)
        frame(span[0] - 0.5, -0.5, len(span), count, line)
    pairs = {
        (cell_of[sender], cell_of[receiver])
        for link in links
        for sender, receiver in permutations(link, 2)
        if len(link) == 2 or hosts[sender] != hosts[receiver]
    }
    side = max(1, count / 32)
    for row, column in pairs:
        frame(column - side / 2, row - side / 2, side, side, 2)
    return {*cells, *(row for row, _ in pairs)}


def _label_cells(axes: Axes, labels: list[str], suspects: set[int]) -> None:
    stride = -(-len(labels) // MOST_LABELS)
    shown: list[int] = []
    for cell in [*sorted(suspects), *range(0, len(labels), stride)]:
        if all(abs(cell - other) >= 0.75 * stride for other in shown):
            shown.append(cell)
    names = [literal(labels[cell], 18) for cell in shown]
    axes.set_xticks(shown, names, rotation=90 if sum(map(len, names)) > 36 else 0)
    axes.set_yticks(shown, names)
    for texts in (axes.get_xticklabels(), axes.get_yticklabels()):
        for cell, text in zip(shown, texts, strict=True):
            if cell in suspects:
                text.set(color=RED, weight="bold")


def is_drawn_as_dots(result: Links) -> bool:
    """A heat map of a large sample would be nearly empty."""
    return result.routes is not None and len(result.members) > MOST_CELLS


def _dots(drawing: Drawing, result: Links, routes: list[Route], is_bandwidth: bool) -> None:
    figures: dict[tuple[int, bool], list[float]] = defaultdict(list)
    for sender, receiver, figure in routes:
        figures[sender, True].append(figure)
        figures[receiver, False].append(figure)
    worse = min if is_bandwidth else max
    typical: dict[int, float] = {}
    for (rank, _), own in figures.items():
        typical[rank] = worse(median(own), typical.get(rank, median(own)))
    whole, links = _suspect_ranks(result)
    suspects = whole.union(*links)
    hosts = list(dict.fromkeys(member.host for member in result.members))
    place_of = {host: place for place, host in enumerate(hosts)}
    (axes,) = drawing.panels
    for is_suspect, colour in ((False, BLUE), (True, RED)):
        ranks = [rank for rank in typical if (rank in suspects) == is_suspect]
        places = [place_of[result.members[rank].host] for rank in ranks]
        axes.scatter(places, [typical[rank] for rank in ranks], s=5, color=colour, linewidths=0)
    shown = range(0, len(hosts), -(-len(hosts) // MOST_LABELS))
    axes.set_xticks(shown, [literal(hosts[place], 18) for place in shown], rotation=90)
    axes.set_ylim(0, 1.1 * max(typical.values()) or 1)
    axes.set_xlabel("host")
    axes.set_ylabel(_axis_name(is_bandwidth))
    if suspects:
        drawing.legend([Patch(color=RED, label="suspect")])


def _axis_name(is_bandwidth: bool) -> str:
    return "bandwidth (GB/s)" if is_bandwidth else "latency (µs)"


def link_figure(result: Links, origin: str, is_bandwidth: bool) -> Picture | None:
    hosts = [member.host for member in result.members]
    scale = 1 if is_bandwidth else 1e6
    routes = [(a, b, scale * figure) for a, b, figure in result.measured_routes(latency=not is_bandwidth)]
    if not routes:
        return None
    between = [route for route in routes if hosts[route[0]] != hosts[route[1]]]
    title, name = ("Link bandwidth", "links") if is_bandwidth else ("Link latency", "links-latency")
    details = [origin, *result.name.split("links by ")[1:]]
    details += [f"{as_binary_bytes(result.bytes)} messages"] if is_bandwidth and result.bytes else []
    if is_drawn_as_dots(result):
        details.append("each dot is a rank's median link" + " to other hosts" * bool(between))
        drawing = Drawing(title, " · ".join(details), [4.2])
        _dots(drawing, result, between or routes, is_bandwidth)
        return drawing.picture(name)

    blocks, labels, noun = _blocks(hosts)
    cells = _worst_of_blocks(routes, blocks, is_bandwidth)
    # Links inside a host are many times faster, and would leave all others one colour.
    top = float(np.nanmax(cells))
    limit = top
    if is_bandwidth and len(blocks) > MOST_NUMBERED_CELLS and between:
        limit = min(top, 1.2 * max(figure for _, _, figure in between))

    details += ["each cell is its worst link"] if len(blocks) < len(hosts) else []
    drawing = Drawing(title, " · ".join(details), [4.2])
    (axes,) = drawing.panels
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NaN on the diagonal
        colours = colormaps["YlGnBu_r" if is_bandwidth else "YlGnBu"].with_extremes(bad="#e9ecf1")
        norm = Normalize(0, limit or 1)
        image = axes.imshow(cells, cmap=colours, norm=norm, interpolation="nearest", aspect="auto")
    bar = drawing.figure.colorbar(
        image, ax=axes, fraction=0.05, pad=0.04, extend="max" if limit < top else "neither"
    )
    bar.set_label(_axis_name(is_bandwidth), size=9, color=INK)
    bar.ax.tick_params(labelsize=SMALL)
    if len(blocks) <= MOST_NUMBERED_CELLS:
        for (row, column), value in np.ndenumerate(cells):
            if not np.isnan(value):
                colour = INK if (value > 0.45 * limit if is_bandwidth else value < 0.55 * limit) else "white"
                size = SMALL if len(blocks) <= 5 else 7
                axes.text(column, row, as_digits(value), ha="center", va="center", size=size, color=colour)
    suspects = _mark_suspects(axes, result, hosts, blocks)
    _label_cells(axes, labels, suspects)
    axes.grid(False)
    axes.set_xlabel(f"receiving {noun}")
    axes.set_ylabel(f"sending {noun}")
    if suspects:
        drawing.legend([Patch(fill=False, edgecolor=RED, linewidth=2, label="suspect")])
    return drawing.picture(name)
