"""Finds the runs of nccl-tests in a log, among whatever else was written there."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import islice
from pathlib import Path

from ..records import LoggedDevice
from ..results import NOT_REAL_TIMES, BadInput
from .collectives import collective_of_program
from .launches import Launch, launch_in
from .lines import NUMBER, Line, clean_lines
from .nccl_rows import DTYPES, OPERATIONS, ROW_START, OpenRow
from .sweep import MOST_ROWS, Sweep

SIGNS = ("nThread", "nccl-tests", "busbw", "Using devices", "Out of bounds", " failure ", *DTYPES)
VERSION = re.compile(r"([nr]ccl)-tests:? [vV]ersion ([^\s-]+)(?:.*[nr]ccl-library=(\d{1,9}))?")
OLD_RCCL_TESTS = re.compile(r"rccl-tests: Version (\S+)")  # which follows the settings
OWN_TABLE = re.compile(r"shardbench (\S+), in the format of nccl-tests \(([^()]*)\)")
PROGRAM = re.compile(r"Collective test (starting|concluded): (\S+)")
GPUS_OF_A_PROCESS = re.compile(r"nThread (\d{1,9}) nGpus (\d{1,9})")
SETTINGS = {
    "warmup": r"warmup iters: (\d{1,19})",
    "iters": r"(?<!warmup )(?<!agg )iters: (\d{1,19})",
    "agg_iters": r"agg iters: (\d{1,19})",
    "validation": r"validation: (\d{1,19})",
    "graph": r"graph: (\d{1,19})",
}
DEVICE = re.compile(
    r"(?:Rank (?P<rank>\d{1,9})(?: Group (?P<group>-?\d{1,9}))?(?: Pid \d+)?"
    r"(?: on (?P<host>.+?))? (?:uses )?device"
    r"|Device (?P<old_rank>\d{1,9}) ->) (?P<index>\d{1,9}) \[(?P<pci>[^\]]*)\] ?(?P<name>.*)"
)
HEADER = re.compile(r"(?:size count|bytes N) type .*algbw busbw")
OUT_OF_BOUNDS = re.compile(r"Out of bounds values ?: ?(\d+) ?(\w*)")
AVERAGE = re.compile(rf"Avg bus bandwidth ?: ?({NUMBER}) ?(\w*)")
LIBRARY = re.compile(r"([NR]CCL) version (?:: )?(\d+\.\d+\.\d+)")
RANK_SOURCE = re.compile(r"[\[ ]*(?:[^,]*,|rank)?(\d{1,9})[\]:]*")  # as opposed to a host's name
FAILURE = re.compile(r"Test (?:NCCL failure|CUDA failure|timeout|failure) ?.*|Invalid number of GPUs.*")
HOST_OF_FAILURE = re.compile(r"(?:^| )([A-Za-z][^ ]{0,200}: )Test ")
# What follows the host's name in a message of NCCL or of nccl-tests.
AFTER_HOST = re.compile(r":\d+:\d+ \[-?\d+\] |: Test (?:NCCL |CUDA |timeout)")
CELL_BEFORE_HOST = re.compile(rf"({NUMBER}|N/A|{'|'.join(OPERATIONS)})\.?[A-Za-z\[]")

BURIED_ROW = re.compile(rf"(?<![\w.]){ROW_START.pattern}(?= (?:[a-z]+ )?-?\d)")
PART_OF_A_ROW = re.compile(r"^\d{1,19}(?: \d{1,19}\b|$)|(?<![\w.])[\d.]+ \d+\.\d\d \d+\.\d\d (?:\d|N/A)")


class Part(IntEnum):
    """Of a run's output, in order. To step back is to start another run."""

    VERSION = auto()
    PROGRAM = auto()
    SETTINGS = auto()
    DEVICE_HEADING = auto()
    DEVICES = auto()
    HEADER = auto()
    ROWS = auto()
    BOUNDS = auto()
    AVERAGE = auto()


