"""Holds a run's largest size to healthy hardware of its kind."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..hardware import Hardware, Spreading, ceiling_gbs, detect, preset
from ..logs.collectives import NCCL_COLLECTIVES
from ..logs.sweep import Sweep
from ..records import Blame, Collective, SweepSummary
from ..units import as_bandwidth, as_binary_bytes, as_digits
from .blames import blame
from .healthy_rates import LeastRate, least_busbw, least_link_rate

FLOATS = ("fp64", "fp32", "fp16", "bf16")
ONE_WAY = ("p2p_bandwidth", "rdma_write_bandwidth", "rdma_read_bandwidth", "rdma_send_bandwidth")
SLOWEST_NIC_GBS = 12.5  # 100 Gbit/s: no host with NVLink is built with less than one


def _spreading(sweep: Sweep, hardware: Hardware, is_given: bool) -> Spreading | None:
    ranks, most = sweep.ranks or 0, hardware.ranks_per_node or math.inf
    on_hosts = Counter(each.host for each in sweep.devices if each.group == sweep.devices[0].group)
    if on_hosts.total() == ranks and "" not in on_hosts:
        hosts, fewest = len(on_hosts), min(on_hosts.values(), default=0)
    elif not sweep.devices and sweep.named_hosts:
        hosts, fewest = len(sweep.hosts), ranks // len(sweep.hosts)
    elif is_given and ranks:  # then its nodes are taken to be full
        nodes = max(math.ceil(ranks / most), 1)
        return Spreading(ranks, nodes, ranks // nodes)
    else:
        return None
    if not fewest or (hosts == 1 and ranks > most):  # containers on several hosts may have one name
        return None
    nodes = math.ceil(hosts / hardware.hosts_per_node)
    return Spreading(ranks, nodes, fewest if nodes == hosts else ranks // nodes)


def _least(sweep: Sweep, hardware: Hardware, group: Spreading, result: Collective) -> LeastRate | None:
    if result.collective in ONE_WAY:  # a log seldom says where its two ends were, so the slower link counts
        rates = [least_link_rate(hardware, group, inside, result.bytes) for inside in (False, True)]
        return min(filter(None, rates)) if rates[0] else None
    is_like_published = result.op == "none" or (result.op == "sum" and result.dtype in FLOATS)
    bus_bytes = result.bytes * NCCL_COLLECTIVES[result.collective].bus_factor(group.ranks)
    return least_busbw(hardware, group, result.collective, result.bytes, bus_bytes, is_like_published)


def _without_a_network(
    sweep: Sweep, hardware: Hardware, group: Spreading, result: Collective
) -> LeastRate | None:
    """A log does not name its network, but it can be too slow for any."""
    if hardware.lacks_nvlink or result.collective in ONE_WAY:
        return None
    least = _least(sweep, replace(hardware, between_gbs=SLOWEST_NIC_GBS / group.per_node), group, result)
    return least and LeastRate(least.gbs, "even one NIC of 100 Gbit/s in each host gives more")


def _on_usual_network(sweep: Sweep, hardware: Hardware, group: Spreading, result: Collective) -> str:
    usual = preset(hardware.name)
    least = usual and _least(sweep, usual, group, result)
    if not least:
        return ""
    return f"with the vendor's NICs (--hardware {hardware.name}), at least {as_digits(least.gbs)} is expected"


def against_reference(
    sweep: Sweep, results: list[Collective], summary: SweepSummary, given: Hardware | None
) -> Iterator[Blame]:
    """Also gives the results their ceiling, and says in the summary what was expected."""
    is_collective = sweep.over_nccl and sweep.collective in NCCL_COLLECTIVES
    results = [result for result in results if result.bytes and result.busbw_gbs is not None]
    if not (results and (is_collective or sweep.collective in ONE_WAY)) or sweep.ranks == 1:
        return
    detected = detect(sweep.gpu)
    hardware = given or detected
    summary.reference = "no reference is known for this hardware and network: --hardware names them"
    if not hardware or not (group := _spreading(sweep, hardware, bool(given))):
        return
    if is_collective and (ceiling := ceiling_gbs(hardware, str(sweep.collective), group)):
        for result in results:
            result.ceiling_gbs, result.efficiency = ceiling, (result.busbw_gbs or 0) / ceiling
    largest = max(result.bytes for result in results)
    at_largest = [result for result in results if result.bytes == largest]
    is_network_unknown = group.nodes > 1 and not hardware.between_gbs
    rule = _without_a_network if is_network_unknown else _least
    judged = [
        ((result.busbw_gbs or 0) / least.gbs, least, result)
        for result in at_largest
        if (least := rule(sweep, hardware, group, result))
    ]
    # Half a last digit keeps a rate that was printed as 0.00 from failing.
    for share, least, result in sorted(judged, key=lambda entry: -entry[0]):
        summary.reference = (
            f"{as_bandwidth(result.busbw_gbs)} at {as_binary_bytes(largest)}, "
            f"where at least {as_digits(least.gbs)} is expected: {least.reason}"
        )
        if share + 0.005 / least.gbs < 1 and result.status == "pass":
            result.status, result.reason = "slow", f"{sweep.title} reaches {summary.reference}"
    if slow := [result for *_, result in judged if result.status == "slow"]:
        # A wrong description or a common cause must not drain every host.
        is_described = detected and f"{hardware.name}-".startswith(f"{detected.name.partition('-')[0]}-")
        hosts = sweep.hosts if is_described and len(sweep.hosts) == 1 else []
        message = str(min(slow, key=lambda result: result.busbw_gbs or 0).reason)
        for result in slow:
            result.reason = message
        yield blame("below-reference", hosts, bool(hosts), message)
    elif (
        judged and is_network_unknown and (usual := _on_usual_network(sweep, hardware, group, at_largest[0]))
    ):
        figure = f"{as_bandwidth(at_largest[0].busbw_gbs)} at {as_binary_bytes(largest)}"
        summary.reference = f"{figure}. The log does not name its network: {usual}"
