"""Intel's MPI Benchmarks: IMB-MPI1 and IMB-NBC. A table has ended when the next starts, or all do."""

import re
from pathlib import Path

from ..records import TimeStatistics
from .collectives import COLLECTIVES
from .lines import clean_lines
from .sweep import Cell, Printed, Sweep
from .tables import COUNT, FIGURE, Table

BANNER = re.compile(r"Intel ?\(R\) MPI Benchmarks?(?: Suite)? V?(\d[^,]*)")
NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "bcast": "broadcast",
    "reduce_scatter_block": "reduce_scatter",
    "pingpong": "p2p_latency",
}
DTYPES = {"BYTE": "int8", "CHAR": "int8", "INT": "int32", "FLOAT": "fp32", "DOUBLE": "fp64"}
DTYPE = re.compile(r"MPI_Datatype( for reductions)? ?: MPI_(\w+)")
COUNTS = ("bytes", "repetitions", "Msg/sec")
TIMES = ("t_avg[usec]", "t_pure[usec]", "t[usec]")


def _sweep(path: Path, number: int, test: str) -> Sweep:
    name = test.lower().removesuffix("_pure")
    sweep = Sweep(path, number, "IMB", "cpu", last_line=number)
    if name.startswith("i") and NAMES.get(name[1:], name[1:]) in COLLECTIVES:
        name, sweep.call = name[1:], "non-blocking"
    sweep.collective = NAMES.get(name, name)
    in_parts = sweep.collective in COLLECTIVES and COLLECTIVES[sweep.collective].in_parts
    sweep.sizes_are_parts = in_parts and name != "reduce_scatter"
    return sweep


def _cell(cells: dict[str, str]) -> Cell:
    seconds = {name: float(f"{cell}e-6") for name, cell in cells.items() if name.endswith("[usec]")}
    cell = Cell(Printed.parse(next((cells[name] for name in TIMES if name in cells), None), -6))
    if not cell.time:
        cell.algbw = Printed.parse(cells.get("Mbytes/sec"), -3)
    cell.statistics = TimeStatistics(
        fastest_rank_time_s=seconds.get("t_min[usec]"), slowest_rank_time_s=seconds.get("t_max[usec]")
    )
    cell.check = float(cells["defects"]) if "defects" in cells else None
    if "overlap[%]" in cells:
        cell.overall_time_s = seconds.get("t_ovrl[usec]")
        cell.overlap = min(float(f"{cells['overlap[%]']}e-2"), 1)
    return cell


def read(path: Path, text: str) -> list[Sweep]:
    sweeps: list[Sweep] = []
    sweep = table = None
    versions: dict[str, str] = {}
    dtypes = {False: "int8", True: "fp32"}  # by whether it reduces
    is_imb = "Benchmark" in text and ("Intel" in text or "repetitions" in text)
    for line in clean_lines(text) if is_imb else ():
        if banner := BANNER.match(line.text):
            versions, table = {"imb": banner[1]}, None
            sweeps.append(sweep := Sweep(path, line.number, "IMB", "cpu", last_line=line.number))
        elif title := re.fullmatch(r"Benchmarking ([\w-]+)", line.text):
            start = sweeps.pop().line if sweep and not sweep.collective else line.number  # of the banner
            if sweep and table:
                sweep.finished = bool(sweep.rows)
            sweeps.append(sweep := _sweep(path, start, title[1]))
            sweep.versions, sweep.last_line, table = versions, line.number, None
        elif dtype := DTYPE.match(line.text):
            dtypes[bool(dtype[1])] = DTYPES.get(dtype[2], dtype[2].lower())
        elif sweep is None:
            continue
        elif ranks := re.match(r"#?processes = (\d{1,7})|\( \d+ groups of (\d{1,7}) ", line.text):
            sweep.ranks = int(ranks[1] or ranks[2])
        elif line.text.startswith(("bytes #repetitions", "bytes repetitions", "repetitions ")):
            if table or not sweep.collective:  # its title was lost
                sweep.damaged_lines.append(line.number)
                table = None
                continue
            sweep.columns = line.text.replace("#", "").split()
            table = Table.of_cells(sweep, [COUNT if name in COUNTS else FIGURE for name in sweep.columns])
        elif "All processes entering MPI_Finalize" in line.text:
            sweep.finished, sweep.last_line = bool(sweep.rows), line.number
            sweep = table = None
        elif re.search(r"Error \w+, ?size|ERROR: .*(?:defect|fault)|BENCHMARK INVALID", line.whole):
            sweep.failed_checks = 1
        elif table and (match := table.match(line)):
            cells = dict(zip(sweep.columns, match.groups(), strict=True))
            table.add(
                line, int(cells.get("bytes", 0)), dtypes["reduce" in str(sweep.collective)], _cell(cells)
            )
        elif table and (given_up := re.match(r"\d+ (time-out|out-of-mem|int-overflow)", line.text)):
            sweep.failure = sweep.failure or f"line {line.number} says '{given_up[1]}'"
    return sweeps
