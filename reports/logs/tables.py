"""The rows under one header. A line that starts as a row is read, or reported as damage."""

import re
from dataclasses import dataclass, field

from ..results import BadInput
from .lines import Line
from .sweep import MOST_ROWS, Cell, Row, Sweep

COUNT = r"\d{1,19}"
FIGURE = r"\d{1,15}\.\d{1,12}"
STARTS_AS_ROW = re.compile(r"\d+(?:\.\d+)?(?: (?![A-Za-z]{2})|[^\w .:,-]|$)")
GOES_ON = re.compile(r"[\d.]| [\d.]+(?: |$)")
LAST_CELL_IS_WHOLE = re.compile(r"(?:\.\d{2,}|[^\d.])$")
ANY_TITLE = re.compile(
    r"nThread |OSU .* Test|Benchmarking |.*(?:BW|Latency) Test$"
    r"|-+ Performance of |The .*bandwidth of |nvbandwidth V"
)


@dataclass
class Table:
    sweep: Sweep
    row: re.Pattern[str]
    start: re.Pattern[str] = STARTS_AS_ROW
    ends_in_count: bool = False  # whose digits cannot show that it was cut
    sizes: list[int] = field(default_factory=list)
    foreign_line: int = 0  # since the last row
    is_closed: bool = False

    @staticmethod
    def of_cells(sweep: Sweep, cells: list[str]) -> "Table":
        row = re.compile(" ".join(f"({cell})" for cell in cells))
        return Table(sweep, row, ends_in_count=cells[-1:] == [COUNT])

    def match(self, line: Line) -> re.Match[str] | None:
        """Another writer's message may follow the last cell."""
        self.is_closed |= bool(ANY_TITLE.match(line.text))
        if self.is_closed:
            return None
        if match := self.row.match(line.text):
            rest = line.text[match.end() :]
            is_whole = (
                (line.is_ended and not rest) or self.ends_in_count or LAST_CELL_IS_WHOLE.search(match[0])
            )
            if is_whole and not GOES_ON.match(rest) and not (self.row.groups > 1 and self.row.search(rest)):
                return match
        if match or self._is_damaged_row(line.text):
            self.sweep.damaged_lines.append(line.number)
        self.foreign_line = self.foreign_line or line.number
        return None

    def _is_damaged_row(self, text: str) -> bool:
        if self.sizes and self.sizes[-1] and re.match(rf"{2 * self.sizes[-1]}(?![\d.])(?! more )", text):
            return True
        # After a run's end, figures may be another program's.
        buried = self.row.search(text)
        is_buried = buried and len(buried.groups()) > 1 and buried.end() == len(text)
        return bool(is_buried or (self.start.match(text) and not self.sweep.finished))

    def add(self, line: Line, size: int, dtype: str, cell: Cell, in_place: bool = False) -> None:
        sweep, sizes = self.sweep, self.sizes
        if len(sizes) >= MOST_ROWS:
            raise BadInput(f"{sweep.path} has more than the limit of {MOST_ROWS:,} rows")
        if self.foreign_line and sizes and (size < sizes[-1] or re.match(r"0\d", line.text)):
            sweep.damaged_lines.append(line.number)  # a message has split its size
            return
        if len(sizes) > 2 and 0 < 4 * sizes[-3] == 2 * sizes[-2] == sizes[-1] and size > 2 * sizes[-1]:
            if self.foreign_line:  # which stands where a row should
                sweep.damaged_lines.append(self.foreign_line)
            else:
                sweep.notes.append(f"rows are missing before line {line.number}")
        sizes.append(size)
        cells = (None, cell) if in_place else (cell, None)
        sweep.rows.append(Row(size, None, dtype, None, None, *cells))
        sweep.last_line, self.foreign_line = line.number, 0
