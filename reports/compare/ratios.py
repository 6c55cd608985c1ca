"""How much longer each case of the new run took, and whether that is more than chance."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from ..curves import Variant
from ..logs.collectives import COLLECTIVES
from ..records import Collective, Links
from ..units import as_bandwidth, as_binary_bytes, as_flops, as_seconds
from .cases import Case, Pair, Timing
from .noise import FALSE_ALARMS, Noise, Sample, least_shared_slowdown, noise_of, split_by_placement

LARGEST_SMALL_SIZE = 64 << 10  # latency rules up to here, and bandwidth beyond
FEWEST_IN_A_RANGE = 3
MOST_NOISE_SHOWN = 100  # a logarithm, so that its interval stays finite
GEMM_RATE, BETWEEN_HOSTS = "GEMM rate", "links between hosts"
DEVICE_RATES = (GEMM_RATE, "memory bandwidth", "host-to-device bandwidth")


@dataclass(frozen=True)
class Ratio:
    kind: str  # that of the results, or "range" for several sizes of a collective
    name: str
    base: str  # the two figures, as people read them
    new: str
    log_ratio: float  # of the new time to the base's
    noise: float | None  # likewise a logarithm
    judged: bool = True
    variant: Variant | None = None
    size: int = 0
    in_place: bool = False
    command: str | None = None

    @property
    def value(self) -> float:
        return math.exp(self.log_ratio)

    @property
    def interval(self) -> tuple[float, float]:
        noise = min(self.noise or 0, MOST_NOISE_SHOWN)
        return math.exp(self.log_ratio - noise), math.exp(self.log_ratio + noise)

    @property
    def text(self) -> str:
        low, high = self.interval
        margin = "noise unknown" if self.noise is None else f"{low:.2f} to {high:.2f}"
        return f"{self.value:.2f}x ({margin})"

    def outcome(self, tolerance: float) -> str:
        if not self.judged:
            return "not judged"
        if abs(self.log_ratio) <= math.log1p(tolerance) + 1e-12:
            return "same"
        if abs(self.log_ratio) <= (self.noise or 0):
            return "within noise"
        return "slower" if self.log_ratio > 0 else "faster"


def _bus_factor(result: Collective) -> float:
    collective, ranks = COLLECTIVES.get(result.collective), result.ranks
    return collective.bus_factor(ranks) if collective and ranks and ranks > 1 else 1


def _sample(base: Case, new: Case, ours: Timing, theirs: Timing) -> Sample:
    log_ratio = math.log(theirs.seconds / ours.seconds)
    inexact = ours.rounding + theirs.rounding
    first, second = base.worst, new.worst
    if not (isinstance(first, Collective) and isinstance(second, Collective)):
        return Sample(base.name, 0, ours, theirs, log_ratio, inexact)
    if first.ranks and second.ranks:
        log_ratio += math.log(_bus_factor(first) / _bus_factor(second))
    inexact += abs(math.log(max(new.size, 1) / max(base.size, 1)))
    return Sample(Variant.of(first), base.size, ours, theirs, log_ratio, inexact, first.in_place)


def _figure(case: Case, timing: Timing) -> str:
    bandwidths = [result.busbw_gbs for result in case.collectives if result.busbw_gbs]
    if case.size > LARGEST_SMALL_SIZE and bandwidths:
        return as_bandwidth(median(bandwidths))
    return as_seconds(timing.seconds)


class Member(NamedTuple):
    ratio: Ratio
    sample: Sample
    noise: Noise


def _least_slowdown(members: list[Member], chance: float) -> float:
    """By the medians, or by the fastest repeats, which other work on a host disturbs the least."""
    _, samples, noises = zip(*members, strict=True)
    usually = least_shared_slowdown([sample.log_ratio for sample in samples], chance)
    at_best = least_shared_slowdown([sample.log_ratio_at_best for sample in samples], chance)
    least: float = max(
        usually - median(noise.shared for noise in noises),
        at_best - median(noise.shared_at_best for noise in noises),
    )
    return least


def _range(members: list[Member], tolerance: float, chance: float) -> Ratio:
    """The middle size speaks for all."""
    ratios = sorted((member.ratio for member in members), key=lambda ratio: ratio.log_ratio)
    middle = ratios[(len(ratios) - 1) // 2]
    pooled = [member.noise.pooled for member in members if member.noise.pooled is not None]
    noise = median(pooled) if len(pooled) >= FEWEST_IN_A_RANGE else middle.noise
    # A run that is slower everywhere must not be excused by being erratic too.
    least = _least_slowdown(members, chance)
    if noise is not None and least > math.log1p(tolerance):
        noise = min(noise, max(middle.log_ratio - least, 0))
    sizes = sorted({ratio.size for ratio in ratios})
    span = " to ".join(dict.fromkeys(as_binary_bytes(size) for size in (sizes[0], sizes[-1])))
    assert middle.variant
    return replace(middle, kind="range", name=f"{middle.variant.name}, {span}", noise=noise)


def _ranges(cases: Iterable[Member], tolerance: float) -> Iterator[Ratio]:
    """A slowdown that many sizes share stands out where no one size could."""
    groups = defaultdict(list)
    for case in cases:
        if case.ratio.variant:
            groups[case.ratio.variant, case.ratio.size > LARGEST_SMALL_SIZE].append(case)
    for members in groups.values():
        chance = FALSE_ALARMS / len(groups)
        both = _range(members, tolerance, chance)
        yield both
        # The median of both placements cannot show a slowdown of one.
        for in_place, name in ((False, "out-of-place"), (True, "in-place")):
            placed = [member for member in members if member.ratio.in_place == in_place]
            if FEWEST_IN_A_RANGE <= len(placed) < len(members) and both.outcome(tolerance) != "slower":
                one = _range(placed, tolerance, chance / 2)
                if one.outcome(tolerance) == "slower":
                    yield replace(one, name=f"{one.name}, {name}")


def _timed_ratios(pairs: list[tuple[Case, Case]], on_cpu: bool, tolerance: float) -> list[Ratio]:
    timed = [
        (base, new, _sample(base, new, a, b))
        for base, new in pairs
        if (a := base.timing) and (b := new.timing)
    ]
    samples = split_by_placement([sample for _, _, sample in timed], tolerance)
    noises = noise_of(samples, on_cpu)
    ratios = []
    for (base, new, sample), noise in zip(timed, noises, strict=True):
        is_collective = base.kind == "collective"
        ratios.append(
            Ratio(
                base.kind,
                base.name if is_collective or base.name == new.name else f"{base.name} → {new.name}",
                _figure(base, sample.base),
                _figure(new, sample.new),
                sample.log_ratio,
                0 if base.kind == "estimate" else noise.alone,
                variant=sample.curve if isinstance(sample.curve, Variant) else None,
                size=base.size,
                in_place=sample.in_place,
                command=new.worst.command,
            )
        )
    return [*_ranges(map(Member, ratios, samples, noises), tolerance), *ratios]


def _link_rates(case: Case) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = defaultdict(list)
    for result in case.results:
        assert isinstance(result, Links)
        for sender, receiver, gbs in result.measured_routes():
            if gbs:
                is_inside = result.members[sender].host == result.members[receiver].host
                rates["links inside hosts" if is_inside else BETWEEN_HOSTS].append(gbs)
        for device in result.devices:
            figures = device.gemm_flops_per_s, device.memory_gbs, device.host_to_device_gbs
            for name, rate in zip(DEVICE_RATES, figures, strict=True):
                if rate:
                    rates[name].append(rate)
    return rates


def _as_timing(rates: list[float]) -> Timing:
    """Like links are each other's repeats. The outer quarters are left to `links`, which names suspects."""
    times = sorted(1 / rate for rate in rates)
    quarter = len(times) // 4
    return Timing(median(times), times[quarter], times[-1 - quarter], min(len(times), 3))


