"""Runs that did not measure what was meant: slow transports, shared GPUs, and copies of one job."""

import re
from collections.abc import Iterator

from ..hardware import detect
from ..logs.sweep import Sweep
from ..records import Blame
from ..units import counted, listed
from .blames import blame

ON_A_BOARD = re.compile(r"SXM|\bH20\b|MI(?:250|3\d\d)")  # beside the presets with NVLink
WITH_GRACE = re.compile(r"\bG[HB]\d00\b")  # whose CPU's memory is as near to the NIC as the GPU's


def _is_on_a_board(gpu: str) -> bool:
    """Its peers are joined by fast links, and a NIC is on its PCIe switch."""
    hardware = detect(gpu)
    return not hardware.lacks_nvlink if hardware else bool(ON_A_BOARD.search(gpu))


def _slow_transport(code: str, sweep: Sweep, hosts: list[str], is_fault: bool, what: str) -> Iterator[Blame]:
    if hosts:
        # What all hosts share is more likely the job's setting than the fault of each.
        conclusive = len(hosts) < len(sweep.hosts) or len(hosts) == 1
        yield blame(code, hosts, conclusive, f"in {sweep.title}, {what}", None if is_fault else "info")


def slow_transports(sweep: Sweep) -> Iterator[Blame]:
    """They are only noted where the hardware may have nothing better."""
    said = sweep.messages
    spans_hosts = len(sweep.hosts) > 1
    used = {host: set().union(*gpus.values()) for host, gpus in said.channels.items()}
    network = {host: [name for name in names if name.startswith("NET/")] for host, names in used.items()}
    on_board = _is_on_a_board(sweep.gpu)

    sockets = {host for host, names in network.items() if any("Socket" in name for name in names)}
    sockets |= said.chose_sockets - used.keys()
    sockets |= {host for host in said.chose_tcp_provider if network.get(host, True)}
    others_have_rdma = any(names and host not in sockets for host, names in network.items())
    is_fault = on_board or others_have_rdma or not sweep.gpu or bool(detect(sweep.gpu))
    what = "NCCL takes TCP sockets between hosts"
    yield from _slow_transport("socket-fallback", sweep, [*sockets] * spans_hosts, is_fault, what)

    direct = {host for host, names in network.items() if any("GDRDMA" in name for name in names)}
    disabled = {host for (host, _), is_enabled in said.gdr.items() if not is_enabled} - used.keys()
    staged = ({host for host, names in network.items() if names} | disabled) - direct
    is_fault = bool(direct) or (on_board and not WITH_GRACE.search(sweep.gpu))
    what = "network traffic passes through host memory, without GPUDirect RDMA"
    yield from _slow_transport("gdr-off", sweep, [*staged - sockets] * spans_hosts, is_fault, what)

    def lacks_p2p(names: set[str]) -> bool:
        kinds = {name.partition("/")[0] for name in names}
        return "P2P" not in kinds and ("SHM" in kinds or ("NET" in kinds and not spans_hosts))

    hosts = [host for host, gpus in said.channels.items() if any(map(lacks_p2p, gpus.values()))]
    what = "GPUs of one host talk through host memory or the network, without GPUDirect P2P"
    yield from _slow_transport("p2p-off", sweep, hosts * on_board, True, what)


def shared_devices(sweep: Sweep) -> Iterator[Blame]:
    if sharing := sweep.sharing_a_gpu:
        ranks = [device.rank for device in sharing]
        message = (
            f"in {sweep.title}, ranks {listed(ranks)} shared one GPU ({sharing[0].pci}), "
            "so the times are not those of a link between GPUs"
        )
        found = blame("shared-device", (device.host for device in sharing if device.host), True, message)
        found.ranks = ranks
        yield found


def independent_copies(sweeps: list[Sweep]) -> Iterator[Blame]:
    """One finding for each file."""
    for sweep in {each.path: each for each in reversed(sweeps) if each.copies > 1}.values():
        size = "only one rank" if sweep.ranks == 1 else "one host"
        lost = "no link was measured" if sweep.ranks == 1 else "the network was not measured"
        message = (
            f"in {sweep.path.name}, {counted(sweep.copies, 'job')} of {size} ran side by side, so {lost}"
        )
        yield blame("independent-copies", [], False, message, "warn" if sweep.copies_may_be_meant else None)
