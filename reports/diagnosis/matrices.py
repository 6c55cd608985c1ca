"""Judges a matrix between GPUs as `links` does: each against its peers, and all against the line rate."""

from collections import Counter
from collections.abc import Iterator

from ..hardware import Hardware, Spreading, detect
from ..logs.sweep import Sweep
from ..records import Blame, LinkFinding, Links
from ..units import as_bandwidth, as_digits, listed
from .blames import blame
from .healthy_rates import least_link_rate
from .routes import LEAST_OF_HEALTHY, culprits, healthy_among, slow_among_equals, slow_for_their_place

USUAL_BYTES = 512 << 20


def _named(result: Links, what: str, ranks: list[int], text: str) -> Blame:
    hosts = sorted({result.members[rank].host for rank in ranks})
    result.findings = [*result.findings, LinkFinding(what=what, ranks=ranks, hosts=hosts, text=text)]
    result.suspects = sorted({*result.suspects, *hosts})
    found = blame("slow-host" if len(hosts) == 1 else "slow-pair", hosts, len(hosts) == 1, text)
    found.ranks = ranks
    return found


def _against_peers(sweep: Sweep, result: Links, has_nvlink: bool) -> Iterator[Blame]:
    # A GPU may be slow in one direction only, so its row and its column are separate ends.
    rates = {((row, True), (column, False)): gbs for row, column, gbs in result.measured_routes()}
    slow = (slow_among_equals if has_nvlink else slow_for_their_place)(rates)
    bad = {rank for rank, _ in culprits(rates, slow)}
    worst: dict[tuple[int, ...], str] = {}
    for route in sorted(slow, key=lambda route: rates[route]):
        (row, _), (column, _) = route
        figures = (
            f"{as_bandwidth(rates[route])} from GPU {row} to GPU {column}, "
            f"against {as_bandwidth(slow[route])} on a healthy link"
        )
        alone: list[tuple[int, ...]] = [(rank,) for rank in bad & {row, column}]
        for ranks in alone or [(min(row, column), max(row, column))]:
            worst.setdefault(ranks, figures)
    for ranks, figures in worst.items():
        gpus = " and ".join(f"GPU {rank} on {result.members[rank].host}" for rank in ranks)
        what, who = ("device", gpus) if len(ranks) == 1 else ("link", f"the link of {gpus}")
        yield _named(result, what, [*ranks], f"{who} is slow in {sweep.title}: {figures}")


def _against_hardware(sweep: Sweep, result: Links, hardware: Hardware, is_detected: bool) -> Iterator[Blame]:
    size, hosts = len(result.members), sweep.hosts
    names_a_host = is_detected and len(hosts) == 1
    best: dict[int, float] = {}
    for row, _, gbs in result.measured_routes():
        best[row] = max(best.get(row, 0), gbs)
    least = least_link_rate(hardware, Spreading(size, 1, size), True, USUAL_BYTES)
    if least and best and (rate := healthy_among(best.values())) < least.gbs:
        text = (
            f"{sweep.title} reaches {as_bandwidth(rate)}, where at least {as_digits(least.gbs)} is expected"
        )
        yield blame("below-reference", hosts * names_a_host, names_a_host, f"{text}: {least.reason}")
    cells = enumerate(result.matrix_gbs)
    lacking = [
        (row, column)
        for row, rates in cells
        for column, gbs in enumerate(rates)
        if gbs is None and row != column
    ]
    if lacking and not hardware.lacks_nvlink:
        counts = Counter(rank for route in lacking for rank in route)
        ranks = sorted(rank for rank, count in counts.items() if count == max(counts.values()))
        named = {result.members[rank].host for rank in ranks}
        yield blame(
            "p2p-off",
            named,
            len(named) == 1,
            f"in {sweep.title}, GPU {listed(ranks)} cannot reach every peer",
        )


def judge_matrix(sweep: Sweep, result: Links, given: Hardware | None) -> list[Blame]:
    hardware = given or detect(sweep.gpu)
    blames: list[Blame] = []
    if next(result.measured_routes(), None):
        blames += _against_peers(sweep, result, bool(hardware and not hardware.lacks_nvlink))
    if hardware:
        blames += _against_hardware(sweep, result, hardware, not given)
    if blames:
        result.status, result.reason = "slow", blames[0].message
    rates = {each.rank: each.host_to_device_gbs for each in result.devices if each.host_to_device_gbs}
    if rates:
        healthy = healthy_among(rates.values())
        if slow := [rank for rank, rate in rates.items() if rate < LEAST_OF_HEALTHY * healthy]:
            result.warning = (
                f"GPU {listed(slow)} copies from the host far below the {as_bandwidth(healthy)} of others"
            )
    return blames
