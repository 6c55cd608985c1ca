"""The file that nccl-tests writes with -J. Its `env` is the whole environment, and is never read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..codec import Record, always, checked, from_json
from ..records import LoggedDevice
from ..results import BadInput
from .collectives import collective_of_program
from .lines import NUMBER
from .nccl_rows import DTYPES, iteration_statistics, parse_check
from .nccl_text import nccl_version
from .sweep import MOST_ROWS, Cell, Printed, Row, Sweep, is_possible, value_of

NEWEST_VERSION = 3
MOST_GPUS = 1024  # of one process


def _spells(pattern: str, value: Any) -> bool:
    """It writes booleans, NaN and some numbers as strings."""
    return bool(re.fullmatch(pattern, str(value).strip()))


def _float(value: Any) -> float:
    return float(str(value))  # a whole number that is too large becomes infinite, and does not raise


Whole = Annotated[int, checked("a count", lambda x: _spells(r"\d{1,19}(\.0+)?", x), lambda x: int(float(x)))]
Root = Annotated[int, checked("a rank, or -1", lambda x: _spells(r"-1|\d{1,9}", x), int)]
Number = Annotated[float, checked("a number", lambda x: _spells(NUMBER, x), _float)]
Figure = Annotated[
    float, checked("a time or rate", lambda x: _spells(NUMBER, x) and is_possible(_float(x)), _float)
]
Okay = Annotated[bool, lambda flag: flag not in ("false", False)]


@dataclass(kw_only=True)
class Block(Record):
    time: Figure | None = always()
    cpu_time: Figure | None = None
    alg_bw: Figure | None
    bus_bw: Figure | None
    nwrong: Number | None = None

    @property
    def has_figures(self) -> bool:
        return self.cpu_time is None  # -C gives that in place of the time


@dataclass(kw_only=True)
class Iterations(Record):
    min_us: Figure | None = None
    max_us: Figure | None = None
    p99_us: Figure | None = None
    cv_pct: Figure | None = None


@dataclass(kw_only=True)
class Entry(Record):
    size: Whole
    count: Whole
    type: str
    redop: str = ""
    root: Root = -1
    out_of_place: Block | None = None
    in_place: Block | None = None
    out_of_place_per_iter: Iterations = field(default_factory=Iterations)
    in_place_per_iter: Iterations = field(default_factory=Iterations)


@dataclass(kw_only=True)
class Process(Record):
    """With its first GPU."""

    rank: Whole
    hostname: str = ""
    device: Whole = 0
    device_info: str = ""
    device_hex: str = ""
    group: int = 0


@dataclass(kw_only=True)
class Config(Record):
    nthreads: Whole = 1
    ngpus: Whole = 1
    devices: Sequence[Process] = ()
    warmup_iters: Whole | None = None
    iterations: Whole | None = None
    aggregated_iterations: Whole | None = None
    validation: Whole | None = None
    graph: Whole | None = None


@dataclass(kw_only=True)
class Bounds(Record):
    count: Whole
    okay: Okay = True


@dataclass(kw_only=True)
class Average(Record):
    bandwidth: Figure | None = None
    bandwidith: Figure | None = None  # before 2.17.9
    okay: Okay = True


@dataclass(kw_only=True)
class Version(Record):
    version: int = 1


@dataclass(kw_only=True)
class Document(Record):
    nccl_version: Whole | None = None
    args: Sequence[str] = ()
    config: Config = field(default_factory=Config)
    results: Sequence[Entry] = ()
    out_of_bounds: Bounds | None = None
    average_bus_bandwidth: Average | None = None
    average_bus_bandwidith: Average | None = None
    errors: Sequence[str | None] = ()


def recognises(document: object) -> bool:
    if not isinstance(document, dict) or "schema" in document:
        return False
    return "nccl_version" in document or {"args", "config", "results"} <= document.keys()


def _printed(value: float | None, power: int = 0) -> Printed | None:
    return Printed.parse(None if value is None else f"{value:f}", power)


def _cell(block: Block | None, each: Iterations) -> Cell | None:
    if not block:
        return None
    time = _printed(block.cpu_time if block.time is None else block.time, -6)
    statistics = iteration_statistics(each.min_us, each.max_us, each.p99_us, each.cv_pct)
    return Cell(time, _printed(block.alg_bw), _printed(block.bus_bw), parse_check(block.nwrong), statistics)


def _devices(config: Config) -> list[LoggedDevice]:
    by_rank = {
        process.rank + offset: LoggedDevice(
            rank=process.rank + offset,
            host=process.hostname,
            name=process.device_info,
            index=process.device + offset,
            pci="" if offset else process.device_hex,
            group=process.group,
        )
        for process in config.devices
        for offset in range(config.nthreads * config.ngpus)
    }
    return list(by_rank.values())


def read(path: Path, content: object) -> Sweep:
    if (version := from_json(Version, content).version) > NEWEST_VERSION:
        raise BadInput(
            f"{path} has version {version} of nccl-tests' JSON, and this reads up to "
            f"{NEWEST_VERSION}; import the run's standard output instead"
        )
    document = from_json(Document, content)
    config = document.config
    if len(document.results) > MOST_ROWS:
        raise BadInput(f"{path} has more than the limit of {MOST_ROWS:,} rows")
    if not 1 <= config.nthreads * config.ngpus <= MOST_GPUS:
        raise BadInput(f"{path}: config.nthreads times config.ngpus must be from 1 to {MOST_GPUS}")
    sweep = Sweep(path, 1, "nccl-tests", devices=_devices(config), over_nccl=True)
    sweep.collective = collective_of_program(document.args[0] if document.args else "")
    settings = dict(
        warmup=config.warmup_iters, iters=config.iterations, agg_iters=config.aggregated_iterations
    )
    settings |= dict(validation=config.validation, graph=config.graph)
    sweep.settings = {name: value for name, value in settings.items() if value is not None}
    if document.nccl_version is not None:
        sweep.versions["nccl"] = nccl_version(document.nccl_version)

    for entry in document.results:
        cells = (
            _cell(entry.out_of_place, entry.out_of_place_per_iter),
            _cell(entry.in_place, entry.in_place_per_iter),
        )
        if block := entry.out_of_place or entry.in_place:
            dtype, op = DTYPES.get(entry.type, entry.type), entry.redop.strip() or None
            sweep.rows.append(Row(entry.size, entry.count, dtype, op, entry.root, *cells))
            sweep.times_are_cpu_times |= block.cpu_time is not None

    if bounds := document.out_of_bounds:
        sweep.finished = True
        sweep.failed_checks = bounds.count or int(not bounds.okay)
    if average := document.average_bus_bandwidth or document.average_bus_bandwidith:
        figure = average.bandwidith if average.bandwidth is None else average.bandwidth
        sweep.reported_average, sweep.below_minimum = value_of(_printed(figure)), not average.okay
    errors = "; ".join(error.strip() for error in document.errors if error)
    if errors and sweep.finished:
        sweep.notes.append(f"NCCL's last warning was: {errors}")
    elif errors:
        sweep.failure = errors
    return sweep
