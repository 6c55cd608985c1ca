"""A ranking in words and tables, alike for the terminal, the summary and the page."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from ..findings import Finding, Level, findings_of, worst_first
from ..overview import KeyFigure, Overview, caveats_of
from ..units import as_digits, as_percent, counted, listed
from .ranking import TOKENS, Entrant, Heat, Ranking

Rows = list[tuple[str, ...]]
COST = "Cost of a million tokens"
CLOSE = 1.05  # a smaller lead is within the usual tolerance
USES = {
    "all_reduce": "Summing gradients across GPUs",
    "all_gather": "Collecting sharded weights",
    "reduce_scatter": "Summing and sharding gradients",
    "alltoall": "Routing tokens to experts",
    "sendrecv": "Passing activations along a pipeline",
    "broadcast": "Copying from one GPU to all",
}


def _without_empty_columns(rows: Rows) -> Rows:
    """The first row has the headings."""
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*used, strict=True))


def _money(value: float | None) -> str:
    return "" if not value else f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"


def _values(ranking: Ranking) -> dict[Entrant, float]:
    """Speed for the price, as a share of the best."""
    values = {each: each.score / each.price for each in ranking.entrants if each.score and each.price}
    return {entrant: value / max(values.values()) for entrant, value in values.items()}


def places_table(ranking: Ranking) -> Rows:
    rows: Rows = [("Place", "Hardware", "Speed", "Price of a GPU-hour", "Speed for the price", "From")]
    values = _values(ranking)
    for entrant in ranking.entrants:
        rows.append(
            (
                str(entrant.place or "none"),
                entrant.name,
                as_percent(entrant.score) if entrant.score else "",
                _money(entrant.price),
                as_percent(values[entrant]) if entrant in values else "",
                listed(entrant.titles, 3),
            )
        )
    return _without_empty_columns(rows)


def figures_table(heats: Sequence[Heat]) -> Rows:
    rows: Rows = [("Test", "Hardware", "Figure", "Run with", "Of the best", "Of its ceiling", COST)]
    rows += [
        (
            heat.name,
            entrant.name,
            f"{as_digits(figure.value)} {heat.unit}",
            heat.differences(figure),
            as_percent(figure.value / heat.best),
            as_percent(figure.ceiling_share) if figure.ceiling_share else "",
            _money(entrant.cost(figure.value)) if heat.unit == TOKENS else "",
        )
        for heat in heats
        for entrant, figure in heat.figures
    ]
    return _without_empty_columns(rows)


def _heat_findings(heat: Heat) -> Iterator[Finding]:
    each = "; ".join(heat.describe(entrant, figure) for entrant, figure in heat.figures[:4])
    name = f"{USES[heat.test]} ({heat.name})" if heat.test in USES else heat.name
    yield Finding(Level.NOTE, f"{name[0].upper()}{name[1:]}: {each}.")
    costs = [
        (cost, e.name) for e, figure in heat.figures if heat.unit == TOKENS and (cost := e.cost(figure.value))
    ]
    if costs:
        each = listed(f"{_money(cost)} on {name}" for cost, name in sorted(costs))
        yield Finding(Level.NOTE, f"In {heat.name}, a million tokens cost {each}.")


def _findings(ranking: Ranking) -> Iterator[Finding]:
    for entrant in ranking.entrants:
        if not entrant.place:
            reason = entrant.fault or "it shares no test with the others"
            yield Finding(
                Level.BROKEN if entrant.fault else Level.WARNING, f"{entrant.name} is not ranked: {reason}."
            )
        for run in entrant.runs:
            troubles = [finding for finding in findings_of(run) if finding.level < Level.WARNING]
            yield from (Finding(each.level, f"{entrant.name}: {each.text}") for each in troubles[:3])
    for heat in ranking.deciding:
        yield from _heat_findings(heat)
    if values := _values(ranking):
        best = max(values, key=lambda entrant: values[entrant])
        yield Finding(Level.GOOD, f"{best.name} gives the most speed for its price.")
    if len({f.traits["ranks"] for heat in ranking.heats for _, f in heat.figures if "ranks" in f.traits}) > 1:
        text = "The runs have different numbers of GPUs. More of them usually lower each one's figures."
        yield Finding(Level.WARNING, text)
    if not any(heat.unit == TOKENS for heat in ranking.heats):
        text = (
            "These tests time how fast the GPUs exchange data, and not how fast they compute. For tokens/s "
            "and their cost, run 'shardbench step' on each machine."
        )
        yield Finding(Level.NOTE, text)


def ranking_overview(ranking: Ranking) -> Overview:
    ranked = [entrant for entrant in ranking.entrants if entrant.place]
    first, second = ranked[:2]
    met = [heat for heat in ranking.deciding if {first, second} <= {own for own, _ in heat.figures}]
    tests = listed((heat.test.removeprefix("training ") for heat in met), 5)
    leads = [dict(heat.figures)[first].value / dict(heat.figures)[second].value for heat in met]
    times = geometric_mean(leads or [1])
    lead = f"{times:.2f}x as fast as {second.name} ({'the mean of ' * (len(met) > 1)}{tests})"
    does = "trains" if met and met[0].unit == TOKENS else "exchanges data"
    if not met:
        verdict, summary = "No clear leader", f"{first.name} and {second.name} share no test."
    elif times < CLOSE:
        verdict, summary = "No clear leader", f"{first.name} {does} {lead}."
    else:
        verdict, summary = f"{first.name} leads", f"It {does} {lead}."
    runs = [run for entrant in ranking.entrants for run in entrant.runs]
    others = len(ranking.entrants) - 1
    return Overview(
        f"{first.name} against {second.name if others == 1 else f'{others:,} other configurations'}",
        "note",
        verdict,
        summary,
        f"A ranking from {counted(len(runs), 'file')}",
        list(dict.fromkeys(caveat for run in runs for caveat in caveats_of(run))),
        [
            KeyFigure(f"Place {e.place}: {e.name}", as_percent(e.score), "of the best speed")
            for e in ranked[:8]
        ],
        worst_first(list(_findings(ranking))),
    )
