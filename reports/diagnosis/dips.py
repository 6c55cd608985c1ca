"""Holds a curve to itself. A healthy one rises and levels off."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from ..curves import MIB, Variant
from ..logs.sweep import Sweep
from ..records import Blame, Collective
from ..units import as_bandwidth, as_binary_bytes, listed
from .blames import blame

# Protocols change below this, and healthy curves are uneven there.
SMALLEST_DIP = 2 * MIB
LEAST_OF_SMALLER_SIZES = 0.6


def _dips(rates: dict[int, float]) -> dict[int, tuple[float, float]]:
    """By size: its rate, and the best at a smaller one."""
    sizes = sorted(rates)
    best = accumulate((rates[size] for size in sizes), max)
    return {
        size: (rates[size], before)
        for size, before in zip(sizes[1:], best, strict=False)
        if size >= SMALLEST_DIP and rates[size] < LEAST_OF_SMALLER_SIZES * before
    }


def curve_dips(sweep: Sweep, results: list[Collective]) -> Iterator[Blame]:
    """In host memory, outgrowing the caches makes dips. Of a size's repeats, the best counts."""
    curves: dict[Variant, dict[bool, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in results if sweep.backend != "cpu" else ():
        if result.bytes >= MIB and result.busbw_gbs:
            rates = curves[Variant.of(result)][result.in_place]
            rates[result.bytes] = max(rates.get(result.bytes, 0), result.busbw_gbs)
    for placements in curves.values():
        dips = {in_place: _dips(rates) for in_place, rates in placements.items()}
        # What only one placement shows may be a moment's disturbance.
        in_all = set.intersection(*map(set, dips.values()))
        deep = {size for found in dips.values() for size, (rate, best) in found.items() if rate < best / 2}
        sizes = sorted(in_all or deep)
        if not sizes:
            continue
        rate, before = min(found[size] for found in dips.values() for size in sizes if size in found)
        where = ", in both placements" if in_all else ", in only one placement"
        is_last = sizes[-1] == max(map(max, placements.values()))
        message = (
            f"{sweep.title} {'collapses' if is_last else 'dips'} at {listed(map(as_binary_bytes, sizes))}"
            f"{where * (len(dips) > 1)}: to {as_bandwidth(rate)}, "
            f"from {as_bandwidth(before)} at a smaller size"
        )
        yield blame("curve-dip", [], False, message, None if in_all else "warn")
