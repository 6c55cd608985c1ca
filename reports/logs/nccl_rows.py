"""One row of nccl-tests' table, in any of its layouts.

A row is size, count, type, perhaps an operation, perhaps a root, and then a block of time, algbw, busbw and
check for each placement. Cells may be blank, so they are told apart by what they hold, not by position.
"""

import math
import re
from dataclasses import dataclass, field

from ..records import TimeStatistics
from .lines import NUMBER
from .sweep import Cell, Printed, Row, Sweep, is_possible, value_of

DTYPES = {
    "char": "int8",
    "int": "int32",
    "half": "fp16",
    "float": "fp32",
    "double": "fp64",
    "bfloat16": "bf16",
    "fp8_e4m3": "f8e4m3",
    "fp8_e5m2": "f8e5m2",
    **{name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64", "f8e4m3", "f8e5m2")},
}
OPERATIONS = ("sum", "prod", "max", "min", "avg", "mulsum", "none")
ROW_START = re.compile(rf"(\d{{1,19}}) (\d{{1,19}}) ({'|'.join(DTYPES)})\b")
CELL = re.compile(rf"{NUMBER}|N/A")
TOUCHED_CELL = re.compile(r"^(?:\d+(?:\.\d+)?|N/A)(?=\.?(?:\[|$))")
ROW_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")  # -S
RANK_LABEL = re.compile(r"\d+:|\[\d+\]")  # srun's or MPICH's, between two pieces of a row
BLOCK, BLOCK_WITH_ITERATIONS = 4, 8


def iteration_statistics(least_us: object, most_us: object, p99_us: object, cv: object) -> TimeStatistics:
    least, most, p99 = (value_of(Printed.parse(time, -6)) for time in (least_us, most_us, p99_us))
    variation = value_of(Printed.parse(cv, -2))
    return TimeStatistics(time_min_s=least, time_max_s=most, time_p99_s=p99, time_cv=variation)


def parse_check(text: str | float | None) -> float | None:
    """A check that came out as NaN did not pass."""
    if text is None or text == "N/A":
        return None
    return abs(float(text)) if math.isfinite(float(text)) else math.inf


@dataclass
class OpenRow:
    """Other output can land between a row's pieces, so a row may take several lines."""

    line: int
    size: int
    count: int
    dtype: str
    op: str | None = None
    cells: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        for word in (ROW_TIMESTAMP.sub("", text) if ":" in text else text).split():
            if word in OPERATIONS and not self.cells:
                self.op = word
            elif CELL.fullmatch(word):
                self.cells.append(word)
            elif not RANK_LABEL.fullmatch(word):
                # If that was only the start of a number, its rest will make one cell too many.
                self.cells += TOUCHED_CELL.findall(word)
                return

    def _shape(self, columns: list[str]) -> tuple[bool, int, int]:
        """Whether there is a root, the number of blocks, and their width."""
        if columns:
            width = BLOCK_WITH_ITERATIONS if "i_min" in columns else BLOCK
            return "root" in columns, columns.count("algbw"), width
        has_root = self.cells[:1] == ["-1"] or len(self.cells) % 2 == 1
        return has_root, 2, BLOCK_WITH_ITERATIONS if len(self.cells) > 2 * BLOCK + 1 else BLOCK

    def cells_lacking(self, columns: list[str]) -> int:
        has_root, blocks, width = self._shape(columns)
        return has_root + blocks * width - len(self.cells)

    def close(self, sweep: Sweep, only_in_place: bool) -> None:
        """Adds the row's whole blocks to the sweep."""
        lacking = self.cells_lacking(sweep.columns)
        has_root, _, width = self._shape(sweep.columns)
        root, cells = (self.cells[:1], self.cells[1:]) if has_root else ([], self.cells)
        # In a row that was cut, the last cell may be the start of a longer number.
        whole = len(cells) // width if lacking == 0 else (len(cells) - 1) // width
        blocks = [cells[start : start + width] for start in range(0, whole * width, width)]
        impossible = any(cell.startswith("-") for block in blocks for cell in block[:3])
        figures = [float(cell) for block in blocks for cell in block[:3] + block[4:] if cell != "N/A"]
        impossible |= len(blocks) > 2 or not all(map(is_possible, figures))
        if lacking < 0 or impossible or not all(re.fullmatch(r"-?\d+", cell) for cell in root):
            sweep.damaged_lines.append(self.line)
            return
        if lacking > 0:
            sweep.damaged_lines.append(self.line)
        if not blocks:
            return
        if not sweep.columns and any(re.fullmatch(r"0e\+00|\de-\d+", block[3]) for block in blocks):
            sweep.checks_are_deviations = True
        unit = self._power_of_time(sweep.columns, blocks[0])
        placed: list[Cell | None] = [None] * (only_in_place and len(blocks) == 1)
        placed += [
            Cell(
                Printed.parse(time, unit),
                Printed.parse(algbw),
                Printed.parse(busbw),
                parse_check(check),
                iteration_statistics(*iterations) if iterations else None,
            )
            for time, algbw, busbw, check, *iterations in blocks
        ]
        dtype = DTYPES[self.dtype]
        sweep.rows.append(Row(self.size, self.count, dtype, self.op, int(root[0]) if root else None, *placed))

    def _power_of_time(self, columns: list[str], block: list[str]) -> int:
        """Version 1 printed milliseconds. Without a header, size over algbw tells."""
        if columns:
            return -3 if columns[0] == "bytes" else -6
        time, algbw = Printed.parse(block[0]), Printed.parse(block[1])
        if not (time and algbw and algbw.value):
            return -6
        return -3 if self.size / algbw.value / 1e3 > 300 * (time.value + time.half_ulp) else -6
