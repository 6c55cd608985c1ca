"""What sets the collectives apart in a log, and so which one an unnamed run was."""

import re
from dataclasses import dataclass

from ..results import BadInput
from .sweep import MOST_RANKS, Hints, Row, Sweep

WIDTHS = {"fp64": 8, "int64": 8, "uint64": 8, "fp32": 4, "int32": 4, "uint32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Traits:
    passes: int = 0  # busbw / algbw is passes x (n - 1) / n, or 1 if there are none
    in_parts: bool = False  # `count` is one rank's part of the size
    reduces: bool = False
    rooted: bool = False
    checked_in_place: bool = True

    def bus_factor(self, ranks: int) -> float:
        return self.passes * (ranks - 1) / ranks if self.passes else 1


NCCL_COLLECTIVES = {
    "all_reduce": Traits(2, reduces=True),
    "all_gather": Traits(1, in_parts=True),
    "reduce_scatter": Traits(1, in_parts=True, reduces=True),
    "broadcast": Traits(rooted=True),
    "reduce": Traits(reduces=True, rooted=True),
    "alltoall": Traits(1, in_parts=True, checked_in_place=False),
    "alltoallv": Traits(1, in_parts=True, checked_in_place=False),
    "gather": Traits(1, in_parts=True, rooted=True),
    "scatter": Traits(1, in_parts=True, rooted=True),
    "sendrecv": Traits(checked_in_place=False),
    "hypercube": Traits(in_parts=True),
}
COLLECTIVES = NCCL_COLLECTIVES | {
    "allgatherv": NCCL_COLLECTIVES["all_gather"],
    "alltoallw": NCCL_COLLECTIVES["alltoall"],
    "gatherv": NCCL_COLLECTIVES["gather"],
    "scatterv": NCCL_COLLECTIVES["scatter"],
    "barrier": Traits(),
    # Between two ranks: a message at a time, or many at once.
    "p2p_latency": Traits(),
    "p2p_bandwidth": Traits(),
}


def collective_of_program(program: str) -> str | None:
    match = re.search(r"(\w+?)_(?:perf|test)[^/]*$", program)
    return match[1] if match and match[1] in NCCL_COLLECTIVES else None


def _ratio_range(rows: list[Row]) -> tuple[float, float]:
    """All that busbw / algbw can be, given how the cells were rounded."""
    low, high = 0.0, 2.0
    for row in rows:
        for _, cell in row.cells():
            if cell.algbw and cell.busbw and cell.algbw.value > cell.algbw.half_ulp:
                low = max(
                    low, (cell.busbw.value - cell.busbw.half_ulp) / (cell.algbw.value + cell.algbw.half_ulp)
                )
                high = min(
                    high, (cell.busbw.value + cell.busbw.half_ulp) / (cell.algbw.value - cell.algbw.half_ulp)
                )
    return low - 1e-9, high + 1e-9


def _cells_fit(name: str, sweep: Sweep, row: Row) -> bool:
    """The operation and root cells, which were optional until every row got both."""
    collective = NCCL_COLLECTIVES[name]
    if collective.rooted != (row.root is not None and row.root >= 0):
        return False
    if name == "sendrecv" and not sweep.checks_are_deviations and row.root is not None:
        return row.op == "sum"
    if collective.reduces or row.op not in (None, "none"):
        return collective.reduces and row.op not in (None, "none")
    if "#wrong" in sweep.columns or row.root == -1:
        return (row.op is None) == (name == "hypercube")
    return not sweep.columns or ("redop" in sweep.columns) == (name == "alltoall")


def _row_fits(name: str, ranks: int, sweep: Sweep, row: Row) -> bool:
    collective = NCCL_COLLECTIVES[name]
    parts = ranks if collective.in_parts else 1
    is_version_1 = sweep.columns[:1] == ["bytes"]  # whose count had no one meaning
    if not is_version_1 and row.size != (row.count or 0) * WIDTHS.get(row.dtype, 1) * parts:
        return False
    first, second = row.out_of_place, row.in_place
    if first and second and first.check is not None:
        if second.check is None and collective.checked_in_place:
            return False
        if second.check is not None and not collective.checked_in_place and not sweep.checks_are_deviations:
            return False
    return _cells_fit(name, sweep, row)


def _ratio_fits(name: str, ranks: int, sweep: Sweep) -> bool:
    low, high = _ratio_range(sweep.rows)
    factors = [NCCL_COLLECTIVES[name].bus_factor(ranks)]
    if sweep.checks_are_deviations and name in ("all_gather", "reduce_scatter"):
        factors.append(1)  # until 2020 their algbw had the factor in it
    return any(low <= factor <= high for factor in factors)


def _fits(name: str, ranks: int, sweep: Sweep) -> bool:
    if name == "hypercube" and ranks & (ranks - 1):
        return False
    return _ratio_fits(name, ranks, sweep) and all(_row_fits(name, ranks, sweep, row) for row in sweep.rows)


def _listed_ranks(sweep: Sweep) -> int | None:
    """Of the first group, which is the one that the table describes."""
    if not sweep.devices:
        return None
    groups = [device.group for device in sweep.devices]
    if len(set(groups)) > 1:
        return groups.count(groups[0])
    highest = max(device.rank for device in sweep.devices)  # people cut lines from long lists
    return highest + 1 if highest < MOST_RANKS else None


def _ranks_in_figures(sweep: Sweep) -> int | None:
    last = sweep.rows[-1]
    if last.count and (parts := last.size // (last.count * WIDTHS.get(last.dtype, 1))) > 1:
        return parts
    low, high = _ratio_range(sweep.rows)
    if high >= 2 or low > high or (low <= 1 <= high):  # 1 is also the ratio of any broadcast
        return None
    fewest, most = -(-2 // (2 - low)), 2 // (2 - high)  # all_reduce's ratio is 2 - 2 / n
    return int(most) if fewest == most else None


def _fitting(sweep: Sweep, counts: list[int], hint: str | None) -> tuple[list[str], int | None]:
    """The collectives that fit, on the first of the rank counts that any fits."""
    # alltoallv is younger than the line that names the program.
    names = [name for name in NCCL_COLLECTIVES if name != "alltoallv" or name == hint]
    guesses: list[int | None] = [*counts] if counts else [None]
    for ranks in guesses:
        if fitting := [name for name in names if _fits(name, ranks or 2, sweep)]:
            return fitting, ranks
    return [], None


def identify(sweep: Sweep, hints: Hints) -> None:
    """Sets the collective and the ranks of a run of nccl-tests. Hints only settle a doubt."""
    listed = _listed_ranks(sweep)
    sweep.ranks = listed or hints.ranks
    if not sweep.rows:
        sweep.collective = sweep.collective or hints.collective
        return
    counts = [count for count in (listed, hints.ranks, _ranks_in_figures(sweep)) if count]
    if not sweep.collective:
        unnamed = f"{sweep.place}: this run does not name its collective"
        fitting, ranks = _fitting(sweep, counts, hints.collective)
        if len(fitting) == 1:
            sweep.collective, sweep.ranks, sweep.inferred = fitting[0], ranks, True
            if hints.collective not in (None, sweep.collective):
                sweep.notes.append(
                    f"its figures leave no doubt, so --collective {hints.collective} was not used"
                )
            return
        if hints.collective in fitting:
            sweep.collective, sweep.ranks, sweep.candidates = hints.collective, ranks, fitting
            return
        if sweep.copies > 1:  # their fault is the same whatever they ran, so nobody is asked
            sweep.collective, sweep.inferred = next(iter(fitting), None), bool(fitting)
            sweep.rows = sweep.rows if fitting else []
            return
        if fitting:
            raise BadInput(f"{unnamed}, and could be {' or '.join(fitting)}; say which with --collective")
        if not hints.collective:
            raise BadInput(f"{unnamed}, and its figures fit none; give --collective, and perhaps --ranks")
    known = str(sweep.collective or hints.collective)
    ranks = next((count for count in counts if _ratio_fits(known, count, sweep)), None)
    if counts and not ranks and not sweep.collective:
        raise BadInput(
            f"{sweep.place}: the ratio of busbw to algbw is not that of {known} on {counts[0]} ranks; "
            "check --collective, and give --ranks if the list of devices is not whole"
        )
    sweep.collective, sweep.ranks = known, ranks or sweep.ranks