def nccl_version(code: int) -> str:
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


@dataclass
class OpenSweep:
    sweep: Sweep
    part: Part
    source: str
    row: OpenRow | None = None
    only_in_place: bool = False
    gpus_of_a_process: int = 0
    launch: Launch | None = None
    entries: set[object] = field(default_factory=set)  # its ranks and its kinds of row

    def close_row(self) -> None:
        if self.row:
            self.row.close(self.sweep, self.only_in_place)
        self.row = None

    def takes(self, part: Part, entry: object) -> bool:
        return self.part < part or (self.part == part and entry is not None and entry not in self.entries)


class Reader:
    """A build without MPI runs as copies. Their lines are told apart by their source, or else dealt out."""

    def __init__(self, path: Path, deals_out: bool = False) -> None:
        self.path = path
        self.runs: list[OpenSweep] = []
        self.by_source: dict[str, OpenSweep] = {}
        self.rows = 0
        self.launch: Launch | None = None
        self.only_in_place = False
        self.deals_out = deals_out
        self.turns: Counter[tuple[Part, object]] = Counter()
        self.since_start: Counter[tuple[str, Part]] = Counter()
        self.unclosed: Counter[str] = Counter()
        self.is_mixed = False

    def current(self, line: Line) -> OpenSweep | None:
        return self.by_source.get(line.source) or (self.runs[-1] if self.runs else None)

    def start(self, line: Line, part: Part) -> OpenSweep:
        self.count_entry()
        sweep = Sweep(self.path, line.number, "nccl-tests", over_nccl=True, last_line=line.number)
        run = OpenSweep(sweep, part, line.source, launch=self.launch)
        self.launch = None
        self.runs.append(run)
        self.by_source[line.source] = run
        return run

    def notice_mixing(self, line: Line, part: Part, entry: object) -> None:
        """A line that a run prints once comes twice with no start between, while two runs are open."""
        if part == Part.SETTINGS:
            self.unclosed[line.source] += 1
            for each in Part:
                self.since_start[line.source, each] = 0
        elif part > Part.SETTINGS and not entry:
            self.since_start[line.source, part] += 1
            self.is_mixed |= self.since_start[line.source, part] > 1 and self.unclosed[line.source] > 1

    def next_in_turn(self, part: Part, entry: object) -> OpenSweep | None:
        """The oldest run that lacks such a line. One that is passed over never will again."""
        for key in (part, "any"), (part, entry):
            turn = max(self.turns[key], self.turns[part, "any"])
            while turn < len(self.runs) and not self.runs[turn].takes(*key):
                turn += 1
            self.turns[key] = turn
        return self.runs[turn] if turn < len(self.runs) else None

    def count_entry(self) -> None:
        self.rows += 1
        if self.rows > MOST_ROWS:
            raise BadInput(f"{self.path} has more than the limit of {MOST_ROWS:,} rows")

    def enter(self, line: Line, part: Part, entry: object = None) -> OpenSweep:
        """`entry` tells the lines of a part that has many: a device's rank, or the start of a row."""
        self.notice_mixing(line, part, entry)
        run = self.by_source.get(line.source) if part <= Part.SETTINGS else self.current(line)
        if self.deals_out and (other := self.next_in_turn(part, entry)):
            run = self.by_source[line.source] = other
        if run is None or part < run.part or (part == run.part and entry is None):
            run = self.start(line, part)
        run.close_row()
        run.part, run.sweep.last_line = part, line.number
        if self.deals_out:
            run.entries.add(entry)
        return run

    def before_message(self, line: Line) -> str:
        """The text up to another writer's message, whose host name may be glued to a row's last cell."""
        message = AFTER_HOST.search(line.text) if ":" in line.text else None
        if not message:
            return line.text.partition("NCCL version")[0]
        text = line.text[: message.start()]
        run = self.current(line)
        if run is None or not (run.row or ROW_START.match(text)):
            return ""
        hosts = {device.host for device in run.sweep.devices if text.endswith(device.host)} - {""}
        if hosts:
            return text.removesuffix(max(hosts, key=len))
        start, _, last = text.rpartition(" ")
        cell = CELL_BEFORE_HOST.match(last)
        return f"{start} {cell[1]}" if cell else start

    def read_row(self, line: Line) -> None:
        text = self.before_message(line)
        start = ROW_START.match(text)
        run = self.current(line)
        if not start and (start := BURIED_ROW.search(line.text)):
            if run is None or not AFTER_HOST.search(line.text, 0, start.start()):
                return self.note_damage(line)
            text = line.text  # after a message of NCCL's that lacks its line end
        if start:
            self.count_entry()
            size, count = int(start[1]), int(start[2])
            follows_a_message = (
                run and run.sweep.last_line < line.number - 1 and "#wrong" in run.sweep.columns
            )
            if run and follows_a_message and count and size % count and run.sweep.collective != "alltoallv":
                return self.note_damage(line)  # which has split its size
            run = self.enter(line, Part.ROWS, tuple(text[start.start() :].split()[:4]))
            run.row = OpenRow(line.number, size, count, start[3])
            run.row.add(text[start.end() :])
        elif run and run.row and run.row.cells_lacking(run.sweep.columns) > 0:
            run.row.add(text)
        elif PART_OF_A_ROW.search(text):
            self.note_damage(line)

    def note_damage(self, line: Line) -> None:
        if (run := self.current(line)) and run.part in (Part.HEADER, Part.ROWS):
            run.sweep.damaged_lines.append(line.number)

    def read_preamble(self, line: Line) -> bool:
        text = line.text
        if (match := OLD_RCCL_TESTS.search(line.whole)) and (run := self.current(line)):
            run.sweep.tool, run.sweep.versions["rccl-tests"] = "rccl-tests", match[1]
        elif match := VERSION.match(text):
            sweep = self.enter(line, Part.VERSION).sweep
            sweep.tool = f"{match[1]}-tests"
            sweep.versions[sweep.tool] = match[2]
            if match[3]:
                sweep.versions[match[1]] = nccl_version(int(match[3]))
        elif match := OWN_TABLE.match(text):
            sweep = self.enter(line, Part.VERSION).sweep
            sweep.versions["shardbench"] = match[1]
            sweep.backend = "cpu" if match[2] == "measured on cpu" else "cuda"
            if match[2] in NOT_REAL_TIMES:
                sweep.origin = match[2]
        elif match := PROGRAM.match(text):
            run = self.enter(line, Part.PROGRAM) if match[1] == "starting" else self.current(line)
            if run and not run.sweep.collective:
                run.sweep.collective = collective_of_program(match[2])
        elif text.startswith("nThread"):
            found = {name: re.search(pattern, text) for name, pattern in SETTINGS.items()}
            settings = {name: int(value[1]) for name, value in found.items() if value}
            run = self.enter(line, Part.SETTINGS)
            run.sweep.settings = settings
            if match := GPUS_OF_A_PROCESS.match(text):
                run.gpus_of_a_process = int(match[1]) * int(match[2])
        elif text.startswith("Using devices"):
            self.enter(line, Part.DEVICE_HEADING)
        elif match := DEVICE.match(text):
            rank = int(match["rank"] or match["old_rank"])
            self.enter(line, Part.DEVICES, rank).sweep.devices.append(
                LoggedDevice(
                    rank=rank,
                    host=match["host"] or "",
                    name=match["name"],
                    index=int(match["index"]),
                    pci=match["pci"],
                    group=int(match["group"] or 0),
                )
            )
        elif text.startswith(("in-place", "out-of-place")):
            self.only_in_place = text == "in-place"
        elif HEADER.match(text):
            run = self.enter(line, Part.HEADER)
            sweep, run.only_in_place = run.sweep, self.only_in_place
            sweep.columns = text.split()
            sweep.checks_are_deviations = "wrong" not in text
            sweep.times_are_cpu_times = "cputime" in sweep.columns
        else:
            return False
        return True

    def read_trailer(self, line: Line) -> bool:
        if match := OUT_OF_BOUNDS.match(line.text):
            sweep = self.enter(line, Part.BOUNDS).sweep
            sweep.failed_checks = int(match[1]) or int(match[2] == "FAILED")
        elif match := AVERAGE.match(line.text):
            sweep = self.enter(line, Part.AVERAGE).sweep
            sweep.reported_average = float(match[1]) if match[1][-1].isdigit() else None
            sweep.below_minimum = match[2].startswith("F")
            sweep.finished = True
            if self.unclosed[line.source] == 1:
                self.unclosed[line.source] = 0
        else:
            return False
        return True

    def read_message(self, line: Line) -> None:
        run = self.current(line)
        if run and (match := LIBRARY.search(line.text)):
            run.sweep.versions.setdefault(match[1].lower(), match[2])
        if "_perf" in line.text and not line.is_comment:
            self.launch = launch_in(line) or self.launch
        failure = FAILURE.search(line.whole)
        if not failure:
            return
        # "Test failure" only passes a failure on, such as that of a finished run's check.
        is_cause = not failure[0].startswith("Test failure")
        if is_cause and (run is None or run.sweep.finished):
            run = self.start(line, Part.HEADER)
        if run and not run.sweep.finished and not run.sweep.failure:
            host = HOST_OF_FAILURE.search(line.whole)
            run.sweep.failure = (host[1] if host else "") + failure[0]

    def read(self, text: str) -> "Reader":
        for line in clean_lines(text):
            if line.text[:1].isdigit() or not (self.read_preamble(line) or self.read_trailer(line)):
                self.read_row(line)
                self.read_message(line)
        for run in self.runs:
            run.close_row()
        return self


