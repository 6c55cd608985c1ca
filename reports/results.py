"""A run in memory, its verdict, and the exit codes."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from .records import Blame, HostVerdict, Result, RunFacts

NOT_REAL_TIMES = ("stand-in", "measured on a shared GPU")  # origins

FINDING_KINDS = {
    code: kind
    for name in ("findings", "findings_of_logs")  # the program knows only the first
    for code, kind in json.loads((Path(__file__).parent / f"data/{name}.json").read_bytes()).items()
}

R = TypeVar("R", bound=Result)


class ExitCode(IntEnum):
    PASSED = 0
    WRONG_NUMBERS = 1
    BAD_USAGE = 2
    TOO_SLOW = 3
    BROKEN = 4

    @property
    def verdict(self) -> str:
        return ("pass", "fail", "error", "slow", "error")[self]


def worst_code(codes: list[ExitCode]) -> ExitCode:
    order = (ExitCode.WRONG_NUMBERS, ExitCode.BROKEN, ExitCode.BAD_USAGE, ExitCode.TOO_SLOW)
    return next((code for code in order if code in codes), ExitCode.PASSED)


def exit_code_of(statuses: Collection[str], ending: ExitCode = ExitCode.PASSED) -> ExitCode:
    """Of a run with these results. `ending` is that of a run that ended early."""
    codes = {"fail": ExitCode.WRONG_NUMBERS, "error": ExitCode.BROKEN, "slow": ExitCode.TOO_SLOW}
    if set(statuses) == {"skip"}:
        return ending or ExitCode.BAD_USAGE
    return worst_code([ending, *(code for status, code in codes.items() if status in statuses)])


def exit_code_of_blame(blame: Blame) -> ExitCode:
    """A code of a later release fails as a broken device does."""
    if blame.severity != "fail":
        return ExitCode.PASSED
    return ExitCode(FINDING_KINDS.get(blame.code, {}).get("exit", ExitCode.BROKEN))


class BadInput(Exception):
    """A file that cannot be used. The message names it and the cause."""


@dataclass(frozen=True)
class Run:
    path: Path
    facts: RunFacts
    results: Sequence[Result]
    blames: Sequence[Blame] = ()
    hosts: Sequence[HostVerdict] = ()

    @property
    def title(self) -> str:
        """A suite's files all have one name, so its folder tells more."""
        folder = self.path.absolute().parent.name if self.path.name == "results.json" else ""
        return self.facts.label or folder or self.path.name

    @property
    def origin(self) -> str:
        return self.facts.origin or "origin not recorded"

    @property
    def verdict(self) -> str:
        """The file's own verdict, unless its content contradicts it."""
        stated = self.facts.verdict
        found: set[str] = {result.status for result in self.results}
        found |= {exit_code_of_blame(blame).verdict for blame in self.blames}
        if "fail" in found:
            return "fail"
        if stated not in ("pass", "slow"):
            return stated if stated in ("fail", "error") else "incomplete"
        if "error" in found:
            return "error"
        if not self.facts.completed:
            return "incomplete"
        return "slow" if "slow" in found else stated

    @property
    def exit_code(self) -> ExitCode:
        if self.verdict == "error" and self.facts.exit_code == ExitCode.BAD_USAGE:
            return ExitCode.BAD_USAGE  # it was refused, or ran nothing
        return ExitCode.BROKEN if self.verdict == "incomplete" else exit_code_of([self.verdict])

    def with_status(self, *statuses: str) -> list[Result]:
        return [result for result in self.results if result.status in statuses]

    def of_kind(self, kind: type[R]) -> list[R]:
        return [result for result in self.results if isinstance(result, kind)]

    def measured(self, kind: type[R]) -> list[R]:
        return [result for result in self.of_kind(kind) if result.status not in ("skip", "error")]
