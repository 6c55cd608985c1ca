"""The OSU Micro-Benchmarks. They print no closing line, so a run has finished if it reached its last size."""

import re
from dataclasses import replace
from pathlib import Path

from ..records import TimeStatistics
from .collectives import COLLECTIVES
from .launches import Launch, flag_value, launch_in
from .lines import Line, clean_lines
from .sweep import Cell, Printed, Sweep
from .tables import COUNT, FIGURE, Table

TITLE = re.compile(r"OSU (?P<library>\S+) (?P<test>.+?) Test(?: v(?P<version>\S+))?")
NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter_block": "reduce_scatter",
    "bcast": "broadcast",
    "latency": "p2p_latency",
    "bandwidth": "p2p_bandwidth",
    "bi_directional_bandwidth": "p2p_bidirectional",
    "multiple_bandwidth_message_rate": "p2p_multiple_bandwidth",
}
NO_PART_OF_NAME = re.compile(r"non-blocking |persistent ?| personalized exchange")
DTYPES = {"MPI_CHAR": "int8", "MPI_INT": "int32", "MPI_FLOAT": "fp32", "MPI_DOUBLE": "fp64"}
COLUMN = re.compile(r"Size|Iterations|Validation|Errors|MB/s|Messages/s|\S[^()]{0,40}\([^()]{1,10}\)")
CELLS = {"Size": COUNT, "Iterations": COUNT, "Errors": COUNT, "Validation": "Pass|Fail|passed|failed"}
TIMES = ("Avg Latency(us)", "Pure Comm.(us)", "Latency(us)", "Latency (us)")
BANDWIDTHS = ("Bandwidth (MB/s)", "Bandwidth(MB/s)", "Bi-Bandwidth (MB/s)", "MB/s")
FAIL = re.compile(r"Fail(?![eiu])")
FAILED_VALIDATION = re.compile(rf"DATA VALIDATION ERROR|\d ?{FAIL.pattern}")
FIGURES = {*TIMES, *BANDWIDTHS}
PERCENTILE = re.compile(r"P(\d+) Tail Lat\(us\)")
# What it does without -m and -M.
LAST_SIZE, LAST_SIZE_OF_PAIRS, MEMORY_LIMIT = 1 << 20, 4 << 20, 512 << 20


def _name_of(title: re.Match[str]) -> str:
    test = NO_PART_OF_NAME.sub("", title["test"].lower()).replace("all-to-all", "alltoall")
    one_sided = re.match(r"MPI_([A-Za-z_]+)", title["library"])
    name = "_".join(re.findall(r"[a-z_]+", f"{one_sided[1].lower()} {test}" if one_sided else test))
    collective = NAMES.get(name.removesuffix("_latency"), name.removesuffix("_latency"))
    return collective if collective in COLLECTIVES else NAMES.get(name, name)


