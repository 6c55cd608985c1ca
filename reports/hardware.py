"""The links of the presets in data/hardware.json, which the program reads too, and the ceilings they set."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

PRESETS = json.loads((Path(__file__).parent / "data/hardware.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Hardware:
    """Rates are one way, for each GPU."""

    name: str
    inside_gbs: float | None
    between_gbs: float | None
    host_to_device_gbs: float | None
    adapter_gbs: float | None = None
    ranks_per_node: int | None = None
    hosts_per_node: int = 1

    @staticmethod
    def of(name: str, figures: dict[str, Any]) -> "Hardware":
        keys = ("inside_node.gbs", "between_nodes.gbs", "host_to_device_gbs", "adapter_gbs", "ranks_per_node")
        inside, between, from_host, adapter, ranks = (figures.get(key) for key in keys)
        return Hardware(name, inside, between, from_host, adapter, ranks, figures.get("hosts_per_node") or 1)

    @property
    def lacks_nvlink(self) -> bool:
        return bool(self.inside_gbs and self.inside_gbs <= (self.host_to_device_gbs or 0))


@dataclass(frozen=True)
class Spreading:
    """Of a group's ranks over nodes. A node is what NVLink joins."""

    ranks: int
    nodes: int
    per_node: int  # the fewest


def _figures(gpu: str) -> dict[str, Any]:
    own = PRESETS["gpus"][gpu]
    parts: Iterable[dict[str, Any]] = (
        PRESETS["common"],
        *(PRESETS["parts"][name] for name in own["with"]),
        own,
    )
    return {key: value for part in parts for key, value in part.items()}


def preset(name: str) -> Hardware | None:
    name = name.lower().replace("-sxm", "", 1)
    gpu = name if name in PRESETS["gpus"] else name.rpartition("-")[0]
    if gpu not in PRESETS["gpus"]:
        return None
    figures = _figures(gpu)
    network = figures.get("network") if gpu == name else name[len(gpu) + 1 :]
    if gpu != name and network not in PRESETS["networks"]:
        return None
    return Hardware.of(name, figures | PRESETS["networks"].get(network, {}))


@cache
def detect(device_name: str) -> Hardware | None:
    """A GPU's name tells nothing of the network, nor of the hosts that NVLink joins."""
    words = set(device_name.lower().replace("-", " ").split())
    if words & set(PRESETS["device_words_without_preset"]):
        return None
    for name, gpu in PRESETS["gpus"].items():
        wanted = gpu.get("device_words", ())
        if wanted and all((word.removeprefix("-") in words) != word.startswith("-") for word in wanted):
            unknown = dict.fromkeys([*gpu.get("undetectable", ()), "hosts_per_node"])
            return Hardware.of(name, _figures(name) | unknown)
    return None


def ceiling_gbs(hardware: Hardware, collective: str, group: Spreading) -> float | None:
    """The busbw that the links allow."""
    if group.ranks == 1 or group.nodes == 1:
        return hardware.inside_gbs if group.ranks > 1 else None
    if not (network := hardware.between_gbs):
        return None
    inside = math.inf if group.per_node == 1 else hardware.inside_gbs or math.inf
    # Where ranks share NICs, one that sends alone gets the shares of its group's other ranks too.
    nic = min(max(hardware.adapter_gbs or network, network), network * group.per_node)
    peers, far_peers = group.ranks - 1, group.ranks - group.per_node
    if collective == "sendrecv":  # the ring leaves each node at one rank
        return min(inside, nic)
    if collective == "hypercube":  # its steps follow one another
        return peers / ((peers - far_peers) / inside + far_peers / network)
    if collective in ("alltoall", "alltoallv", "gather", "scatter"):
        own = network if collective.startswith("all") else nic
        return min(inside * peers / max(peers - far_peers, 1), own * peers / far_peers)
    return min(inside, network * group.per_node)  # rings, one through each NIC
