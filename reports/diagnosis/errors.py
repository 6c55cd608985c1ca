"""Who made a run fail. The first to complain has often only lost its peer, so causes are ranked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..logs.nccl_messages import by_any_name
from ..logs.sweep import Sweep
from ..records import Blame
from .blames import blame

PEER = r"(?P<peer>[\w.:%-]+?)(?:<\d+>|(?= |$))"
CONNECT = rf"connect(?: (?:to|returned.*? to) {PEER}| returned|: exceeded)"
NOT_REACHED = re.compile(rf"(?i)^(?!.*refused).*?{CONNECT}")
REFUSED = re.compile(rf"(?i)^(?=.*refused).*?{CONNECT}")  # the host answers, but its process may have died
# A queue pair that finds no path to its peer says nothing of which end is at fault.
NO_PATH = re.compile(r"ibv_modify_qp failed.*(?:timed out|unreachable)(?:.*remote GID (?P<peer>[\w.:]+))?")
COMPLETION = re.compile(rf"Got completion(?: from peer {PEER})?")
LOST_PEER = re.compile(rf"(?:closed by remote peer|(?:recv|send|read|write) (?:from|to)) {PEER}")
OWN_DEVICE = re.compile(
    r"(?i)call to (?:ibv_|mlx5dv_)(?!.*(?:timed out|unreachable))|(?:cuda|hip) failure|nvml\w+\(\) failed"
    r"|async (?:fatal event|event.*(?:err|fatal))"
)
SKIPS_THE_NIC = re.compile(r"ibv_(?:open_device|query_|get_async)")  # NCCL goes on without it
PORT_EVENT = re.compile(r"Got completion|async (?:fatal )?event.*(?:err|fatal)")
ANY_FAILURE = re.compile(r"(?i)\b(?:error|fail(?:ed|ure)?|unable|duplicate|invalid|mismatch)\b")
ONLY_AN_EFFECT = re.compile(r"remote process exited|remote error|Test timeout")
HOST = r"([\w.-]+(?:\[[\d,-]+\])?(?:,[\w.-]+(?:\[[\d,-]+\])?)*)"
GONE = re.compile(
    r"(?:Node failure on|ssh: connect to host|Could not resolve hostname|Remote daemon.* on node"
    rf"|Task launch .* on node(?= \S+ (?:Communication|Socket|Connection))) {HOST}"
)
CRASHED = re.compile(
    rf"srun: error: {HOST}: tasks? [\d,-]+: (?!Terminated)|(?:rank \d+ with PID \d+ on node) {HOST} exited"
)
EXITED = "Exited with exit code"
STOPPED_FROM_OUTSIDE = re.compile(r"DUE TO (?:TIME LIMIT|PREEMPTION|JOB REQUEUE)|\^C|interrupt")
MOST_CANDIDATES = 4


class Complaint(NamedTuple):
    host: str
    text: str
    peer: str | None = None  # a name or an address

    @property
    def gist(self) -> str:
        return re.sub(r"\d+", "", self.text)

    def quoted(self, sweep: Sweep) -> str:
        return f"{sweep.title}: {self.host} printed '{self.text}'"


def _expanded(hosts: str) -> list[str]:
    """Slurm writes node[01-03,7]."""
    names = []
    for stem, ranges in re.findall(r"([\w.-]+)(?:\[([\d,-]+)\])?", hosts):
        names += [stem] * (not ranges)
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
            numbers = range(int(first), int(last or first) + 1)[:1024]
            names += [f"{stem}{number:0{len(first)}}" for number in numbers]
    return names


def _common_end(links: set[frozenset[str]]) -> str | None:
    """That of most links, since a job's end makes others fail too."""
    ends = Counter(end for link in links for end in link).most_common(2)
    return ends[0][0] if len(links) > 1 and ends[0][1] > max(ends[1][1], len(links) / 2) else None