def _rank_of(source: str) -> int | None:
    match = RANK_SOURCE.fullmatch(source)
    return int(match[1]) if match else None


def _side_by_side(runs: list[OpenSweep]) -> Iterator[list[OpenSweep]]:
    """Runs that overlap in the file, or that follow each other as the ranks of one launch."""
    group: list[OpenSweep] = []
    end, ranks = 0, set[int | None]()
    has_rank_0 = any(_rank_of(run.source) == 0 for run in runs)  # else the numbers are something else
    for run in runs:
        rank, launch = _rank_of(run.source), group[0].launch if group else None
        is_another_rank = has_rank_0 and rank not in ranks and None not in (rank, *islice(ranks, 1))
        is_alone = not run.launch and len(run.sweep.devices) == run.gpus_of_a_process
        is_launched = launch and is_alone and len(group) < (launch.ranks or 0)
        if run.sweep.line > end and not is_another_rank and not is_launched:
            yield group
            group, ranks = [], set()
        group.append(run)
        ranks.add(rank)
        end = max(end, run.sweep.last_line)
    yield group


def _mark_copies(runs: list[OpenSweep], were_mixed: bool) -> None:
    """Each copy is one process that takes itself for the whole job."""
    started = [run for run in runs if run.sweep.settings and (were_mixed or len(run.sweep.hosts) <= 1)]
    for group in _side_by_side(started):
        are_copies = all(len(run.sweep.hosts) <= 1 for run in group)
        by_host = len({run.source for run in group if _rank_of(run.source) is None}) == len(group)
        for run in group:
            if are_copies:
                run.sweep.copies, run.sweep.copies_may_be_meant = len(group), by_host
            elif len(group) > 1:
                run.sweep.failure = run.sweep.failure or "its lines are mixed with those of another run"


def read(path: Path, text: str) -> list[Sweep]:
    if not any(sign in text for sign in SIGNS):
        return []
    reader = Reader(path).read(text)
    if reader.is_mixed:
        reader = Reader(path, deals_out=True).read(text)
    _mark_copies(reader.runs, reader.deals_out)
    return [run.sweep for run in reader.runs]