def _last_size(sweep: Sweep, launch: Launch | None) -> int:
    arguments = launch.arguments if launch else []
    asked = flag_value(arguments, r"(?:\d*:)?\d{1,19}", "-m", "--message-size")
    name = str(sweep.collective)
    is_of_pairs = name.startswith(("p2p_", "multi_", "put_", "get_"))
    size = int(asked.rpartition(":")[2]) if asked else LAST_SIZE_OF_PAIRS if is_of_pairs else LAST_SIZE
    if not asked and re.match("fetch|compare", name):  # of one element
        return 0
    limit = int(flag_value(arguments, COUNT, "-M", "--mem-limit") or MEMORY_LIMIT)
    return size if is_of_pairs else min(size, limit // ((sweep.sizes_are_parts and sweep.ranks) or 1))


def _statistics(cells: dict[str, str]) -> TimeStatistics:
    """Its least and most are over ranks, so they are not a spread over repeats."""
    seconds = {name: float(f"{cell}e-6") for name, cell in cells.items() if name.endswith("(us)")}
    tails = {match[1]: time for name, time in seconds.items() if (match := PERCENTILE.fullmatch(name))}
    return TimeStatistics(
        fastest_rank_time_s=seconds.get("Min Latency(us)"),
        slowest_rank_time_s=seconds.get("Max Latency(us)"),
        time_p50_s=tails.pop("50", None),
        time_p90_s=tails.pop("90", None),
        time_p95_s=tails.pop("95", None),
        time_p99_s=tails.pop("99", None),
        other_percentiles_s=tails or None,
    )


def _cell(cells: dict[str, str]) -> Cell:
    time, bandwidth = (next((cells[n] for n in names if n in cells), None) for names in (TIMES, BANDWIDTHS))
    cell = Cell(Printed.parse(time, -6), Printed.parse(bandwidth, -3), statistics=_statistics(cells))
    if "Validation" in cells or "Errors" in cells:
        cell.check = float(cells.get("Errors", cells.get("Validation") in ("Fail", "failed")))
    if "Overall(us)" in cells and "Overlap(%)" in cells:
        cell.overall_time_s = float(f"{cells['Overall(us)']}e-6")
        cell.overlap = min(float(f"{cells['Overlap(%)']}e-2"), 1)
    return cell


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sweeps: list[Sweep] = []
        self.table: Table | None = None
        self.launch: Launch | None = None
        self.size_limit: int | None = None
        self.last_size = 0
        self.dtype = "int8"

    def start(self, line: Line, title: re.Match[str]) -> None:
        launch, name, test = self.launch, _name_of(title), title["test"].lower()
        sweep = Sweep(self.path, line.number, "OSU", collective=name, last_line=line.number)
        sweep.call = "persistent" if "persistent" in test else "non-blocking" if "non-" in test else None
        sweep.backend = "cuda" if re.search("CUDA|CCL|ROCM", title["library"]) else "cpu"
        sweep.over_nccl = "CCL" in title["library"]
        sweep.versions = {"osu": title["version"]} if title["version"] else {}
        sweep.sizes_are_parts = name in COLLECTIVES and COLLECTIVES[name].in_parts and "reduce" not in name
        if launch:
            sweep.ranks, sweep.named_hosts = launch.ranks, launch.hosts
        if name in ("p2p_latency", "p2p_bandwidth", "p2p_bidirectional"):
            sweep.ranks = 2
        self.last_size = self.size_limit or _last_size(sweep, launch)
        sweep.unfinished_because = (
            f"short of {self.last_size:,} bytes. If -m asked for less, keep the command above the table"
        )
        self.dtype = "fp32" if "reduce" in name else "int8"  # before it printed the type
        self.sweeps.append(sweep)
        self.table = self.launch = self.size_limit = None

    def start_table(self, line: Line) -> None:
        sweep = self.sweeps[-1]
        if sweep.rows and sweep.rows[-1].dtype == self.dtype:  # so its own title was lost
            sweep.damaged_lines.append(line.number)
            self.table = None
            return
        if sweep.columns:  # of another type
            sweep = replace(sweep, line=line.number, rows=[], damaged_lines=[], notes=[], finished=False)
            self.sweeps.append(sweep)
        sweep.columns, sweep.last_line = COLUMN.findall(line.text), line.number
        self.table = Table.of_cells(sweep, [CELLS.get(name, FIGURE) for name in sweep.columns])

    def read_row(self, table: Table, line: Line) -> None:
        sweep = table.sweep
        if match := table.match(line):
            cells = dict(zip(sweep.columns, match.groups(), strict=True))
            size = int(cells.get("Size", 0))
            table.add(line, size, self.dtype, _cell(cells))
            sweep.finished = "Size" not in cells or 2 * size > self.last_size
        elif "Validation" in sweep.columns and not table.is_closed and FAIL.search(line.whole):
            sweep.failed_checks = 1

    def read_line(self, line: Line) -> None:
        if title := TITLE.match(line.text):
            if re.search("(?i)latency|bandwidth", title["test"]):  # the others have no table
                self.start(line, title)
        elif "osu_" in line.text and (launch := launch_in(line)) and (launch.flags or not self.launch):
            self.launch = launch
        elif limit := re.search(rf"max message size (?:to:|of) ({COUNT})", line.whole):
            self.size_limit = int(limit[1])
        elif not self.sweeps:
            return
        elif dtype := re.search(r"Datatype: (\w+)", line.whole):
            self.dtype = DTYPES.get(dtype[1], dtype[1])
        elif pairs := re.search(r"\[ pairs: (\d{1,6}) \]", line.whole):
            self.sweeps[-1].ranks = 2 * int(pairs[1])
        elif line.text.startswith(("Size", "Avg", "Overall(")) and {*COLUMN.findall(line.text)} & FIGURES:
            self.start_table(line)
        elif self.table:
            self.read_row(self.table, line)
        if self.sweeps and FAILED_VALIDATION.search(line.whole):
            self.sweeps[-1].failed_checks = 1


def read(path: Path, text: str) -> list[Sweep]:
    reader = Reader(path)
    for line in clean_lines(text) if "OSU" in text else ():
        reader.read_line(line)
    return reader.sweeps
