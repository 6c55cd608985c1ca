"""`compare` of different hardware: the ranking, and what it costs."""

import re
from itertools import permutations

import pytest
from made_up_results import SIZES, document, step, sweep, verify
from support import tool  # noqa: F401

from reports.codec import from_json
from reports.figures import steps
from reports.figures.style import Drawing
from reports.records import Step


def machine(gpu, results, ranks=8):
    devices = [{"rank": rank, "host": "n", "name": gpu} for rank in range(ranks)]
    return document(results, ["n"] * ranks, devices=devices)


def ranking(tool, *arguments):
    """What the terminal shows before it turns to the first file as a base."""
    tool("compare", *arguments)
    return tool.out.partition("What differs")[0]


def row(text, *cells):
    return re.search(" +".join(map(re.escape, cells)), text)


def test_the_ranking_does_not_depend_on_the_order_of_the_files(tool):
    files = [
        tool.write("a.json", machine("Old", sweep(lambda _: 2, sizes=SIZES[:-1], ceiling_gbs=125))),
        tool.write("b.json", machine("New", sweep(dtype="fp64", ceiling_gbs=400))),
        tool.write("c.json", machine("New", sweep(lambda _: 1.25, ranks=16), 16)),
    ]
    (text,) = {ranking(tool, *order) for order in permutations(files)}
    assert text.startswith("8 × New leads.") and re.findall(r"^  (\d) +(\d+ × \w+)", text, re.MULTILINE) == [
        ("1", "8 × New"),
        ("2", "16 × New"),
        ("3", "8 × Old"),
    ]
    assert row(text, "all_reduce at 256 MiB", "8 × New", "198 GB/s", "fp64, 8 ranks", "100%", "50%")
    assert row(text, "all_reduce at 256 MiB", "8 × Old", "99.2 GB/s", "fp32, 8 ranks", "50%", "79%")
    assert tool("compare", *files[:2]) == 0 and tool("compare", *files[1::-1]) == 1  # a size is missing


def test_training_decides_and_has_a_cost(tool):
    cheap = machine("Cheap", [step(seconds=2), step("tp8", 4), *sweep()])
    dear = machine("Dear", [step("dp16", ranks=16), *sweep(lambda _: 9, ranks=16)], 16)
    files = tool.write("a.json", cheap), tool.write("b.json", dear)
    text = ranking(tool, *files, "--prices=1.8432,7.3728", "--out=out", "--markdown=c.md")
    assert text.startswith("16 × Dear leads. It trains 2.00x as fast as 8 × Cheap (small).")
    # 1,024 tokens a second are 3.6864 million an hour.
    assert row(text, "8 × Cheap", "1,024 tokens/s a GPU", "8 ranks, dp8, a batch of 8", "50%", "0.50")
    assert row(text, "16 × Dear", "2,048 tokens/s a GPU", "16 ranks, dp16, a batch of 16", "100%", "1.00")
    assert text == ranking(tool, *files[::-1], "--prices=7.3728,1.8432")
    page = tool.read("out/compare.html")
    assert re.findall(r'class="verdict \w+"><strong>(.*?)<', page) == ["16 × Dear leads"]
    assert tool.read("c.md").startswith("## RANKING: 16 × Dear leads")
    assert tool("compare", *files, "--markdown=c.md") != 2 and not tool.err  # it replaces its own summary


def test_a_run_with_wrong_numbers_is_not_ranked(tool):
    runs = [machine("A", sweep(lambda _: 2)), machine("B", sweep(lambda _: 3))]
    runs.append(machine("C", [*sweep(), verify(status="fail")]))
    text = ranking(tool, *(tool.write(f"{n}.json", run) for n, run in enumerate(runs)))
    assert text.startswith("8 × A leads") and "8 × C is not ranked: the verdict of 2.json is 'fail'" in text


def test_files_of_one_machine_with_different_tests_are_taken_together(tool):
    runs = [machine("A", sweep()), machine("A", sweep(name="alltoall"))]
    runs.append(machine("B", sweep(lambda _: 1.02) + sweep(lambda _: 1.02, name="alltoall")))
    text = ranking(tool, *(tool.write(f"{n}.json", run) for n, run in enumerate(runs)))
    assert text.startswith("No clear leader") and row(text, "8 × A", "100%", "0.json, 1.json")


def test_the_figure_of_steps_shows_throughput_whatever_the_batch(monkeypatch):
    monkeypatch.setattr(Drawing, "picture", lambda drawing, _: drawing)
    results = [step(), step("tp8", 0.515, global_batch=4, tokens_per_s=4 * 2048 / 0.515)]
    speed, split = steps.split_figure([from_json(Step, result) for result in results], "", "step").panels
    ddp, tp = (bar.get_width() for bar in speed.patches)
    assert tp / ddp == pytest.approx(0.97, abs=0.005) and "tokens/s" in speed.get_xlabel()
    assert sum(bar.get_width() for bar in split.patches) == pytest.approx(2 * 100)
