"""Makes findings, merges them, and turns them into a verdict for each host."""

from collections.abc import Collection, Iterable
from typing import Literal

from ..records import Blame, HostVerdict
from ..results import FINDING_KINDS, exit_code_of_blame

Severity = Literal["info", "warn", "fail"]


def blame(
    code: str, hosts: Iterable[str], conclusive: bool, message: str, severity: Severity | None = None
) -> Blame:
    kind = FINDING_KINDS[code]
    return Blame(
        code=code,
        severity=severity or kind["severity"],
        hosts=sorted(set(hosts)),
        conclusive=conclusive,
        message=message,
        action=kind["action"],
    )


def merged(blames: list[Blame]) -> list[Blame]:
    """Without repeats, or candidates for a kind of fault that has been traced to one of them."""
    traced = {(host, exit_code_of_blame(each)) for each in blames if each.conclusive for host in each.hosts}
    kept: dict[object, Blame] = {}
    for each in blames:
        code = exit_code_of_blame(each)
        if each.conclusive or not code or not any((host, code) in traced for host in each.hosts):
            kept.setdefault(
                (each.code, each.severity, each.conclusive, tuple(each.hosts) or each.message), each
            )
    return sorted(kept.values(), key=lambda each: (each.severity != "fail", not each.conclusive))


def host_verdicts(hosts: Iterable[str], blames: list[Blame], tested: Collection[str]) -> list[HostVerdict]:
    verdicts = {
        name: HostVerdict(name=name, verdict="healthy" if name in tested else "untested", findings=[])
        for name in hosts
    }
    for each in blames:
        for name in each.hosts:
            host = verdicts.setdefault(name, HostVerdict(name=name, verdict="untested"))
            host.findings = list(dict.fromkeys([*host.findings, each.code]))
            if each.severity == "fail" and host.verdict != "bad":
                host.verdict = "bad" if each.conclusive else "suspect"
    return list(verdicts.values())