def _is_judged(link_rate: str, on_cpu: bool) -> bool:
    """A CPU's own rates move alike on all ranks with the host's load, so their spread shows no noise."""
    return not on_cpu or link_rate == BETWEEN_HOSTS


def lost_link_rates(pairs: list[Pair], on_cpu: bool) -> Iterator[str]:
    """Such as the links between hosts, when all ranks of the new run are on one."""
    for pair in pairs:
        if pair.base and pair.new and pair.base.kind == "links" and pair.new.status in ("pass", "slow"):
            new_rates = _link_rates(pair.new)
            yield from (n for n in _link_rates(pair.base) if n not in new_rates and _is_judged(n, on_cpu))


def _link_ratios(base: Case, new: Case, on_cpu: bool) -> Iterator[Ratio]:
    base_rates, new_rates = _link_rates(base), _link_rates(new)
    for name in (name for name in base_rates if name in new_rates):
        as_text = as_flops if name == GEMM_RATE else as_bandwidth
        ours, theirs = _as_timing(base_rates[name]), _as_timing(new_rates[name])
        log_ratio = math.log(theirs.seconds / ours.seconds)
        (noise,) = noise_of([Sample(name, 0, ours, theirs, log_ratio, 0)], on_cpu)
        figures = as_text(1 / ours.seconds), as_text(1 / theirs.seconds)
        judged, command = _is_judged(name, on_cpu), new.worst.command
        yield Ratio("links", f"{name}, median", *figures, log_ratio, noise.alone, judged, command=command)


def _includes_copy(case: Case) -> bool:
    """Where a collective has no in-place form, shardbench adds a copy, and nccl-tests does not."""
    return isinstance(case.worst, Collective) and bool(case.worst.includes_copy)


def ratios_of(pairs: list[Pair], on_cpu: bool, tolerance: float) -> list[Ratio]:
    by_kind = defaultdict(list)
    for pair in pairs:
        if pair.base and pair.new and _includes_copy(pair.base) == _includes_copy(pair.new):
            by_kind[pair.base.kind].append((pair.base, pair.new))
    ratios = [ratio for group in by_kind.values() for ratio in _timed_ratios(group, on_cpu, tolerance)]
    return ratios + [ratio for base, new in by_kind["links"] for ratio in _link_ratios(base, new, on_cpu)]
