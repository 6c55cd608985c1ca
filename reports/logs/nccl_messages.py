"""What NCCL and nccl-tests say beside a table: the transports that were chosen, and what went wrong."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

MESSAGE = re.compile(
    r"(?<![\w.-])(?P<host>[\w.-]+):(?P<pid>\d+):\d+ \[(?P<device>-?\d+)\] (?:\S+ )?"
    r"NCCL (?P<level>INFO|WARN) (?P<text>.*)"
)
CHANNEL = re.compile(r"(?:Channel|Ring) \d+\S* ?: .* via (?:direct )?(.+)")
ADDRESS = re.compile(r"(?:Using|OOB|\[\d+\]) ?[\w.-]+:([\w.:%-]+)<\d+>")
FAILURE = re.compile(r"(?<![\w.-])([\w.-]+): (Test (?:NCCL failure|CUDA failure|timeout).*)")
GDR = re.compile(r"GPU Direct RDMA (?:\(\w+\) )?(?i:(enabled)|disabled)(?: for (\w+))?")
TCP_PROVIDER = re.compile(r"(?i)selected provider is (?:tcp|sockets)")  # of libfabric
MOST_WARNINGS = 20  # of one host: the cause comes early


def by_any_name(hosts: Sequence[str]) -> dict[str, str]:
    """One writer gives a host's domain, and another does not."""
    labels = {label: host for host in hosts if not (label := host.partition(".")[0]).isdigit()}
    return labels | {host: host for host in hosts}


@dataclass
class NcclMessages:
    """Each is by host."""

    hosts: dict[str, None] = field(default_factory=dict)
    channels: dict[str, dict[str, set[str]]] = field(default_factory=dict)  # each GPU's transports
    chose_sockets: set[str] = field(default_factory=set)
    chose_tcp_provider: set[str] = field(default_factory=set)
    gdr: dict[tuple[str, str], bool] = field(default_factory=dict)  # whether any HCA, or any GPU, has it
    warnings: dict[str, list[str]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    host_of_address: dict[str, str] = field(default_factory=dict)

    def read(self, line: str, known: dict[str, str]) -> None:
        match = MESSAGE.search(line) or FAILURE.search(line)
        if not match:
            return
        host = match[1]
        tails = (host[start:] for start in range(len(host)))  # it may be glued to a row's last cell
        names = (known.get(tail) or known.get(tail.partition(".")[0]) for tail in tails)
        host = next(filter(None, names), host) if known else host
        self.hosts[host] = None
        if match.re is FAILURE:
            self.failures.setdefault(host, match[2])
        elif match["level"] == "WARN":
            warnings = self.warnings.setdefault(host, [])
            if len(warnings) < MOST_WARNINGS and match["text"] not in warnings:
                warnings.append(match["text"])
        else:
            self._read_info(host, f"{match['pid']} {match['device']}", match["text"])

    def _read_info(self, host: str, gpu: str, text: str) -> None:
        if channel := CHANNEL.match(text):
            transport = channel[1].replace("shared memory", "SHM").partition(" comm ")[0]
            self.channels.setdefault(host, {}).setdefault(gpu, set()).add(transport)
        elif text.startswith("Using network") and "Socket" in text:
            self.chose_sockets.add(host)
        elif TCP_PROVIDER.search(text):
            self.chose_tcp_provider.add(host)
        elif gdr := GDR.search(text):
            self.gdr[host, gdr[2]] = self.gdr.get((host, gdr[2])) or bool(gdr[1])
        elif text.startswith(("Bootstrap", "NET/")):
            self.host_of_address |= dict.fromkeys(ADDRESS.findall(text), host)
