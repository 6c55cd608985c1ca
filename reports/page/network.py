"""The sections on collectives and links."""

from collections import defaultdict
from statistics import median

from ..curves import Curve, curves_of
from ..figures.collectives import collective_figure
from ..figures.links import is_drawn_as_dots, link_figure
from ..records import Collective, Corruption, DeviceRates, Links, SweepSummary
from ..results import Run
from ..units import as_bandwidth, as_binary_bytes, as_digits, as_flops, as_percent, as_seconds, listed
from .blocks import Cell, Section, Table, number, status, table, words

MOST_FIGURES = 16
WORST_FIRST = ("fail", "slow", "pass")


def _summary_row(curve: Curve, most: float) -> dict[str, Cell]:
    best, fit = curve.best, curve.fit
    checked = [point.wrong for point in curve.points if point.wrong is not None]
    return {
        "Collective": words(curve.name),
        "Status": status(min(curve.points, key=lambda point: WORST_FIRST.index(point.status))),
        "Best bus bandwidth": number(best.busbw_gbs, as_bandwidth, curve.peak_gbs / most),
        "At size": number(best.bytes, as_binary_bytes),
        "Of ceiling": number(best.efficiency, as_percent),
        "Shortest time": number(min(point.time_s or 0 for point in curve.points), as_seconds),
        "Fitted latency": number(fit.latency_s if fit else None, as_seconds),
        "Fitted bus bandwidth": number(fit.busbw_gbs if fit else None, as_bandwidth),
        "Wrong values": number(sum(checked)) if checked else words("not checked"),
    }


def _measurement_row(result: Collective) -> dict[str, Cell]:
    return {
        "Case": words(result.name),
        "Status": status(result),
        "Size": number(result.bytes, as_binary_bytes),
        "Time": number(result.time_s, as_seconds),
        "Fastest": number(result.time_min_s, as_seconds),
        "Slowest": number(result.time_max_s, as_seconds),
        "99th percentile": number(result.time_p99_s, as_seconds),
        "algbw (GB/s)": number(result.algbw_gbs, as_digits),
        "busbw (GB/s)": number(result.busbw_gbs, as_digits),
        "Of ceiling": number(result.efficiency, as_percent),
        "Wrong": number(result.wrong),
        "Slowest host": words(result.slowest_host),
        "Rounding error": number(result.rounding_error, "{:.1e}".format),
    }


def _corruption_row(result: Collective, place: Corruption) -> dict[str, Cell]:
    return {
        "Case": words(result.name),
        "Rank": number(place.rank),
        "Host": words(place.host),
        "Offset": number(place.offset),
        "Expected": words(place.expected),
        "Found": words("NaN" if place.actual is None else place.actual, "fail"),
    }


def _log_row(sweep: SweepSummary) -> dict[str, Cell]:
    return {
        "File": words(sweep.file),
        "Line": number(sweep.line),
        "Tool": words(sweep.tool),
        "Collective": words((sweep.collective or "unknown") + " (inferred)" * sweep.inferred),
        "Ranks": number(sweep.ranks),
        "Hosts": words(listed(sweep.hosts, 3)),
        "Rows": number(sweep.rows),
        "Ran to its end": words("yes") if sweep.completed else words("no", "error"),
        "Average busbw": number(sweep.avg_busbw_gbs, as_bandwidth),
        "Against healthy hardware": words(sweep.reference),
    }


def collectives_section(run: Run) -> Section:
    section = Section(
        "Collectives",
        "How fast are the collectives?",
        "Collectives are the operations by which ranks share data. Small messages show the latency, and "
        "large ones the bandwidth. Bus bandwidth allows for the number of ranks, so that it can be held "
        "against a link's rate.",
    )
    curves, results = curves_of(run), run.measured(Collective)
    most = max((curve.peak_gbs for curve in curves), default=0) or 1
    section.add(table("", (_summary_row(curve, most) for curve in curves)))
    by_collective = defaultdict(list)
    for curve in curves:
        by_collective[curve.variant.collective].append(curve)
    section.add(*(collective_figure(run, group) for group in list(by_collective.values())[:MOST_FIGURES]))
    sweeps = run.facts.sweeps
    section.add(table("The runs in the log", map(_log_row, sweeps), folded=len(sweeps) > 8))
    corruption = (_corruption_row(result, place) for result in results for place in result.corruption)
    section.add(table("Where values were wrong", corruption, folded=True))
    section.add(table("Every measurement", map(_measurement_row, results), folded=True))
    return section


def _ranks_table(result: Links) -> Table | None:
    devices = {device.rank: device for device in result.devices}
    suspects = {rank for finding in result.findings for rank in finding.ranks}
    rows = []
    sent: list[list[float]] = [[] for _ in result.members]
    for sender, _, gbs in result.measured_routes():
        sent[sender].append(gbs)
    for member, rates in zip(result.members, sent, strict=True):
        device = devices.get(member.rank, DeviceRates(rank=member.rank, host=member.host))
        rows.append(
            {
                "Rank": number(member.rank),
                "Host": words(member.host),
                "Finding": words("suspect", "slow") if member.rank in suspects else words(""),
                "Median link": number(median(rates) if rates else None, as_bandwidth),
                "Slowest link": number(min(rates, default=None), as_bandwidth),
                "GEMM rate": number(device.gemm_flops_per_s, as_flops),
                "Memory": number(device.memory_gbs, as_bandwidth),
                "Host to device": number(device.host_to_device_gbs, as_bandwidth),
            }
        )
    return table("Every rank", rows, folded=len(rows) > 16)


def links_section(run: Run) -> Section:
    section = Section("Links", "Is any link slow?", "")
    results = [result for result in run.measured(Links) if result.matrix_gbs or result.routes]
    # An import has one for each test, and a burn-in measures the same again and again.
    results = sorted(results if run.facts.sweeps else results[::-1], key=lambda each: each.status == "pass")
    figures = []
    for result in results[: MOST_FIGURES if run.facts.sweeps else 1]:
        section.introduction = (
            "A sample of the pairs exchanged messages. A slow NIC or host lies below the others, and the "
            "hosts behind a slow uplink lie there side by side."
            if is_drawn_as_dots(result)
            else "Pairs of ranks exchanged messages. A slow host shows as a dark row and column, and a "
            "slow link as a single dark cell."
        )
        origin = result.origin or run.origin
        figures += [link_figure(result, origin, is_bandwidth) for is_bandwidth in (True, False)]
    section.add(*figures)
    section.add(*map(_ranks_table, results[:1]))
    return section