class Inquiry:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.said, self.hosts = sweep, sweep.messages, set(sweep.hosts)
        self.hosts_are_many = len(self.hosts) > 2  # else the other is the peer
        self.known = by_any_name(sweep.hosts)

    def host_named(self, name: str | None) -> str | None:
        address = (name or "").removeprefix("::ffff:")
        name = self.said.host_of_address.get(address, address)
        names = name, name.partition(".")[0], f"ip-{name.replace('.', '-')}"  # as AWS names its hosts
        return next(filter(None, map(self.known.get, names)), None)

    def warnings(self, pattern: re.Pattern[str]) -> list[Complaint]:
        return [
            Complaint(host, text, match.groupdict().get("peer"))
            for host, texts in self.said.warnings.items()
            for text in texts
            if (match := pattern.search(text))
        ]

    def found(self, complaint: Complaint, hosts: set[str], conclusive: bool) -> Blame:
        named = hosts if conclusive or len(hosts) <= MOST_CANDIDATES else ()
        return blame("library-error", named, conclusive, complaint.quoted(self.sweep))

    def of_some_hosts(self, complaints: list[Complaint], conclusive: bool) -> Iterator[Blame]:
        """What most hosts say of themselves is about the job."""
        hosts_by_gist = defaultdict(set)
        for each in complaints:
            hosts_by_gist[each.gist].add(each.host)
        own = [each for each in complaints if 2 * len(hosts_by_gist[each.gist]) <= len(self.hosts)]
        if own and len(hosts := {each.host for each in own}) < len(self.hosts):
            yield self.found(own[0], hosts, conclusive)

    def of_links(
        self, complaints: list[Complaint], blames_the_peer: bool, are_effects: bool = False
    ) -> Iterator[Blame]:
        """The end that several links have in common is at fault, unless it only saw its peers die."""
        if not complaints:
            return
        silent = self.hosts - {complaint.host for complaint in complaints}
        unknown = {each.peer for each in complaints if each.peer and not self.host_named(each.peer)}
        # One address that no line explains is that of the one host that says nothing.
        stranger = next(iter(silent)) if len(silent) == len(unknown) == 1 else None
        ends = [(each.host, self.host_named(each.peer) or stranger or each.peer) for each in complaints]
        links = {frozenset((host, peer)) for host, peer in ends if peer}
        peers = {peer for _, peer in ends if peer in self.hosts}
        to_silent = {link for link in links if link & silent}
        common = _common_end(to_silent if are_effects else links) or _common_end(to_silent)
        if common in (silent if are_effects else self.hosts):
            first = next(each for each, link in zip(complaints, ends, strict=True) if common in link)
            yield self.found(first, {str(common)}, True)
        elif (blames_the_peer or common in unknown) and (peers or silent):
            yield self.found(complaints[0], peers & silent or peers or silent, False)
        else:
            yield self.found(
                complaints[0], peers | (self.hosts - silent) if self.hosts_are_many else self.hosts, False
            )

    def by_launcher(self, pattern: re.Pattern[str], code: str, conclusive: bool) -> Iterator[Blame]:
        named = {
            self.host_named(name) or name: line
            for line in sorted(self.sweep.launcher_lines, key=lambda line: EXITED in line)  # signals first
            if (match := pattern.search(line))
            for name in _expanded(match[match.lastindex or 0])
            if conclusive or not ONLY_AN_EFFECT.search(self.said.failures.get(name, ""))
        }
        hosts = [*named] if conclusive else [*named][:1]  # the others are killed after the first
        if hosts and not (len(self.hosts) > 1 and self.hosts <= {*hosts}):
            yield blame(code, hosts, conclusive, f"{self.sweep.title}: {named[hosts[0]]}")

    def causes(self) -> Iterator[Blame]:
        """The most telling first."""
        failures = [Complaint(host, text) for host, text in self.said.failures.items()]
        own_failures = [each for each in failures if not ONLY_AN_EFFECT.search(each.text)]
        own_devices, failed = self.warnings(OWN_DEVICE), {each.host for each in own_failures}
        own_devices = [
            each for each in own_devices if each.host in failed or not SKIPS_THE_NIC.search(each.text)
        ]
        others = [each for each in self.warnings(ANY_FAILURE) if each.host in failed]  # else it outlived them
        yield from self.by_launcher(GONE, "unreachable", True)
        yield from self.of_some_hosts(own_devices, True)
        yield from self.of_links(self.warnings(NOT_REACHED), True)
        yield from self.of_links(self.warnings(COMPLETION) or self.warnings(NO_PATH), False)
        yield from self.of_links(self.warnings(REFUSED), True, are_effects=True)
        if any(map(STOPPED_FROM_OUTSIDE.search, self.sweep.launcher_lines)):
            return
        yield from self.of_links(self.warnings(LOST_PEER), True, are_effects=True)
        if not own_devices:
            yield from self.of_some_hosts(others, False)
            yield from self.of_some_hosts(own_failures, False)
        for complaint in own_devices[:1] or others[:1] or own_failures[:1]:
            yield self.found(complaint, self.hosts if len(self.hosts) == 1 else set(), False)
        yield from self.by_launcher(CRASHED, "library-error", False)
        yield from self.of_links(failures, self.hosts_are_many)


def cause_of_failure(sweep: Sweep) -> Blame | None:
    inquiry = Inquiry(sweep)
    if not sweep.finished:
        return next(inquiry.causes(), None)
    # Whatever died after it was another job, on hosts that are not known.
    if gone := next(inquiry.by_launcher(GONE, "unreachable", True), None):
        return gone
    if events := inquiry.warnings(PORT_EVENT):
        return blame("library-error", (each.host for each in events), False, events[0].quoted(sweep), "warn")
    return None
