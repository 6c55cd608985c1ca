"""nvbandwidth: its matrices between GPUs, and its copies from the host. Every test must have ended."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..records import LoggedDevice
from .lines import Line, clean_lines
from .sweep import Sweep
from .tables import ANY_TITLE, FIGURE, STARTS_AS_ROW

RUNNING = re.compile(r"Running (\w+_(?:ce|sm|copy|tma))\.")
DEVICE = re.compile(r"(?:Process (\d{1,6}) \((\S+)\): d|D)evice (\d{1,6}): (.+?)(?: \(([\da-fA-F:.]+)\))?$")
HEADING = re.compile(r"GPU\(column\).*\((?:GB/s|ns)\)")
ROW = re.compile(rf"\d{{1,6}}(?: (?:{FIGURE}|N/A))+$")
SUM = re.compile(r"(?:SUM|&&&& PERF) (\w+) \d")
CLOSING_NOTE = re.compile(r"reported\s+results\s+may")
FIRST_OF_ALL = [
    "host_to_device_memcpy_ce",
    "device_to_host_memcpy_ce",
    "host_to_device_bidirectional_memcpy_ce",
]


@dataclass
class Test:
    sweep: Sweep
    devices: dict[int, LoggedDevice]
    heading: str = ""
    width: int = 0
    is_closed: bool = False  # by another tool
    rows: list[list[float | None]] = field(default_factory=list)

    @property
    def is_between_gpus(self) -> bool:
        name = str(self.sweep.collective)
        return "device_to_device" in name and "latency" not in name

    def read(self, line: Line) -> None:
        sweep, words = self.sweep, line.text.split()
        if HEADING.search(line.text):  # of both directions, the total comes last
            self.heading, self.width, self.rows, sweep.finished = line.text, 0, [], False
        elif total := SUM.match(line.text):
            sweep.finished = True
            is_whole = len(self.rows) == self.width if self.is_between_gpus else True
            if not (self.rows and is_whole and total[1].startswith(str(sweep.collective))):
                sweep.damaged_lines.append(line.number)
        elif re.search(r"\bWaiv(?:ed|ing)\b", line.whole):
            sweep.finished |= not self.heading
        elif "ERROR" in line.whole:
            sweep.failure = sweep.failure or f"line {line.number} says 'ERROR'"
        elif not STARTS_AS_ROW.match(line.text) or (sweep.finished and not ROW.match(line.text)):
            return
        elif not self.width and words == [str(index) for index in range(len(words))]:
            self.width = len(words)
        elif ROW.match(line.text) and words[0] == str(len(self.rows)) and len(words) == self.width + 1:
            self.rows.append([None if word == "N/A" else float(word) for word in words[1:]])
            is_whole = line.is_ended or words[-1] == "N/A"
            sweep.finished = is_whole and self.is_between_gpus and len(self.rows) == self.width
        else:
            sweep.damaged_lines.append(line.number)
        sweep.last_line = line.number

    def close(self) -> Sweep:
        sweep = self.sweep
        if self.is_between_gpus and len(self.rows) == self.width:
            sweep.matrix_gbs = [[*row[:own], None, *row[own + 1 :]] for own, row in enumerate(self.rows)]
        elif sweep.collective == FIRST_OF_ALL[0]:
            columns = zip(*self.rows, strict=True)
            sweep.host_to_device_gbs = [max(filter(None, cells), default=None) for cells in columns]
        unlisted = LoggedDevice(rank=0, host=sweep.path.stem, name="", index=0, group=0)
        sweep.devices = [self.devices.get(n) or replace(unlisted, rank=n, index=n) for n in range(self.width)]
        sweep.ranks = self.width or None
        return sweep


def _device(match: re.Match[str], path: Path) -> LoggedDevice:
    """It names no host unless it runs on several, and such logs are often named after theirs."""
    rank, host, index, name, pci = match.groups()
    return LoggedDevice(
        rank=int(rank or index), host=host or path.stem, name=name, index=int(index), pci=pci, group=0
    )


def read(path: Path, text: str) -> list[Sweep]:
    tests: list[Test] = []
    devices: dict[int, LoggedDevice] = {}
    versions: dict[str, str] = {}
    for line in clean_lines(text) if "nvbandwidth" in text or "GPU(column)" in text else ():
        version, running = re.match(r"nvbandwidth Version: (\S+)", line.text), RUNNING.search(line.text)
        if version:
            devices, versions = {}, {"nvbandwidth": version[1]}
        if version or running:
            follows_version = running and tests and not (tests[-1].sweep.collective or tests[-1].width)
            start = tests.pop().sweep.line if follows_version else line.number
            sweep = Sweep(path, start, "nvbandwidth", versions=versions, last_line=line.number)
            sweep.collective = running[1] if running else None
            tests.append(Test(sweep, devices))
        elif match := DEVICE.match(line.text):
            device = _device(match, path)
            devices[device.rank] = device
        elif tests and ANY_TITLE.match(line.text):
            tests[-1].is_closed = True
        elif tests and not tests[-1].is_closed:
            tests[-1].read(line)
    sweeps = [test.close() for test in tests]
    if [sweep.collective for sweep in sweeps[:3]] == FIRST_OF_ALL and not CLOSING_NOTE.search(text):
        sweeps[-1].finished = False  # a run of all tests may have died between two
    kept = [s for s in sweeps if s.matrix_gbs or s.host_to_device_gbs or s.damaged_lines or not s.completed]
    if left_out := len(sweeps) - len(kept):
        kept = kept or sweeps[:1]
        kept[0].notes.append(f"{left_out} tests of other copies or of latency ended, and were left out")
    return kept
