"""DeepSpeed's communication benchmark. It prints no closing line: a table has one row, or those of a scan."""

import re
from pathlib import Path

from .lines import clean_lines
from .sweep import Cell, Printed, Sweep
from .tables import FIGURE, Table

TITLE = re.compile(r"-+ Performance of (\w+) on (\d{1,7}) devices")
NAMES = {"all_to_all": "alltoall", "pt2pt": "p2p_bandwidth"}
ROW = re.compile(rf"[\d.]+(?: ?[KMGT]?B)? (\d{{1,15}})x(\d) ({FIGURE})(?: (us|ms))? {FIGURE} ({FIGURE})")
STARTS_AS_ROW = re.compile(r"[\d.]+(?: ?[KMGT]?B\b| \d|$)")
DTYPES = {"1": "int8", "2": "fp16", "4": "fp32", "8": "fp64"}  # it prints only the width
USUAL_MAXSIZE = 24  # a scan has one row less


def read(path: Path, text: str) -> list[Sweep]:
    sweeps: list[Sweep] = []
    table = None
    maxsize, to_bytes, is_scan = USUAL_MAXSIZE, 1 / 8, False
    for line in clean_lines(text) if "Performance" in text else ():
        if flag := re.search(r"--maxsize(?:[ =]|', ')(\d{1,2})", line.whole):
            maxsize = int(flag[1])
        elif title := TITLE.match(line.text):
            name = NAMES.get(title[1], title[1])
            sweep = Sweep(path, line.number, "DeepSpeed", collective=name, over_nccl=True)
            sweep.ranks, sweep.last_line, sweep.sizes_are_parts = (
                int(title[2]),
                line.number,
                name == "all_gather",
            )
            sweep.unfinished_because = "short of a whole scan. If --maxsize asked for less, keep the command"
            sweeps.append(sweep)
            table = Table(sweep, ROW, STARTS_AS_ROW)
        elif not table:
            continue
        elif unit := re.search(r"BusBW \((G[bB]ps)\)", line.text):
            table.sweep.columns, to_bytes = ["BusBW"], 1 / 8 if unit[1] == "Gbps" else 1
        elif "Ran out of GPU memory. Exiting comm op" in line.text:  # so a scan ends
            table.sweep.finished, table.sweep.last_line = bool(table.sweep.rows), line.number
        elif row := table.match(line):
            sweep, busbw = table.sweep, Printed.parse(row[5])
            time = Printed.parse(row[3], -3 if row[4] == "ms" else -6)
            cell = Cell(time, busbw=busbw.times(to_bytes) if busbw and sweep.columns else None)
            is_scan = is_scan if sweep.rows else int(row[1]) == 2 * (sweep.ranks or 0)
            in_place = sweep.collective in ("all_reduce", "broadcast")
            table.add(line, int(row[1]) * int(row[2]), DTYPES.get(row[2], "int8"), cell, in_place)
            sweep.finished = not is_scan or len(sweep.rows) >= maxsize - 1
    return sweeps
