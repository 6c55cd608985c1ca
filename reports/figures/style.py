"""What all figures share: colours, sizes, and text that stays text."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullFormatter, NullLocator

from ..units import as_binary_bytes, as_seconds, one_line

# Okabe and Ito's colours, which stay apart for colour-blind readers. Markers and hatches repeat them.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#1c2430", "#667085", "#d5dae1"
SERIES = list(zip((BLUE, ORANGE, GREEN, PURPLE, SKY, RED, INK, GREY), "osD^vPX*", strict=True))
NARROW, WIDE = 5.4, 11.0  # inches: half of the page, or a phone's screen; and the whole page
DPI = 150
TITLE_HEIGHT = 0.55
SMALL = 8.5


@dataclass(frozen=True)
class Picture:
    name: str  # of its file, without the ending
    description: str
    png: bytes
    width: int
    height: int

    @property
    def is_wide(self) -> bool:
        return self.width > NARROW * DPI * 1.5


def literal(text: object, most: int = 44) -> str:
    """matplotlib reads text between dollar signs as mathematics, and hides a label that starts with '_'."""
    line = one_line(text, most).replace("$", r"\$")
    return " " + line if line.startswith("_") else line


class Drawing:
    """Panels above each other, under a title and the origin of the numbers, since a PNG travels alone."""

    def __init__(
        self, title: str, origin: object, heights: Sequence[float], width: float = NARROW, one_x: bool = True
    ) -> None:
        self.title = title
        height = sum(heights) + TITLE_HEIGHT
        self.figure = Figure(figsize=(width, height), facecolor="white")
        letters = int(width * 10.5)
        self.figure.text(
            0.1 / width, 1 - 0.24 / height, literal(title, letters), size=11, weight="bold", color=INK
        )
        self.figure.text(
            0.1 / width, 1 - 0.44 / height, literal(origin, letters * 4 // 3), size=SMALL, color=GREY
        )
        grid = self.figure.subplots(
            len(heights), squeeze=False, sharex=one_x, gridspec_kw={"height_ratios": heights}
        )
        self.panels: list[Axes] = list(grid[:, 0])
        self.legend_rows = 0
        for axes in self.panels:
            axes.spines[["top", "right"]].set_visible(False)
            axes.spines[["left", "bottom"]].set_color(PALE)
            axes.tick_params(which="both", color=PALE, labelcolor=INK, labelsize=SMALL)
            axes.xaxis.label.set(size=9, color=INK)
            axes.yaxis.label.set(size=9, color=INK)
            axes.grid(color="#eceef2", linewidth=0.7)
            axes.set_axisbelow(True)

    def legend(self, handles: Sequence[Artist] | None = None) -> None:
        """Between the title and the panels, where it covers no data."""
        handles = handles or [h for axes in self.panels for h in axes.get_legend_handles_labels()[0]]
        entries = {str(handle.get_label()): handle for handle in handles}
        if not entries:
            return
        width, height = self.figure.get_size_inches()
        widths = [0.5 + 0.066 * len(label) for label in entries]
        columns = len(entries) if sum(widths) < width else max(1, int(width / max(widths)))
        self.legend_rows = math.ceil(len(entries) / columns)
        grown = height + 0.19 * self.legend_rows
        self.figure.set_size_inches(width, grown)
        for text in self.figure.texts:
            text.set_y(1 - (1 - text.get_position()[1]) * height / grown)
        self.figure.legend(
            list(entries.values()),
            list(entries),
            loc="upper left",
            bbox_to_anchor=(0, 1 - (TITLE_HEIGHT - 0.1) / grown),
            ncol=columns,
            fontsize=SMALL,
            frameon=False,
            handlelength=1.6,
            columnspacing=1.2,
            labelspacing=0.35,
            handletextpad=0.5,
        )

    def picture(self, name: str) -> Picture:
        width, height = self.figure.get_size_inches()
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", UserWarning
            )  # such as a host's name in a script that the font lacks
            top = 1 - (TITLE_HEIGHT + 0.19 * self.legend_rows) / height
            self.figure.tight_layout(pad=0.6, h_pad=0.8, rect=(0, 0, 1, top))
            self.figure.savefig(buffer, format="png", dpi=DPI, metadata={"Software": None})
        return Picture(name, self.title, buffer.getvalue(), int(width * DPI), int(height * DPI))


def rows_height(count: int, each: float = 0.3) -> float:
    return 0.75 + each * max(count, 2)


def label_rows(axes: Axes, names: Sequence[object], most: int = 34) -> None:
    axes.set_yticks(range(len(names)), [literal(name, most) for name in names])
    axes.set_ylim(len(names) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def size_axis(axes: Axes, sizes: Sequence[int]) -> None:
    first, last = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    stride = next((stride for stride in (1, 2, 5, 10) if (last - first) / stride <= 6), 20)
    powers = [power for power in range(first, last + 1) if power % stride == 0]
    axes.set_xscale("log", base=2)
    axes.set_xlim(2 ** (first - 0.4), 2 ** (last + 0.4))
    axes.xaxis.set_major_locator(FixedLocator([2.0**power for power in powers]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: as_binary_bytes(size)))
    axes.set_xlabel("message size (bytes)")


def log_ticks(axis: Axis, formatter: FuncFormatter) -> None:
    low, high = axis.get_view_interval()
    multiples = (1,) if high / low > 200 else (1, 2, 5) if high / low > 4 else (1, 1.5, 2, 3, 4, 5, 6, 8)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())
    axis.set_minor_locator(NullLocator())


def log_time_axis(axes: Axes, label: str) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.3, high * 1.3)
    log_ticks(axes.yaxis, FuncFormatter(lambda seconds, _: as_seconds(seconds)))
    axes.set_ylabel(label)


def time_unit(seconds: float) -> tuple[float, str]:
    """How many of the unit make a second, and its name."""
    return (1, "s") if seconds >= 2 else (1e3, "ms") if seconds >= 2e-3 else (1e6, "µs")


def byte_unit(size: float) -> tuple[float, str]:
    return (1e-9, "GB") if size >= 2e9 else (1e-6, "MB") if size >= 2e6 else (1e-3, "kB")
