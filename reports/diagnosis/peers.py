"""Sets runs of one or two hosts against those that ran the same on others."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

from ..curves import MIB, Variant
from ..logs.sweep import Sweep
from ..records import Blame, Collective, LinkFinding, Links, Rank, RouteList
from ..units import as_bandwidth, as_binary_bytes, counted
from .blames import blame
from .routes import LEAST_OF_HEALTHY, culprits, healthy_among, slow_among_equals

MOST_HOSTS_IN_A_MATRIX = 128
Pair = tuple[str, str]


@dataclass
class Peers:
    """The same test at the same size. Of repeats on the same hosts, the slowest counts."""

    name: str
    size: int
    rates: dict[tuple[str, ...], float]
    results: dict[tuple[str, ...], list[Collective]] = field(default_factory=dict)  # of every size

    def mark_slow(self, hosts: tuple[str, ...], healthy: float, reason: str) -> None:
        for result in self.results[hosts]:
            is_slow = result.bytes == self.size and (result.busbw_gbs or 0) < LEAST_OF_HEALTHY * healthy
            if is_slow and result.status == "pass":
                result.status, result.reason = "slow", reason


def _at_one_size(name: str, curves: list[tuple[tuple[str, ...], dict[int, float]]]) -> Iterator[Peers]:
    """The largest that half of the runs have. The others are then set against each other."""
    counts = Counter(size for _, curve in curves for size in curve)
    while curves:
        enough = min(max(len(curves) / 2, 2), max(counts.values()))
        peers = Peers(name, max(size for size, count in counts.items() if count >= enough), {})
        for hosts, curve in curves:
            if peers.size in curve:
                peers.rates[hosts] = min(curve[peers.size], peers.rates.get(hosts, curve[peers.size]))
                counts.subtract(curve.keys())
        yield peers
        curves = [entry for entry in curves if peers.size not in entry[1]] if enough > 1 else []


def peers_among(runs: list[tuple[Sweep, list[Collective]]], hosts: int) -> Iterator[Peers]:
    groups = defaultdict(list)
    members: dict[object, dict[tuple[str, ...], list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for sweep, results in runs:
        if len(names := tuple(sorted(sweep.hosts))) != hosts:
            continue
        by_variant: dict[Variant, dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
        for result in results:
            if result.bytes >= MIB and result.busbw_gbs is not None:  # latency differs with distance
                by_variant[Variant.of(result)][result.bytes].append(result)
        for variant, by_size in by_variant.items():
            curve = {size: fmean([each.busbw_gbs or 0 for each in own]) for size, own in by_size.items()}
            key = variant, sweep.ranks or 0, sweep.tool, sweep.gpu
            groups[key].append((names, curve))
            members[key][names] += chain(*by_size.values())
    for key, curves in groups.items():
        variant, ranks, *_ = key
        name = variant.name + f" on {counted(ranks, 'rank')}" * bool(ranks)
        for peers in _at_one_size(name, curves):
            if len(peers.rates) > 1 and ranks != 1:
                peers.results = members[key]
                yield peers


def slow_single_hosts(peers: Peers) -> Iterator[Blame]:
    healthy = healthy_among(peers.rates.values())
    for (host,), rate in peers.rates.items():
        if rate < LEAST_OF_HEALTHY * healthy:
            message = (
                f"{host} reaches {as_bandwidth(rate)} in {peers.name} at {as_binary_bytes(peers.size)}, "
                f"against {as_bandwidth(healthy)} on a healthy host"
            )
            peers.mark_slow((host,), healthy, message)
            yield blame("slow-host", [host], len(peers.rates) > 2, message)


def _heat_map(peers: Peers, hosts: list[str], rates: dict[Pair, float]) -> Links:
    result = Links(
        kind="links", name=f"links by {peers.name}", status="pass", bytes=peers.size, origin="imported"
    )
    result.members = [Rank(rank=rank, host=host) for rank, host in enumerate(hosts)]
    both_ways = rates | {(other, one): rate for (one, other), rate in rates.items()}
    if len(hosts) <= MOST_HOSTS_IN_A_MATRIX:
        result.matrix_gbs = [[both_ways.get((one, other)) for other in hosts] for one in hosts]
    else:
        place = {host: rank for rank, host in enumerate(hosts)}
        senders, receivers = ([place[route[end]] for route in both_ways] for end in (0, 1))
        nothing = [None] * len(senders)
        result.routes = RouteList(
            sender=senders, receiver=receivers, gbs=[*both_ways.values()], latency_s=nothing
        )
    return result


def judged_pairs(peers: Peers) -> tuple[Links, list[Blame]]:
    rates = {(one, other): rate for (one, other), rate in peers.rates.items()}
    slow = slow_among_equals(rates)
    bad = culprits(rates, slow)
    where = f"in {peers.name} at {as_binary_bytes(peers.size)}"
    routes_of = defaultdict(list)
    blames = []
    for route, healthy in sorted(slow.items()):
        for host in bad.intersection(route):
            routes_of[host].append(route)
        if bad.isdisjoint(route):
            figures = f"{as_bandwidth(rates[route])}, against {as_bandwidth(healthy)} for a healthy pair"
            message = f"{' and '.join(route)} are slow together {where}: {figures}"
            blames.append(blame("slow-pair", route, False, message))
            peers.mark_slow(route, healthy, message)
    for host, routes in routes_of.items():
        best = max(routes, key=lambda route: rates[route])
        figures = (
            f"at most {as_bandwidth(rates[best])}, against {as_bandwidth(slow[best])} for a healthy pair"
        )
        message = f"{host} is slow with {len(routes)} partners {where}: {figures}"
        blames.append(blame("slow-host", [host], True, message))
        for route in routes:
            peers.mark_slow(route, slow[route], message)

    hosts = sorted({host for route in rates for host in route})
    result, place = _heat_map(peers, hosts, rates), {host: rank for rank, host in enumerate(hosts)}
    result.findings = [
        LinkFinding(
            what="host" if each.conclusive else "link",
            ranks=[place[host] for host in each.hosts],
            hosts=each.hosts,
            text=each.message,
        )
        for each in blames
    ]
    result.suspects = sorted({host for each in blames for host in each.hosts})
    if blames:
        result.status, result.reason = "slow", blames[-1].message
    return result, blames


def common_to_failures(code: str, what: str, sweeps: list[Sweep], failed: list[Sweep]) -> Iterator[Blame]:
    """Hosts that are in the failed runs of two hosts, whoever printed the errors."""

    def pairs(runs: list[Sweep]) -> set[Pair]:
        return {(min(hosts), max(hosts)) for sweep in runs if len(hosts := sweep.hosts) == 2}

    routes, bad = pairs(sweeps), pairs(failed)
    runs, failures = (Counter(host for route in each for host in route) for each in (routes, bad))
    for host in sorted(culprits(routes, bad)):
        message = f"{host} {what} with {failures[host]} of its {runs[host]} partners, which pass with others"
        yield blame(code, [host], True, message)
