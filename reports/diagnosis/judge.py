"""Applies every rule to the runs of an import."""

from collections import defaultdict
from dataclasses import dataclass

from ..hardware import Hardware
from ..logs.sweep import Sweep
from ..records import Blame, Collective, HostVerdict, Links, SweepSummary
from ..results import NOT_REAL_TIMES
from .blames import blame, host_verdicts, merged
from .dips import curve_dips
from .errors import cause_of_failure
from .matrices import judge_matrix
from .peers import common_to_failures, judged_pairs, peers_among, slow_single_hosts
from .reference import against_reference
from .setup import independent_copies, shared_devices, slow_transports

# What many runs show together stands in place of what one of them suggests.
EXPLAINS = {
    "slow-host": ("below-reference", "curve-dip"),
    "slow-pair": ("below-reference", "curve-dip"),
    "library-error": ("library-error",),
    "corrupt-transfer": ("wrong-numbers",),
}


@dataclass
class Imported:
    sweep: Sweep
    summary: SweepSummary
    cells: list[Collective]
    links: Links | None

    @property
    def is_wrong(self) -> bool:
        return bool(self.sweep.failed_checks) or any(cell.status == "fail" for cell in self.cells)

    @property
    def has_real_times(self) -> bool:
        return self.sweep.origin not in NOT_REAL_TIMES and not self.summary.shared_gpu


def _own_findings(run: Imported, hardware: Hardware | None) -> list[Blame]:
    sweep = run.sweep
    found = [*filter(None, [cause_of_failure(sweep)]), *shared_devices(sweep)]
    if run.is_wrong:
        found.append(blame("wrong-numbers", [], False, f"{sweep.title} gave wrong values"))
    if run.has_real_times:
        found += slow_transports(sweep)
        found += against_reference(sweep, run.cells, run.summary, hardware)
        found += curve_dips(sweep, run.cells)
        found += judge_matrix(sweep, run.links, hardware) if run.links else []
    return found


def _findings_among_peers(runs: list[Imported]) -> tuple[list[Links], list[Blame]]:
    timed = [(run.sweep, run.cells) for run in runs if run.sweep.finished and run.has_real_times]
    judged = [judged_pairs(peers) for peers in peers_among(timed, hosts=2)]
    found = [each for _, blames in judged for each in blames]
    found += [each for peers in peers_among(timed, hosts=1) for each in slow_single_hosts(peers)]
    sweeps = [run.sweep for run in runs]
    found += common_to_failures("library-error", "failed", sweeps, [s for s in sweeps if not s.finished])
    wrong = [run.sweep for run in runs if run.is_wrong]
    found += common_to_failures("corrupt-transfer", "gave wrong values", sweeps, wrong)
    return [links for links, _ in judged], found


def _doubts_its_hosts(run: Imported, own: list[Blame], traced: set[str]) -> bool:
    """Something failed, for which no host is blamed."""
    failures = [each for each in own if each.severity == "fail"]
    if "library-error" in traced or any(each.conclusive for each in failures):
        return False
    sweep = run.sweep
    return bool(failures or not sweep.finished or sweep.damaged_lines or sweep.below_minimum)


def diagnose(
    runs: list[Imported], hardware: Hardware | None
) -> tuple[list[Links], list[Blame], list[HostVerdict]]:
    """Gives the heat maps of runs of two hosts, the findings and the hosts' verdicts."""
    # Nobody knows which copy printed a row, unless each was started by itself.
    jobs = [run for run in runs if run.sweep.copies == 1 or run.sweep.copies_may_be_meant]
    maps, among_peers = _findings_among_peers(jobs)
    blames = [*independent_copies([run.sweep for run in runs]), *among_peers]
    codes = defaultdict(set)
    for each in among_peers:
        codes[tuple(each.hosts)].add(each.code)
    tested, doubted = set[str](), set[str]()
    for run in jobs:
        hosts = run.summary.hosts
        keys = [tuple(sorted(hosts)), *((host,) for host in hosts)] if len(hosts) > 1 else []
        traced = {code for key in keys for code in codes.get(key, ())}
        explained = {code for cause in traced for code in EXPLAINS[cause]}
        own = [each for each in _own_findings(run, hardware) if each.code not in explained]
        blames += own
        if _doubts_its_hosts(run, own, traced):
            doubted.update(hosts)
        elif run.sweep.finished and run.has_real_times and run.sweep.ranks != 1 and (run.cells or run.links):
            tested.update(hosts)
    blames = merged(blames)
    every_host = dict.fromkeys(host for run in runs for host in run.summary.hosts)
    return maps, blames, host_verdicts(every_host, blames, tested - doubted)
