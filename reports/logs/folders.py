"""Many logs together: which files of a folder count, and what their names tell."""

import os
import re
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

from ..outputs import Kind, is_of_kind
from ..results import BadInput
from ..units import listed
from .job_failures import TALK_OF_FAILURE
from .sweep import Sweep

NO_LOGS = re.compile(r"(?i)\.(?:png|jpe?g|svg|pdf|html|xml|xlsx|csv|tsv|md|sh|sbatch|py|toml|ya?ml)")
LINE_OF_HOSTS = re.compile(r"\s*(?:[\w.\[\],:-]+(?:\s+(?:\w+=\d+|[\w.-]*\d)){0,2}\s*)?(?:#.*)?")
ADDRESS = r"\d+(?:\.\d+){3}"
HOST = re.compile(rf"[A-Za-z][A-Za-z\d-]*\d|{ADDRESS}")
WORDS = [re.compile(rf"{ADDRESS}|{word}") for word in (r"[^_.,+ ]+", r"[A-Za-z]+-\d+", r"[A-Za-z\d]+")]
HEAD = 1 << 16  # characters, by which a file without a run is judged


class NoRun(BadInput):
    """A file in which nothing ran."""

    def __init__(self, message: str, is_harmless: bool = False, is_ominous: bool = False) -> None:
        super().__init__(message)
        self.is_harmless = is_harmless  # as a list of hosts or a script is
        self.is_ominous = is_ominous  # it is empty, or talks of failure

    @staticmethod
    def of_text(message: str, text: str) -> "NoRun":
        if text.startswith("#!"):
            return NoRun(message, is_harmless=True)
        if TALK_OF_FAILURE.search(text, 0, HEAD):
            return NoRun(message, is_ominous=True)
        return NoRun(message, all(LINE_OF_HOSTS.fullmatch(line[:500]) for line in text[:HEAD].splitlines()))


def logs_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}")

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(
        path
        for path in paths
        if (os.path.isfile(path) or not os.path.exists(path))  # a link to nowhere will be refused
        and not NO_LOGS.fullmatch(path.suffix)
        and not is_of_kind(path, Kind.RESULTS)
    )


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _words(name: str, pattern: re.Pattern[str] = WORDS[0]) -> list[str]:
    return pattern.findall(re.sub("-(?:to|vs)-", "_", name))


def _pair_in_name(path: Path) -> list[str]:
    """Two words that differ only in their digits, as in node01_node02.log or node01_node02/out.log."""
    for name, pattern in product((path.name, path.parent.name), WORDS):
        by_shape = defaultdict(list)
        for word in filter(HOST.fullmatch, dict.fromkeys(_words(name, pattern))):
            by_shape[_shape(word)].append(word)
        if pairs := [words for words in by_shape.values() if len(words) == 2]:
            return pairs[-1]
    return []


def _pairs_in_names(paths: set[Path]) -> dict[Path, list[str]]:
    """Or the two places in which the names differ, if some word is found in both."""
    words = {path: _words(path.name) for path in paths}
    places = [set(column) for column in zip(*words.values(), strict=False)]
    varying = [place for place, found in enumerate(places) if len(found) > 1]
    if len(varying) == 2 and any(word[0].isalpha() for word in places[varying[0]] & places[varying[1]]):
        pairs = {path: [own[place] for place in varying] for path, own in words.items()}
        if all(one != other for one, other in pairs.values()):  # unlike host_host and host_device
            return pairs
    return {path: _pair_in_name(path) for path in paths}


def as_one_campaign(sweeps: list[Sweep], without_run: dict[Path, NoRun]) -> list[Sweep]:
    """A file without a run is of a job that never started, if it is named like the logs."""
    logs = {sweep.path for sweep in sweeps if sweep.rows or sweep.matrix_gbs}
    endings, shapes = {path.suffix for path in logs}, {_shape(path.name) for path in logs}
    left_out = []
    for path, refusal in without_run.items():
        if _shape(path.name) in shapes or (refusal.is_ominous and path.suffix in endings):
            failure = "its log holds no output of a benchmark"
            sweeps.append(Sweep(path, 1, "a job", sweeps[0].backend, failure=failure))
        elif not refusal.is_harmless and path.suffix in endings:
            left_out.append(path.name)
    if left_out:
        sweeps[0].notes.append(f"beside it, {listed(left_out, 3)} held no run, and counted for nothing")
    if len(logs) > 1:
        nameless = [each for each in sweeps if not (each.devices or each.named_hosts or each.hosts[1:])]
        pairs = _pairs_in_names({sweep.path for sweep in nameless})
        for sweep in nameless:
            sweep.named_hosts = pairs[sweep.path]
        tests = Counter(
            test for test, _ in {(s.collective, s.path) for s in nameless if s.ranks == 2 and not s.hosts}
        )
        if (most := max(tests.values(), default=0)) > 2:
            sweeps[0].notes.append(
                f"{most:,} logs of two ranks name no hosts, so they were not set against each other. "
                "Name them like node01_node02.log"
            )
    return sweeps
