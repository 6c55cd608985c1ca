"""The rates that results hold in place of a time: those of links and devices, and a burn's pace."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from ..records import Links, Result
from ..results import Run

INSIDE_NODES, BETWEEN_NODES = "links inside nodes", "links between nodes"
GEMM_RATE = "GEMM rate"
DEAD = 1e-9  # GB/s, so that a link that moved nothing still has a time
DEVICE_RATES = (GEMM_RATE, "memory bandwidth", "host-to-device bandwidth")


def link_rates(links: Links, run: Run) -> dict[str, list[float]]:
    """Hosts that NVLink joins are one node, as they are to `links`."""
    nodes = {host: hosts[0] for hosts in run.facts.nvlink_domains for host in hosts}
    node_of = [nodes.get(member.host, member.host) for member in links.members]
    rates: dict[str, list[float]] = defaultdict(list)
    for sender, receiver, gbs in links.measured_routes():
        if sender != receiver:
            rates[INSIDE_NODES if node_of[sender] == node_of[receiver] else BETWEEN_NODES].append(gbs or DEAD)
    for device in links.devices:
        figures = device.gemm_flops_per_s, device.memory_gbs, device.host_to_device_gbs
        for name, rate in zip(DEVICE_RATES, figures, strict=True):
            if rate:
                rates[name].append(rate)
    return rates


def rates_of_paired_hosts(results: Sequence[Result]) -> dict[str, float]:
    """Each host's median link to others, in the heat maps of folders of logs."""
    rates = defaultdict(list)
    for links in (each for each in results if isinstance(each, Links) and each.origin == "imported"):
        for sender, receiver, gbs in links.measured_routes():
            if (host := links.members[sender].host) != links.members[receiver].host:
                rates[host].append(gbs or DEAD)
    return {host: median(own) for host, own in rates.items()}


def burn_rates(burn: Result, runs: Sequence[Run]) -> list[float]:
    """Tokens a second, round by round."""
    name = f"burn {burn.name_without_round}"
    series = (series for run in runs for series in run.facts.history if series.name == name)
    return [mean for each in series for _, _, _, mean, _ in each.points if mean]
