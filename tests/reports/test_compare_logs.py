"""`compare` of logs with real figures, and in the layouts of other tools."""

import json
from itertools import combinations, permutations

import pytest
from made_up_logs import NcclRun
from support import ROOT, tool  # noqa: F401

LOGS = ROOT / "tests/fixtures/compare"


@pytest.mark.parametrize(("folder", "count"), [("healthy", 56), ("healthy-ten-sizes", 12)])
def test_no_healthy_pair_of_hosts_is_a_regression_from_another(tool, folder, count):
    assert [tool("compare", *pair) for pair in permutations((LOGS / folder).iterdir(), 2)] == [0] * count


@pytest.mark.parametrize(
    ("base", "new", "slowdown", "cases"),
    [
        ("healthy/01", "slower/all-sizes-other-hosts", 1.4, 12),
        ("healthy/01", "slower/one-collective", 1.3, 6),
        ("healthy/01", "slower/largest-size", 2, 2),
        ("healthy-ten-sizes/01", "slower/ten-sizes-largest", 2, 8),
        ("healthy-ten-sizes/01", "slower/ten-sizes-last-only", 2, 4),
        ("healthy/01", "repeats/one-run-ten-times-slower", 10, 12),
        ("repeats/healthy", "repeats/one-run-ten-times-slower", 10, 12),
        ("both-kinds-before", "../logs/both-kinds-after", 2, 7),  # the blocking table alone
        ("types-nccl-tests", "types-osu", 2, 6),
        ("../logs/overlap-before", "overlap-after", 1.84, 7),
    ],
)
def test_a_planted_slowdown_is_caught_at_its_size(tool, base, new, slowdown, cases):
    assert tool("compare", LOGS / f"{base}.log", LOGS / f"{new}.log", "--json=c.json") == 3
    results = json.loads(tool.read("c.json"))["results"]
    slower = [case["time_ratio"] for case in results if case.get("of") and case["status"] != "pass"]
    assert slower == pytest.approx([slowdown] * cases, rel=0.06)


@pytest.mark.parametrize(
    ("base", "new", "code", "words"),
    [
        ("slower/all-sizes-other-hosts", "healthy/01", 0, "12 cases: 12 faster"),
        ("healthy/01", "healthy/04", 0, "no regression (tolerance 5%). 12 cases: 12 same"),
        ("healthy/02", "healthy/01", 0, "partly too noisy to judge (tolerance 5%). 12 cases: 6 too noisy"),
        ("healthy/01", "repeats/healthy", 0, "12 cases: 12 same"),
        ("../logs/own-gpu", "own-gpu-again", 0, "60 cases: 60 same"),
        ("../logs/own-gpu", "own-gpu-slower", 3, "30 slower"),
        ("../logs/overlap-before", "overlap-after", 3, "1.12 ms, 0% overlap"),
        ("../logs/osu-bw", "osu-bw-slower", 3, "42.2 GB/s  22.5 GB/s  0.53x the bandwidth"),
    ],
)
def test_what_is_said_of_two_logs(tool, base, new, code, words):
    assert tool("compare", LOGS / f"{base}.log", LOGS / f"{new}.log") == code and words in tool.out


def test_several_healthy_baselines_hide_no_slowdown(tool):
    bases = sorted((LOGS / "healthy").iterdir())
    for count in (2, 8):
        for name in ("all-sizes-other-hosts", "one-collective", "largest-size"):
            assert tool("compare", *bases[:count], "--new", LOGS / f"slower/{name}.log") == 3
    assert {tool("compare", *bases, "--new", new) for new in bases} == {0}
    assert "against 7 baselines" in tool.out


@pytest.mark.parametrize(("slowdown", "code"), [(1.12, 0), (1.35, 3)])
def test_a_host_of_a_folder_of_pairs_is_held_to_its_own_past(tool, slowdown, code):
    for folder, factor in (("old", 1), ("new", slowdown)):
        (tool.folder / folder).mkdir()
        for pair in combinations("vwxyz", 2):
            time = 7000 * (factor if "x" in pair else 1)
            run = NcclRun(ranks=2, sizes=(1 << 28,), time_us=lambda _, time=time: time, hosts=pair)
            tool.write(f"{folder}/{''.join(pair)}.log", run.text())
    assert tool("compare", "old", "new") == code and ("median of x" in tool.out) == bool(code)


def test_one_size_of_osu_that_takes_twice_as_long_is_caught(tool):
    for name, factor in (("old.log", 1), ("new.log", 2)):
        rows = "".join(
            f"{1 << n} {(1.5 + 2**n / 24e3) * (factor if n == 22 else 1):.2f}\n" for n in range(23)
        )
        tool.write(name, f"# OSU MPI Latency Test v7.4\n# Size Latency (us)\n{rows}")
    assert tool("compare", "old.log", "new.log") == 3
