"""ib_write_bw and its relatives. A rule closes their table, and a server and its client may share a log."""

import re
from pathlib import Path

from ..records import TimeStatistics
from .lines import Line, clean_lines
from .sweep import Cell, Printed, Sweep
from .tables import COUNT, FIGURE, Table

TITLE = re.compile(r"(?:RDMA_)?(Write|Read|Send|Atomic)\w*.*?( Bidirectional)? (BW|Latency) Test$")
COLUMN = re.compile(r"bytes|iterations|tps average|\S[^\[\]]{0,40}\[[^\[\]]{1,10}\]")
# Its megabytes have 2^20 bytes.
TO_GBS = {"BW average[Gb/sec]": 1 / 8, "BW average[MB/sec]": 2**20 / 1e9, "BW average[MiB/sec]": 2**20 / 1e9}
LAST_SIZE = 8 << 20  # of -a


def _cell(cells: dict[str, str]) -> Cell:
    for name, factor in TO_GBS.items():
        if bandwidth := Printed.parse(cells.get(name)):
            return Cell(None, bandwidth.times(factor))
    seconds = {name: float(f"{cell}e-6") for name, cell in cells.items()}
    statistics = TimeStatistics(
        time_p50_s=seconds.get("t_typical[usec]"), time_p99_s=seconds.get("99% percentile[usec]")
    )
    return Cell(
        Printed.parse(cells.get("t_avg[usec]", cells.get("t_typical[usec]")), -6), statistics=statistics
    )


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sweeps: list[Sweep] = []
        self.table: Table | None = None
        self.headers_due = 0  # one for each title
        self.rules = 0  # since the last row

    def start(self, line: Line, title: re.Match[str]) -> None:
        if self.headers_due and not self.table:
            self.headers_due += 1
            return
        if (
            self.table
            and self.rules == 1
            and len(set(self.table.sizes)) > 1
            and self.table.sizes[-1] < LAST_SIZE
        ):
            self.table.sweep.finished = False  # that rule opens this run
        kind = "bidirectional" if title[2] else "bandwidth" if title[3] == "BW" else "latency"
        sweep = Sweep(self.path, line.number, "perftest", "cpu", collective=f"rdma_{title[1].lower()}_{kind}")
        sweep.ranks, sweep.last_line = 2, line.number
        self.sweeps.append(sweep)
        self.table, self.headers_due = None, 1

    def read_line(self, sweep: Sweep, line: Line) -> None:
        if re.match(r"bytes #?iterations ", line.text):
            sweep.columns, sweep.last_line = COLUMN.findall(line.text.replace("#", "")), line.number
            cells = [COUNT, COUNT, *[FIGURE] * (len(sweep.columns) - 2)]
            self.table, self.headers_due = Table.of_cells(sweep, cells), max(self.headers_due - 1, 0)
        elif not self.table:
            return
        elif re.fullmatch("-{20,}", line.text):
            self.rules += 1
            if sweep.rows and not sweep.finished and not self.table.is_closed:
                sweep.finished, sweep.last_line = not self.headers_due, line.number
        elif match := self.table.match(line):
            self.table.add(
                line, int(match[1]), "int8", _cell(dict(zip(sweep.columns, match.groups(), strict=True)))
            )
            sweep.finished, self.rules = False, 0


def read(path: Path, text: str) -> list[Sweep]:
    reader = Reader(path)
    for line in clean_lines(text) if re.search(r"(?:BW|Latency)\s+Test", text) else ():
        if title := TITLE.match(line.text):
            reader.start(line, title)
        elif reader.sweeps:
            reader.read_line(reader.sweeps[-1], line)
    return reader.sweeps
