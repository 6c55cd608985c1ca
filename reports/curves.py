"""Collective results as curves over the size."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from .records import Collective, Fit, Series
from .results import Run
from .units import as_bandwidth, as_binary_bytes

MIB = 1 << 20
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Variant(NamedTuple):
    """What, beside size and placement, tells one measurement from another."""

    collective: str
    dtype: str
    op: str
    root: int
    group: int | None
    call: str | None = None

    @staticmethod
    def of(series: Series) -> "Variant":
        op = series.op if series.collective in REDUCING else "none"
        root = series.root if series.collective in ROOTED else -1
        return Variant(series.collective, series.dtype, op, root, series.group, series.call)

    @property
    def name(self) -> str:
        words = [self.collective, self.dtype] + [self.op] * (self.op not in ("sum", "none"))
        words += [f"root {self.root}"] * (self.root > 0) + [f"group {self.group}"] * (self.group is not None)
        return " ".join(words + [self.call or ""]).rstrip()


@dataclass(frozen=True)
class Curve:
    variant: Variant
    ranks: int | None
    name: str
    points: list[Collective]  # both placements, by size
    fit: Fit | None = None

    def series(
        self, figure: Callable[[Collective], float | None], in_place: bool | None = None
    ) -> dict[int, float]:
        """By size. Repeated measurements, and both placements if none is named, give their median."""
        values = defaultdict(list)
        for point in self.points:
            if (value := figure(point)) is not None and in_place in (None, point.in_place):
                values[point.bytes].append(value)
        return {size: median(repeats) for size, repeats in values.items()}

    def bandwidths(self, in_place: bool | None = None) -> dict[int, float]:
        return self.series(lambda point: point.busbw_gbs, in_place)

    def times(self, in_place: bool | None = None) -> dict[int, float]:
        return self.series(lambda point: point.time_s, in_place)

    @property
    def best(self) -> Collective:
        return max(self.points, key=lambda point: point.busbw_gbs or 0)

    @property
    def peak_gbs(self) -> float:
        return self.best.busbw_gbs or 0


def curves_of(run: Run) -> list[Curve]:
    groups = defaultdict(list)
    for result in run.measured(Collective):
        if result.bytes and result.time_s:
            groups[Variant.of(result), result.ranks, result.sweep].append(result)
    rank_counts, sweeps = defaultdict(set), defaultdict(set)
    for variant, ranks, sweep in groups:
        rank_counts[variant].add(ranks)
        sweeps[variant, ranks].add(sweep)
    fits = {(Variant.of(fit), fit.ranks): fit for fit in run.facts.fits if fit.algbw_gbs and not fit.in_place}
    curves = []
    for (variant, ranks, sweep), points in groups.items():
        name = variant.name + f", {ranks} ranks" * (len(rank_counts[variant]) > 1)
        if len(sweeps[variant, ranks]) > 1 and sweep is not None:
            hosts = [host for summary in run.facts.sweeps[sweep : sweep + 1] for host in summary.hosts]
            is_part = 0 < len(hosts) < min(3, len(run.facts.hosts))
            name += f", run {sweep + 1}" + f" on {' and '.join(hosts)}" * is_part
        points.sort(key=lambda point: point.bytes)
        curves.append(Curve(variant, ranks, name, points, fits.get((variant, ranks))))
    return curves


def collapses(run: Run) -> list[str]:
    """A sentence for each curve that ends below half of its peak. A healthy one rises and levels off."""
    sentences = []
    for curve in curves_of(run):
        # Smaller messages can fit in a buffer, and seem faster than the link.
        bandwidths = {size: value for size, value in curve.bandwidths().items() if size >= MIB}
        if len(bandwidths) < 2:
            continue
        peak, last = max(bandwidths, key=lambda size: bandwidths[size]), max(bandwidths)
        if bandwidths[last] < bandwidths[peak] / 2:
            sentences.append(
                f"The bandwidth of {curve.name} collapses as the size grows: from "
                f"{as_bandwidth(bandwidths[peak])} at {as_binary_bytes(peak)} to "
                f"{as_bandwidth(bandwidths[last])} at {as_binary_bytes(last)}."
            )
    return sentences
