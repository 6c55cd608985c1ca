"""all_reduce_bench.py of stas00/ml-engineering. It prints its table at its end, or when it is interrupted."""

import re
from pathlib import Path

from .lines import clean_lines
from .sweep import Cell, Printed, Sweep
from .tables import FIGURE, Table

SIZE = r"(?P<size>\d{1,15}(?:\.\d{1,9})?) ?(?P<unit>[KMGT]?)i?B"
TITLE = re.compile(r"The (?:average|\S+ payload) bandwidth of all_reduce .*?(\d{1,7}) ranks")
ROW = re.compile(rf"\| ?(?:{SIZE} ?\| ?)?(?P<busbw>{FIGURE}) ?GBps ?\| ?(?P<algbw>{FIGURE}) ?GBps ?\|")
HEADER = re.compile(r"\| ?payload ?\| ?busbw ?\| ?algbw ?\|")
STARTS_AS_ROW = re.compile(r"\| ?(?:\d|$)|.*GBps ?\|")
OLD_FIGURE = re.compile(rf"(algbw|busbw): ({FIGURE}) GBps")  # when it ran one size
GPU = re.compile(r"DeviceProperties\(name='([^']+)'")
FIRST_SIZE, LAST_SIZE = 32 << 10, 16 << 30  # unless it is told otherwise


def _bytes(match: re.Match[str], base: int = 1024) -> int:
    return int(float(match["size"]) * base ** " KMGT".index(match["unit"] or " "))


def read(path: Path, text: str) -> list[Sweep]:
    sweeps: list[Sweep] = []
    table = payload = algbw = None
    gpu = ""
    for line in clean_lines(text) if "GBps" in text or "trials" in text else ():
        if device := GPU.search(line.whole):
            gpu = device[1]
        elif (title := TITLE.match(line.text)) or (HEADER.match(line.text) and (not table or table.sizes)):
            sweep = Sweep(path, line.number, "all_reduce_bench.py", collective="all_reduce", over_nccl=True)
            sweep.ranks, sweep.last_line = int(title[1]) if title else None, line.number
            sweep.named_gpu = gpu
            sweeps.append(sweep)
            table, payload, algbw = Table(sweep, ROW, STARTS_AS_ROW), re.search(SIZE, line.text), None
        elif not table:
            continue
        elif "generate plot" in line.text:  # it cannot, which is no failure of the run
            table.sweep.last_line = line.number
        elif "Elapsed time:" in line.whole:
            table.sweep.finished = bool(table.sizes)
        elif payload and (figure := OLD_FIGURE.search(line.whole)):
            if figure[1] == "busbw" and algbw:
                table.add(
                    line, _bytes(payload, 1000), "fp32", Cell(None, algbw, Printed.parse(figure[2])), True
                )
            algbw = Printed.parse(figure[2]) if figure[1] == "algbw" else None
        elif row := table.match(line):
            cell = Cell(None, Printed.parse(row["algbw"]), Printed.parse(row["busbw"]))
            if size := row if row["size"] else payload:
                table.add(line, _bytes(size), "fp32", cell, in_place=True)
            else:
                table.sweep.damaged_lines.append(line.number)
    for sweep in sweeps:
        if sweep.rows and (sweep.rows[0].size != FIRST_SIZE or sweep.rows[-1].size >= LAST_SIZE):
            sweep.finished = True
    return sweeps
