"""Rules that the program has too. Both sides are held to the files of tests/vectors."""

import json
from argparse import ArgumentTypeError

import pytest
from made_up_results import document, verify
from support import ROOT, tool  # noqa: F401

from reports import quantities
from reports.compare.rounds import dips_of
from reports.diagnosis.healthy_rates import least_busbw
from reports.hardware import Spreading, preset
from reports.logs.collectives import NCCL_COLLECTIVES
from reports.results import ExitCode, exit_code_of


def vectors(name):
    return json.loads((ROOT / f"tests/vectors/{name}.json").read_text())


@pytest.mark.parametrize(
    ("kind", "parse"),
    [("sizes", quantities.size), ("durations", quantities.duration), ("shares", quantities.share)],
)
def test_quantities(kind, parse):
    def value_of(text):
        try:
            return parse(text)
        except ArgumentTypeError as refusal:
            assert text in str(refusal)
            return None

    expected = vectors("quantities")[kind]
    assert {text: value_of(text) for text in expected} == pytest.approx(expected, rel=1e-15)


def test_bus_factors():
    expected = vectors("bus_factors")["bus_factors"]
    assert expected.keys() == NCCL_COLLECTIVES.keys()
    for name, by_ranks in expected.items():
        assert {ranks: NCCL_COLLECTIVES[name].bus_factor(int(ranks)) for ranks in by_ranks} == by_ranks, name


def test_healthy_rates():
    for case in vectors("healthy_rates")["cases"]:
        name, ranks, size = case["collective"], case["ranks"], case["mebibytes"] << 20
        group = Spreading(ranks, case["nodes"], ranks // case["nodes"])
        bus_bytes = size * NCCL_COLLECTIVES[name].bus_factor(ranks)
        least = least_busbw(preset(case["hardware"]), group, name, size, bus_bytes, case["published"])
        assert (least and least.gbs) == pytest.approx(case["least_gbs"], rel=1e-4), case


@pytest.mark.parametrize("series", vectors("degrading")["series"], ids=lambda series: series["name"])
def test_degrading(series):
    rates = [rate for rounds, rate in series["stretches"] for _ in range(rounds)]
    times = [index * series["seconds_a_round"] for index in range(len(rates))]
    assert [dip.last for dip in dips_of(rates, times) if dip.is_fall][:1] == series["falls_in_rounds"]


@pytest.mark.parametrize("run", vectors("verdicts")["runs"], ids=lambda r: f"{r['ending']} {r['statuses']}")
def test_verdicts(tool, run):
    endings = {"completed": ExitCode.PASSED, "refused": ExitCode.BAD_USAGE, "broken": ExitCode.BROKEN}
    code = exit_code_of(run["statuses"], endings[run["ending"]])
    assert (code.verdict, code) == (run["verdict"], run["exit_code"])

    results = [verify(status=status) for status in run["statuses"]]
    content = document(results, completed=run["ending"] == "completed", verdict=code.verdict, exit_code=code)
    assert tool("report", tool.write("run.json", content), "--markdown=s.md", "--check") == run["exit_code"]
    assert tool.read("s.md").startswith(f"## {run['verdict'].upper()}:")
