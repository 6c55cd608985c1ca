"""Which routes are slow, and which ends they single out."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

End = TypeVar("End", bound=Hashable)
LEAST_OF_HEALTHY = 0.7
ROUTES_OF_A_CLUSTER = 10


def healthy_among(rates: Iterable[float]) -> float:
    """The upper quartile."""
    ordered = sorted(rates, reverse=True)
    return ordered[(len(ordered) - 1) // 4]


def _partners(routes: Iterable[tuple[End, End]]) -> dict[End, set[End]]:
    partners = defaultdict(set)
    for one, other in routes:
        partners[one].add(other)
        partners[other].add(one)
    return partners


def _orders(rates: dict[tuple[End, End], float]) -> dict[End, list[tuple[float, tuple[End, End]]]]:
    """Each end's routes, the best first."""
    orders = defaultdict(list)
    for route, rate in sorted(rates.items(), key=lambda entry: -entry[1]):
        for end in route:
            orders[end].append((rate, route))
    return orders


def _islands(routes: Collection[tuple[End, End]]) -> Iterable[set[End]]:
    partners = _partners(routes)
    while partners:
        island, found = set(), [next(iter(partners))]
        while found:
            island.add(end := found.pop())
            found += partners.pop(end, ())
        yield island


def slow_among_equals(rates: dict[tuple[End, End], float]) -> dict[tuple[End, End], float]:
    """Each with the rate of a healthy end's best. Large sets of hosts that never met are judged apart."""
    orders = _orders(rates)
    healthy = dict.fromkeys(orders, healthy_among(order[0][0] for order in orders.values()))
    for island in _islands(rates):
        if sum(len(orders[end]) for end in island) >= 2 * ROUTES_OF_A_CLUSTER:
            healthy |= dict.fromkeys(island, healthy_among(orders[end][0][0] for end in island))
    return {
        route: healthy[route[0]]
        for route, rate in rates.items()
        if rate < LEAST_OF_HEALTHY * healthy[route[0]]
    }


def slow_for_their_place(rates: dict[tuple[End, End], float]) -> dict[tuple[End, End], float]:
    """Where ends have near and far partners: a route is set against others' first, second and so on."""
    orders = _orders(rates)
    healthy = [
        healthy_among(order[place][0] for order in orders.values() if place < len(order))
        for place in range(max(map(len, orders.values())))
    ]
    votes: dict[tuple[End, End], list[float]] = defaultdict(list)
    for order in orders.values():
        slow = [
            (route, usual)
            for (rate, route), usual in zip(order, healthy, strict=False)
            if rate < LEAST_OF_HEALTHY * usual
        ]
        for route, usual in slow:
            votes[route] += [usual] * (2 if len(slow) == len(order) else 1)
    # Both ends must agree, unless one is slow to everybody.
    return {route: usual[0] for route, usual in votes.items() if len(usual) > 1}


def culprits(routes: Collection[tuple[End, End]], bad: Collection[tuple[End, End]]) -> set[End]:
    """Ends that do badly with two or more partners, which do well with others."""
    found: set[End] = set()
    for is_first_pass in (True, False):
        partners = _partners(route for route in routes if found.isdisjoint(route))
        troubled = _partners(route for route in bad if found.isdisjoint(route))
        shares = {end: len(troubled[end]) / len(partners[end]) for end in troubled}
        if is_first_pass:
            well = {end for end, share in shares.items() if share < 1}
            found = {end for end in shares.keys() - well if len(troubled[end] & well) > 1}
        else:
            well = {
                end
                for end, share in shares.items()
                if share <= 0.25 or len(troubled[end]) == 1 < len(partners[end])
            }
            found |= {end for end in shares if len(troubled[end] & well) > max(len(partners[end]) / 2, 1)}
    return found
