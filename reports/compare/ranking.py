"""Ranks runs on different hardware by the tests that they share. The order of the files has no part in it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import geometric_mean, median

from ..curves import Variant
from ..records import Collective, Estimate, Links, SizedJob, Step
from ..results import Run
from ..units import as_binary_bytes, as_digits, counted, listed
from .cases import model_keys, model_of
from .differences import device_names, has_real_times, is_other_hardware
from .rates import BETWEEN_NODES, INSIDE_NODES, link_rates

BANDWIDTH, TOKENS = "GB/s", "tokens/s a GPU"
SIZE_DIGITS = 2  # sizes that agree so far were one size, before the ranks rounded it


@dataclass(frozen=True)
class Figure:
    value: float  # more is better
    traits: dict[str, str]  # what else may differ between runs, such as the type
    ceiling_share: float | None = None


Points = dict[int, list[Figure]]  # by size, or 0 for a test that has none


@dataclass(eq=False)
class Entrant:
    """One machine. Files of the same hardware that hold different tests are taken together."""

    runs: list[Run]
    titles: list[str]
    price: float | None  # of a GPU for an hour
    tests: dict[tuple[str, str], Points]  # by name and unit
    name: str = ""
    score: float | None = None  # the geometric mean of its shares of the best figures
    place: int | None = None

    @property
    def fault(self) -> str | None:
        """Why its speed does not count."""
        for run, title in zip(self.runs, self.titles, strict=True):
            if run.verdict not in ("pass", "slow"):
                return f"the verdict of {title} is '{run.verdict}'"
            if not has_real_times(run):
                return f"the times of {title} are not those of real links"
        return None

    def cost(self, tokens_per_s: float) -> float | None:
        """Of a million tokens, at this rate for each GPU."""
        return self.price and self.price / 3600 / tokens_per_s * 1e6


@dataclass(frozen=True)
class Heat:
    """One test at one size, best first."""

    test: str
    unit: str
    size: int
    figures: list[tuple[Entrant, Figure]]

    @property
    def name(self) -> str:
        return self.test + f" at {as_binary_bytes(self.size)}" * bool(self.size)

    @property
    def best(self) -> float:
        return self.figures[0][1].value

    def differences(self, figure: Figure) -> str:
        """Those of its traits that some other figure lacks."""
        others = [other.traits for _, other in self.figures]
        return ", ".join(
            text for key, text in figure.traits.items() if any(other.get(key) != text for other in others)
        )

    def describe(self, entrant: Entrant, figure: Figure) -> str:
        text, differences = (
            f"{as_digits(figure.value)} {self.unit} on {entrant.name}",
            self.differences(figure),
        )
        return f"{text} ({differences})" if differences else text


@dataclass
class Ranking:
    entrants: list[Entrant]  # best first
    heats: list[Heat] = field(default_factory=list)  # each test at the largest size that is shared
    smaller_sizes: list[Heat] = field(default_factory=list)

    @property
    def deciding(self) -> list[Heat]:
        """The tests that all have run, if any. Among those, training is what the hardware is for."""
        everybody = {entrant for heat in self.heats for entrant, _ in heat.figures}
        common = [heat for heat in self.heats if len(heat.figures) == len(everybody)]
        return [heat for heat in common if heat.unit == TOKENS] or common or self.heats


def _hardware_of(run: Run) -> str:
    facts = run.facts
    names = listed(device_names(run), 2)
    if run.origin == "predicted" and facts.hardware:
        names = f"{facts.hardware.name} (predicted)"
    if not names:
        return counted(facts.ranks, "rank") if facts.ranks else ""
    count = f"{facts.ranks:,} × " if facts.ranks and run.origin != "predicted" else ""
    return count + names + f" on {len(facts.hosts):,} hosts" * (len(facts.hosts) > 1)


def _nominal(size: int) -> int:
    unit: int = 1 << max(size.bit_length() - 1, 0)
    return round(round(size / unit, SIZE_DIGITS) * unit)


def collective_test(variant: Variant) -> str:
    return " ".join(variant._replace(dtype="", group=None).name.split())


def _collective_figures(run: Run) -> Iterator[tuple[str, int, Figure]]:
    repeats = defaultdict(list)
    for result in run.measured(Collective):
        if result.bytes and result.busbw_gbs:
            key = collective_test(Variant.of(result)), _nominal(result.bytes), result.dtype, result.ranks
            repeats[key].append(result)
    for (test, size, dtype, ranks), results in repeats.items():
        results = [result for result in results if not result.in_place] or results
        busbw, ceiling = median(result.busbw_gbs or 0 for result in results), results[0].ceiling_gbs
        traits = {"type": dtype, "ranks": counted(ranks, "rank") if ranks else "ranks not recorded"}
        traits["placement"] = "in place" if results[0].in_place else "out of place"
        yield test, size, Figure(busbw, traits, busbw / ceiling if ceiling else None)


def _training_figures(run: Run, names: dict[str, str], keys: list[str]) -> Iterator[tuple[str, Figure]]:
    rounds: dict[Hashable, list[tuple[SizedJob, float]]] = defaultdict(list)
    for job in run.measured(SizedJob):
        tokens = job.tokens_per_s if isinstance(job, Step) else job.prediction and job.prediction.tokens_per_s
        if tokens and job.ranks and not (isinstance(job, Estimate) and job.memory.fits is False):
            rounds[job.kind, job.name_without_round].append((job, tokens / job.ranks))
    for repeats in rounds.values():
        job = repeats[0][0]
        traits = {
            "type": str(job.dtype),
            "sequence": f"sequences of {job.seq}",
            "ranks": counted(job.ranks or 0, "rank"),
            "layout": str(job.layout.name),
            "batch": f"a batch of {job.global_batch}",
            "origin": "measured" if isinstance(job, Step) else "predicted",
        }
        mfu = job.mfu if isinstance(job, Step) else job.prediction and job.prediction.mfu
        yield names[model_of(job, keys)], Figure(median(rate for _, rate in repeats), traits, mfu or None)


def _tests_of(run: Run, model_names: dict[str, str], keys: list[str]) -> dict[tuple[str, str], Points]:
    tests: dict[tuple[str, str], Points] = defaultdict(lambda: defaultdict(list))
    for model, figure in _training_figures(run, model_names, keys):
        tests[f"training {model}", TOKENS][0].append(figure)
    for test, size, figure in _collective_figures(run):
        tests[test, BANDWIDTH][size].append(figure)
    by_round = defaultdict(list)
    for links in run.measured(Links):
        for name, rates in link_rates(links, run).items():
            if name in (INSIDE_NODES, BETWEEN_NODES):
                test = name if links.name_without_round == "links" else links.name_without_round
                by_round[test, links.bytes].append(median(rates))
    for (test, message), rates in by_round.items():
        tests[test, BANDWIDTH][0].append(Figure(median(rates), {"size": f"of {as_binary_bytes(message)}"}))
    return dict(tests)


def _model_names(jobs: list[SizedJob], keys: list[str]) -> dict[str, str]:
    """Models of the same sizes get one name, and others that share a name are told apart."""
    names: dict[str, str] = {}
    for name, model in sorted({(str(job.model.name), model_of(job, keys)) for job in jobs}):
        free = (name + f" ({number})" * (number > 1) for number in range(1, len(names) + 2))
        names.setdefault(model, next(each for each in free if each not in names.values()))
    return names


def _entrants(runs: Sequence[Run], titles: Sequence[str], prices: Sequence[float]) -> list[Entrant]:
    jobs = [job for run in runs for job in run.measured(SizedJob)]
    keys = model_keys(jobs)
    model_names = _model_names(jobs, keys)
    entrants: list[Entrant] = []
    for index in sorted(range(len(runs)), key=lambda index: titles[index]):
        run, price = runs[index], prices[index] if prices else None
        own = Entrant([run], [titles[index]], price, _tests_of(run, model_names, keys), _hardware_of(run))
        for other in entrants:
            is_alike = run.facts.devices and (other.name, other.price) == (own.name, price)
            if is_alike and not (other.fault or own.fault or other.tests.keys() & own.tests.keys()):
                other.runs += own.runs
                other.titles += own.titles
                other.tests |= own.tests
                break
        else:
            entrants.append(own)
    uses = Counter(entrant.name for entrant in entrants)
    for entrant in entrants:
        if (
            uses[entrant.name] > 1
            or not entrant.runs[0].facts.devices
            and entrant.runs[0].origin != "predicted"
        ):
            entrant.name = ": ".join(filter(None, (listed(entrant.titles, 2), entrant.name)))
    return entrants


def _heat(test: str, unit: str, size: int, choices: dict[Entrant, list[Figure]]) -> Heat:
    """Of a run's several figures, that which is most like the others' stands, and then the best."""
    shared = Counter(
        trait
        for figures in choices.values()
        for trait in {
            (key, f.traits.get(key)) for f in figures for key in ("type", "sequence", "ranks", "origin")
        }
    )

    def merit(figure: Figure) -> tuple[int, float]:
        return sum(shared[trait] for trait in figure.traits.items()), figure.value

    chosen = [(entrant, max(figures, key=merit)) for entrant, figures in choices.items()]
    return Heat(test, unit, size, sorted(chosen, key=lambda each: (-each[1].value, each[0].name)))


def ranking_of(runs: Sequence[Run], titles: Sequence[str], prices: Sequence[float]) -> Ranking | None:
    """None for runs on one kind of hardware, unless they have prices."""
    if not prices and not any(is_other_hardware(*two) for two in combinations(runs, 2)):
        return None
    ranking = Ranking(_entrants(runs, titles, prices))
    found: dict[tuple[str, str], dict[int, dict[Entrant, list[Figure]]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for entrant in ranking.entrants:
        for test, points in entrant.tests.items() if not entrant.fault else ():
            for size, figures in points.items():
                found[test][size][entrant] = figures
    for (name, unit), by_size in sorted(
        found.items(),
        key=lambda each: (each[0][1] != TOKENS, each[0][1], each[0][0] != "all_reduce", each[0][0]),
    ):
        most = max(map(len, by_size.values()))
        sizes = sorted((size for size in by_size if len(by_size[size]) == most > 1), reverse=True)
        heats = [_heat(name, unit, size, by_size[size]) for size in sizes]
        ranking.heats += heats[:1]
        ranking.smaller_sizes += heats[1:]
    if not ranking.heats:
        return None
    deciding = ranking.deciding
    for entrant in ranking.entrants:
        shares = [f.value / heat.best for heat in deciding for own, f in heat.figures if own is entrant]
        entrant.score = geometric_mean(shares) if shares else None
    ranking.entrants.sort(key=lambda entrant: (-(entrant.score or 0), entrant.name))
    for place, entrant in enumerate(ranking.entrants, 1):
        entrant.place = place if entrant.score else None
    return ranking
