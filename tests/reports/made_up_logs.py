"""Writes logs as nccl-tests and OSU lay them out, for a link of known latency and bandwidth."""

import json
from dataclasses import dataclass

LATENCY_US, ALGBW = 21.5, 93.0
SIZES = [1 << power for power in range(12, 31, 3)]
IN_PARTS = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter", "hypercube")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
SECRET = "hf_not_for_other_eyes"


def microseconds(size):
    return LATENCY_US + size / ALGBW / 1e3


def fitted(value, width):
    """With as many digits as fit."""
    choices = (f"{value:.2f}", f"{value:.1f}", f"{value:.0f}", f"{value:.1e}")
    return next((text for text in choices if len(text) <= width), choices[-1]).rjust(width)


@dataclass
class NcclRun:
    collective: str = "all_reduce"
    ranks: int = 8
    layout: str = "current"  # or "error column" (2.0 to 2.11), or "milliseconds" (version 1)
    named: bool = True
    checked: bool = True
    per_iteration: bool = False
    timestamps: bool = False
    cpu_time: bool = False
    sizes: tuple = tuple(SIZES)
    time_us: object = microseconds
    bad_check: str = ""  # the last row's first check
    hosts: tuple = ()  # else each has four ranks
    gpu: str = "Test GPU 80GB"

    def size_and_count(self, size):
        if self.collective not in IN_PARTS:
            return size, size // 4
        part = size // self.ranks // 16 * 16
        return part * self.ranks, part // 4

    def figures(self, size):
        others = (self.ranks - 1) / self.ranks
        time = self.time_us(size)
        algbw = size / time / 1e3 * (others if self.collective == "hypercube" else 1)
        factor = others if self.collective in IN_PARTS and self.collective != "hypercube" else 1
        return time, algbw, algbw * (2 * others if self.collective == "all_reduce" else factor)

    @property
    def average(self):
        return sum(self.figures(self.size_and_count(size)[0])[2] for size in self.sizes) / len(self.sizes)

    def leading(self):
        """Column names and cells between the type and the first time."""
        op = "sum" if self.collective in REDUCING else ""
        if self.layout == "current":
            op = {"sendrecv": "sum", "hypercube": ""}.get(self.collective, op or "none")
            return [("redop", op), ("root", "0" if self.collective in ROOTED else "-1")]
        name = "op" if self.layout == "milliseconds" else "redop"
        has_op = op or self.collective == "alltoall"
        return [(name, op)] * bool(has_op) + [("root", "0")] * (self.collective in ROOTED)

    @property
    def placements(self):
        return (False,) if (self.layout, self.collective) == ("milliseconds", "broadcast") else (False, True)

    def check(self, size, in_place):
        unchecked = in_place and self.collective in ("alltoall", "sendrecv")
        if not self.checked or (unchecked and self.layout == "current"):
            return "N/A"
        if self.bad_check and size == self.sizes[-1] and not in_place:
            return self.bad_check
        return "0" if self.layout == "current" else "1e+00" if unchecked else "2e-07"

    def row_pieces(self, requested):
        size, count = self.size_and_count(requested)
        time, algbw, busbw = self.figures(size)
        pieces = [f"{size:12}  {count:12}     float" + "".join(f"  {cell:>6}" for _, cell in self.leading())]
        shown = f"{time / 1e3:7.3f}" if self.layout == "milliseconds" else fitted(time, 7)
        for in_place in self.placements:
            block = [fitted(3.25, 7) if self.cpu_time else shown, fitted(algbw, 6), fitted(busbw, 6)]
            block.append(self.check(requested, in_place).rjust(6))
            block += [fitted(x, 7) for x in (time * 0.99, time * 1.02, time * 1.02, 0.7)] * self.per_iteration
            pieces.append("  " + "  ".join(block))
        return pieces + ["  2026-03-04 05:06:07"] * self.timestamps

    def host(self, rank):
        return self.hosts[rank * len(self.hosts) // self.ranks] if self.hosts else f"gpu-{rank // 4 + 1}"

    def preamble(self):
        lines = []
        if self.layout == "current" and self.named:
            lines += ["# nccl-tests version 2.18.1 nccl-headers=22703 nccl-library=22705"]
            lines += [f"# Collective test starting: {self.collective}_perf"]
        settings = f"warmup iters: 3 iters: 25 validation: {int(self.checked)}"
        lines += [
            f"# nThread 1 nGpus 1 minBytes 8 maxBytes 9 step: 8(factor) {settings}",
            "#",
            "# Using devices",
        ]
        group = " Group  0" * (self.layout == "current")
        for rank in range(self.ranks):
            pid = f" Pid {700 + rank:6}" * (self.layout != "milliseconds")
            index = rank % (self.ranks // len(self.hosts) if self.hosts else 4)
            place = f"on {self.host(rank):>10} device {index:2} [0x{index + 16:x}]"
            lines.append(f"#  Rank {rank:2}{group}{pid} {place} {self.gpu}")
        check = {"current": "#wrong", "error column": "error", "milliseconds": "res"}[self.layout]
        block = ["cputime" if self.cpu_time else "time", "algbw", "busbw", check]
        block += ["i_min", "i_max", "i_p99", "i_cv%"] * self.per_iteration
        names = ["bytes", "N"] if self.layout == "milliseconds" else ["size", "count"]
        names += ["type", *(name for name, _ in self.leading()), *block * len(self.placements)]
        header = "#   " + "    ".join(names + ["timestamp"] * self.timestamps)
        return [*lines, "#", "#" + " " * 50 + "out-of-place" + " " * 20 + "in-place", header]

    def trailer(self):
        sign = "" if self.layout == "milliseconds" else "#"
        lines = [f"{sign} Out of bounds values : {'8 FAILED' if self.bad_check else '0 OK'}"]
        lines += [f"{sign} Avg bus bandwidth    : {self.average:g} ", "#"]
        named = self.layout == "current" and self.named
        return lines + [f"# Collective test concluded: {self.collective}_perf"] * named

    def text(self, between_pieces=""):
        rows = [between_pieces.join(self.row_pieces(size)) for size in self.sizes]
        return "\n".join([*self.preamble(), *rows, *self.trailer()]) + "\n"

    def json(self, gpus_per_process=1, misspelt=False):
        def block(requested, in_place):
            time, algbw, busbw = self.figures(self.size_and_count(requested)[0])
            check = self.check(requested, in_place)
            nwrong = None if check == "N/A" else float(check)
            return {"time": time, "alg_bw": algbw, "bus_bw": busbw, "nwrong": nwrong}

        (_, op), (_, root) = self.leading()
        devices = [
            {
                "rank": rank,
                "group": 0,
                "hostname": self.host(rank),
                "device": rank % 4,
                "device_info": "Test GPU",
            }
            for rank in range(0, self.ranks, gpus_per_process)
        ]
        results = [
            dict(zip(("size", "count"), self.size_and_count(size), strict=True))
            | {"type": "float", "redop": op, "root": root.rjust(6)}
            | {"out_of_place": block(size, False), "in_place": block(size, True)}
            for size in self.sizes
        ]
        word = "bandwidith" if misspelt else "bandwidth"
        document = {
            "version": 1,
            "args": [f"/opt/tests/{self.collective}_perf", "-J", "out.json"],
            "env": [f"HF_TOKEN={SECRET}", f"NCCL_DEBUG_FILE=/{SECRET}"],
            "nccl_version": 22705,
            "config": {"nthreads": 1, "ngpus": gpus_per_process, "iterations": 25, "devices": devices},
            "results": results,
            "out_of_bounds": {"count": 8 * bool(self.bad_check), "okay": str(not self.bad_check).lower()},
            f"average_bus_{word}": {word: self.average, "okay": "unchecked"},
            "errors": [""],
        }
        return json.dumps(document)


def nvbandwidth_log(rate, gpus=8, name="NVIDIA H100 80GB HBM3", test="device_to_device_memcpy_read_ce"):
    """`rate` gives a row's and a column's GB/s, or None."""
    lines = ["nvbandwidth Version: v0.7", *(f"Device {n}: {name} (00000000:1{n}:00)" for n in range(gpus))]
    lines += ["", f"Running {test}.", "memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)"]
    lines.append("  " + "".join(f"{column:10}" for column in range(gpus)))
    cells = [[None if row == column else rate(row, column) for column in range(gpus)] for row in range(gpus)]
    for row, rates in enumerate(cells):
        lines.append(f"{row:2}" + "".join("       N/A" if gbs is None else f"{gbs:10.2f}" for gbs in rates))
    return "\n".join([*lines, "", f"SUM {test} {sum(gbs or 0 for rates in cells for gbs in rates):.2f}", ""])


def osu_log(test="Allreduce", columns="Avg Latency(us)", cells=("",), command="", library="MPI"):
    """`cells` follow the time; the last of them is the last row's."""
    sizes = [4, 4096, 1 << 20]
    lines = [
        command,
        f"# OSU {library} {test} Latency Test v7.4",
        "# Datatype: MPI_INT.",
        f"# Size       {columns}",
    ]
    lines += [f"{size:<10}{microseconds(size):18.2f}  {cells[-(size == sizes[-1])]}" for size in sizes]
    return "\n".join(lines) + "\n"
