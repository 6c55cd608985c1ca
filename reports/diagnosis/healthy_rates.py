"""The least that healthy hardware reaches. tests/vectors/healthy_rates.json holds the program to this too."""

import json
from pathlib import Path
from typing import NamedTuple

from ..hardware import Hardware, Spreading, ceiling_gbs

PUBLISHED = json.loads((Path(__file__).parents[1] / "data/healthy.json").read_text(encoding="utf-8"))["runs"]
HOP_S = 20e-6
# Of a published run. An all-reduce without NVLS keeps three quarters, and networks differ more than nodes.
LEAST_OF_PUBLISHED_NODE, LEAST_OF_PUBLISHED_NETWORK = 2 / 3, 0.5
LEAST_OF_RING, LEAST_OF_LINK, LEAST_OF_OTHERS = 0.25, 0.3, 0.1  # of the ceiling
RINGS = ("all_reduce", "reduce_scatter", "reduce", "all_gather", "broadcast")


class LeastRate(NamedTuple):
    gbs: float
    reason: str


def _may_lack_switch(hardware: Hardware, group: Spreading) -> bool:
    return hardware.lacks_nvlink or bool(hardware.host_to_device_gbs and group.per_node <= 4)


def _with_latency(gbs: float, size: float, seconds: float) -> float:
    return size / (seconds * 1e9 + size / gbs)


def _by_published_run(hardware: Hardware, group: Spreading, collective: str, size: int) -> LeastRate | None:
    least = None
    share = LEAST_OF_PUBLISHED_NODE if group.nodes == 1 else LEAST_OF_PUBLISHED_NETWORK
    for run in PUBLISHED:
        if (
            (run["collective"], run["nodes"], run["ranks"]) == (collective, group.nodes, group.ranks)
            and f"{hardware.name}-".startswith(f"{run['gpu']}-")
            and not hardware.lacks_nvlink
            and (hardware.between_gbs or 0) >= run.get("network_gbs", 0)
        ):
            for mebibytes, busbw in run["busbw_gbs"].items():
                if size >= int(mebibytes) << 20:
                    least = LeastRate(busbw * share, f"healthy hardware reaches {busbw:g} ({run['source']})")
    return least


def least_busbw(
    hardware: Hardware,
    group: Spreading,
    collective: str,
    size: int,
    bus_bytes: float,
    is_like_published: bool,
) -> LeastRate | None:
    """Nothing if the links' rates are not known. `bus_bytes` is busbw times the time."""
    if not (ceiling := ceiling_gbs(hardware, collective, group)):
        return None
    if is_like_published and (least := _by_published_run(hardware, group, collective, size)):
        return least
    if group.nodes == 1:
        has_slow_paths = _may_lack_switch(hardware, group)
    else:
        has_slow_paths = group.per_node > 1 and hardware.lacks_nvlink
    share = LEAST_OF_RING if collective in RINGS and not has_slow_paths else LEAST_OF_OTHERS
    hops = (2 if collective == "all_reduce" else 1) * (group.ranks - 1)
    gbs = _with_latency(share * ceiling, bus_bytes, hops * HOP_S)
    return LeastRate(gbs, f"the ceiling of {hardware.name} is {ceiling:.4g}")


def least_link_rate(hardware: Hardware, group: Spreading, inside: bool, size: float) -> LeastRate | None:
    if not (rate := hardware.inside_gbs if inside else hardware.between_gbs):
        return None
    share = LEAST_OF_OTHERS if inside and _may_lack_switch(hardware, group) else LEAST_OF_LINK
    gbs = _with_latency(share * rate, size, 2 * HOP_S)  # a message is timed with its answer
    return LeastRate(gbs, f"the line rate of {hardware.name} is {rate:.4g}")
