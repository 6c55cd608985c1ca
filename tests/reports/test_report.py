"""`report`: what it says first, what it refuses, and how large it gets."""

import json
import os
import re
import subprocess
import sys

import pytest
from made_up_logs import NcclRun
from made_up_results import collective, document, links, step, sweep, verify, whole_suite
from matplotlib.figure import Figure
from matplotlib.image import imread
from support import PNG, ROOT, check_schema, tool  # noqa: F401

HOSTS = [f"node{rank // 2}" for rank in range(8)]
HOSTILE = "=1+1 <img src=x> \"a\" 'b' & $\\frac{$ | `c` *d* [e](f) \x1b[2J\ud800"


def summary(tool, content):
    assert tool("report", tool.write("run.json", content), "--markdown=summary.md") == 0, tool.err
    return tool.read("summary.md")


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda own, *a, **k: (figures.append(own), save(own, *a, **k)))
    return figures


def test_a_suite_gets_every_figure_with_units_and_its_origin(tool, drawn):
    assert tool("report", tool.write("run.json", check_schema(whole_suite(HOSTS, "node2"))), "--out=out") == 0
    pictures = {path.stem: path.read_bytes() for path in (tool.folder / "out").glob("*.png")}
    expected = "verify collective-all_reduce links links-latency step step-prediction memory memory-by-rank "
    assert {re.sub(r"-\d$", "", name) for name in pictures} == set(
        (expected + "experts experts-by-rank ring timeline").split()
    )
    page = tool.read("out/report.html")
    assert all(png.startswith(PNG) for png in pictures.values())
    assert page.count('src="data:image/png;base64,') == len(pictures) == len(drawn)
    assert not re.search(r'(src|href)="(?!data:|#)|url\(|@import', page)

    by_title = {figure.texts[0].get_text(): figure for figure in drawn}
    assert all("measured on cuda" in figure.texts[1].get_text() for figure in drawn)
    for figure in drawn:
        labels = " ".join(axes.get_xlabel() + axes.get_ylabel() for axes in figure.axes)
        assert re.search(r"\((GB/s|µs|ms|GB|TFLOP|tokens/s|% of its bound|token rows a step)\)", labels), (
            labels
        )
    curves = {line.get_label(): line for line in by_title["all_reduce fp32"].axes[0].lines}
    assert list(curves["ceiling: 250 GB/s"].get_ydata()) == [250, 250]
    fit = curves["fit: 20 µs + size / (114 GB/s)"]
    assert fit.get_ydata()[-1] == pytest.approx(curves["out of place"].get_ydata()[-1])
    marked = [
        text.get_text()
        for text in by_title["Link bandwidth"].axes[0].get_yticklabels()
        if text.get_weight() == "bold"
    ]
    assert marked == ["node2:4", "node2:5"]
    shares = by_title["Throughput, and where a step's time goes"].axes[1].patches[::2]
    assert [bar.get_width() for bar in shares] == pytest.approx([70, 20, 10])


def test_findings_come_worst_first_and_once(tool):
    corruption = [{"rank": 3, "host": "node1", "offset": 17, "expected": 4, "actual": 5}]
    wrong = sweep(status="fail", wrong=2, reason="2 elements arrived wrong", corruption=corruption)
    results = [
        verify(),
        links(HOSTS, "node2"),
        *wrong,
        *(verify("HSDP", t, "fail") for t in ("fp64", "fp32")),
    ]
    text = summary(
        tool, document(results, warnings=["NCCL fell back to sockets"], error="rank 2 did not arrive")
    )
    assert text.startswith("## FAIL")
    assert re.findall(r"- \*\*(\w+)", text) == ["Failed", "Failed", "Error", "Slow", "Warning"]
    assert "11 sizes from 1 KiB to 1 GiB" in text and "element 17 of rank 3 on node1" in text
    assert "HSDP does not match one device in fp64, fp32" in text


@pytest.mark.parametrize(
    ("content", "verdict", "code"),
    [
        (document([verify()]), "PASS", 0),
        (document([verify(status="fail")], verdict="pass"), "FAIL", 1),
        (document([links(HOSTS, "node2")], verdict="pass"), "SLOW", 3),
        (document([verify(status="error")], verdict="pass"), "ERROR", 4),
        (document([], verdict="error", exit_code=2, error="nothing was run"), "ERROR", 2),
        (document([verify()], completed=False), "INCOMPLETE", 4),
        (document([verify()], completed=None), "INCOMPLETE", 4),
        (document([verify()], verdict="splendid"), "INCOMPLETE", 4),
    ],
)
def test_a_file_cannot_claim_a_pass_against_its_content(tool, content, verdict, code):
    assert summary(tool, content).startswith(f"## {verdict}:")
    assert tool("report", "run.json", "--markdown=summary.md", "--check") == code


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ("measured on cpu", "says nothing about any GPU"),
        ("predicted", "Nothing here was measured"),
        ("stand-in", "No time here"),
    ],
)
def test_what_is_not_a_gpus_figure_is_marked(tool, origin, words):
    assert words in summary(tool, document([verify()], origin=origin))
    assert words not in summary(tool, document([verify()]))


def test_names_stay_text_in_figures_and_markdown(tool, drawn):
    hosts = [HOSTILE, "_" + HOSTILE]
    results = [
        links(hosts, HOSTILE),
        step(HOSTILE, ranks=2),
        verify(HOSTILE),
        collective(1024, name="../" + HOSTILE),
    ]
    file = tool.write("run.json", document(results, hosts, label=HOSTILE))
    for command, code in ((["report", file], 0), (["compare", file, file, "--junit=out/c.xml"], 3)):
        assert tool(*command, "--out=out", "--markdown=summary.md") == code, tool.err
        markdown = tool.read("summary.md")
        assert r"\=1+1 &lt;img src=x&gt;" in markdown and r"\$\\frac{\$ \| \`c\` \*d\* \[e\](f)" in markdown
        assert "<img" not in markdown and "\x1b" not in markdown + tool.out
    assert {path.name for path in tool.folder.iterdir()} == {"run.json", "summary.md", "out"}
    texts = [
        text.get_text() for figure in drawn for text in figure.findobj(lambda item: hasattr(item, "get_text"))
    ]
    assert any("<img src=x>" in text for text in texts)
    assert not any(re.search(r"(?<!\\)\$", text) for text in texts)


@pytest.mark.parametrize(("ranks", "drawn_as"), [(6, "images"), (300, "collections")])
def test_a_sample_of_the_links_is_drawn(tool, drawn, ranks, drawn_as):
    hosts = [f"node{rank // 2}" for rank in range(ranks)]
    result = links(hosts, "node1")
    pairs = [(rank, (rank + step) % ranks) for rank in range(ranks) for step in (2, 3)]
    result["routes"] = {
        "sender": [a for a, _ in pairs],
        "receiver": [b for _, b in pairs],
        "gbs": [result["matrix_gbs"][a][b] for a, b in pairs],
        "latency_s": [None] * len(pairs),
    }
    result |= {"matrix_gbs": [], "matrix_latency_s": []}
    assert tool("report", tool.write("run.json", document([result], hosts)), "--out=out") == 0, tool.err
    (figure,) = drawn
    assert getattr(figure.axes[0], drawn_as) and "Median link" in tool.read("out/report.html")
    if drawn_as == "collections":
        suspects = figure.axes[0].collections[1].get_offsets()
        assert list(suspects[:, 0]) == [1, 1] and all(suspects[:, 1] < 13)
    result["routes"]["sender"][0] = ranks
    assert (
        tool("report", tool.write("bad.json", document([result], hosts)), "--out=out") == 2
        and "routes" in tool.err
    )


def test_files_with_only_the_required_keys_or_unknown_ones_open(tool):
    fixed = {
        "verify": "layout dtype loss worst_tensor worst_error bound",
        "collective": "collective ranks bytes dtype in_place time_s algbw_gbs busbw_gbs wrong",
        "links": "members matrix_gbs suspects",
        "step": "layout step_time_s tokens_per_s bytes_sent bytes_sent_formula peak_bytes",
    }
    results = [verify(), collective(1024), links(HOSTS, "node2"), step()]
    bare = [{key: r[key] for key in ["kind", "name", "status", *fixed[r["kind"]].split()]} for r in results]
    bare += [{"kind": "schedule", "name": "1f1b", "status": "pass", "makespan": 9, "bubble_fraction": 0.2}]
    bare += [{"kind": "yet unknown", "name": "a novelty", "status": "pass", "score": 31337}]
    file = tool.write(
        "run.json", {"schema": 1, "run": {"verdict": "slow", "completed": True}, "results": bare}
    )
    assert tool("report", file, "--out=out") == 0, tool.err
    page = tool.read("out/report.html")
    assert all(words in page for words in ("a novelty", "31337", "suspect: node2", "2.5e-06", "dp8"))
    assert tool("compare", file, file) == 3  # for its slow links


GOOD = json.dumps(document(sweep()))
BAD_FILES = {
    "empty": ("", "is empty"),
    "cut off": (GOOD[:900], "cut off"),
    "foreign JSON": ('{"traceEvents": []}', "neither a shardbench result file"),
    "a list": ("[{}]", "neither a shardbench result file"),
    "foreign text": ("Dear operator, the float sank.\n", "no output of nccl-tests or OSU"),
    "a picture": (PNG + bytes(range(256)), "no output of nccl-tests or OSU"),
    "compressed": (b"\x1f\x8b\x08", "gunzip"),
    "newer": (GOOD.replace('"schema": 1', '"schema": 2'), "has schema 2"),
    "deep": ("[" * 10**6, "limit of 32 levels"),
    "a little too deep": (
        GOOD.replace('"label": ""', '"label": ' + "[" * 31 + "]" * 31),
        "limit of 32 levels",
    ),
    "no status": (GOOD.replace('"status": "pass"', '"status": "ok"'), "results[0].status must be one of"),
    "a time in words": (GOOD.replace('"time_s": ', '"time_s": "slow", "x": '), "results[0].time_s must be"),
    "a negative time": (GOOD.replace('"time_s": ', '"time_s": -'), "results[0].time_s must be"),
    "no time": (GOOD.replace('"time_s": ', '"x": '), "results[0].time_s is missing"),
    "a flag in words": (GOOD.replace('"completed": true', '"completed": "false"'), "run.completed must be"),
    "a numbered host": (GOOD.replace('"host": "node0"', '"host": 0'), "run.devices[0].host must be text"),
    "a ragged matrix": (
        json.dumps(document([links(["a", "b"]) | {"matrix_gbs": [[None, 1], [1]]}])),
        "results[0].matrix_gbs must have 2 rows of 2",
    ),
    "a row of nccl-tests' JSON": (
        NcclRun().json().replace('"bus_bw"', '"x"'),
        "out_of_place.bus_bw is missing",
    ),
    "endless rows": ("8 2 float sum -1\n" * 100_001, "limit of 100,000 rows"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tool, kind):
    content, cause = BAD_FILES[kind]
    good, bad = tool.write("good.json", GOOD), tool.write("bad.json", content)
    commands = (["report", good, bad, "--out=out"], ["compare", good, bad, "--out=out"], ["import", bad])
    for command in commands[: 1 if kind == "endless rows" else 3]:
        assert tool(*command) == 2
        assert "bad.json" in tool.err and cause in tool.err and not (tool.folder / "out").exists()


@pytest.mark.parametrize("path", ["x" * 300 + "/run.json", "loop/run.json"])
def test_a_path_that_cannot_be_reached_is_named(tool, path):
    (tool.folder / "loop").symlink_to("loop")
    good = tool.write("good.json", GOOD)
    for arguments, verb in (([path, good], "read"), ([good, good, "--json", path], "write")):
        assert tool("compare", *arguments) == 2 and f"cannot {verb} {path[:50]}" in tool.err


@pytest.mark.parametrize("flags", [[], ["--markdown=/dev/stdout"]])
def test_a_reader_that_has_left_costs_no_file_and_no_verdict(tool, flags):
    files = [tool.write("base.json", GOOD), tool.write("new.json", document(sweep(lambda _: 2)))]
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-B", "-m", "reports", "compare", *files, "--json=c.json", *flags]
    done = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    os.close(writer)
    assert done.returncode == json.loads(tool.read("c.json"))["run"]["exit_code"] == 3, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "report a.log --markdown=s.md --out=out",
        "compare a.log a.log --json=c.json --junit=c.xml --markdown=s.md --out=out",
        "import a.log --json=a.json",
    ],
)
def test_a_refused_run_leaves_no_older_verdict(tool, command):
    tool.write("a.log", NcclRun().text())
    assert tool(*command.split()) == 0
    tool.write("a.log", "")
    assert tool(*command.split()) == 2
    assert [path.name for path in tool.folder.rglob("*.*")] == ["a.log"]


@pytest.mark.parametrize(
    "command",
    [
        "import --json a.log b.log",
        "import --json a.log absent.json",
        "compare --junit base.json new.json new.json",
        "compare --json base.json new.json new.json",
        "report --markdown base.json new.json",
        "report --markdown notes.md new.json",
        "timeline --out base.json new.json",
        "report --out . new.json",
        "report --out pictures new.json",
    ],
)
def test_an_output_never_costs_a_file_of_another_kind(tool, command):
    (tool.folder / "pictures").mkdir()
    files = dict.fromkeys(("a.log", "b.log"), NcclRun().text()) | {"base.json": GOOD, "new.json": GOOD}
    files |= {
        "notes.md": "## Mine: all",
        "report.html": "<!DOCTYPE html>",
        "pictures/collective-all_reduce.png": PNG,
    }
    for name, content in files.items():
        tool.write(name, content)
    before = {path: path.read_bytes() for path in tool.folder.rglob("*.*")}
    assert tool(*command.split()) == 2 and "so it is kept" in tool.err
    assert {path: path.read_bytes() for path in tool.folder.rglob("*.*")} == before


def test_a_replaced_file_keeps_its_permissions(tool):
    command = [
        "compare",
        tool.write("a.json", GOOD),
        "a.json",
        "--json=c.json",
        "--junit=c.xml",
        "--markdown=s.md",
        "--out=.",
    ]
    assert tool(*command) == 0
    for path in tool.folder.iterdir():
        path.chmod(0o600)
    assert tool(*command) == 0
    assert {path.stat().st_mode & 0o777 for path in tool.folder.iterdir()} == {0o600}


def test_a_reused_folder_loses_only_the_pages_own_figures(tool):
    out = tool.folder / "out"
    assert tool("report", tool.write("run.json", document([verify()])), "--out=out") == 0
    assert imread(out / "verify.png").size
    tool.write("out/kept.png", (out / "verify.png").read_bytes())
    tool.write("out/links.png", PNG)
    tool.write("out/results.json", GOOD)
    assert tool("compare", "out", "out", "--out=out") == 0
    assert tool("report", "out", "--out=out") == 0
    assert tool("compare", "out", "out", "--json=out/results.json") == 2
    assert tool("compare", "--json", "out/results.json", "run.json") == 2
    expected = (
        "collective-all_reduce compare compare-all_reduce-fp32 compare-ratios kept links report results"
    )
    assert sorted(path.stem for path in out.iterdir()) == expected.split()


def test_a_file_past_the_size_limit_is_refused_unread(tool):
    with open(tool.folder / "huge.json", "wb") as file:
        file.truncate(1 << 36)
    assert (
        tool("report", "huge.json", "--out=out") == 2
        and "huge.json is larger than the limit of 256 MiB" in tool.err
    )


def test_a_thousand_ranks_make_a_small_report(tool):
    hosts = [f"node{rank // 8:03}" for rank in range(1024)]
    content = whole_suite(hosts, "node077")
    content["results"] += [result for group in range(128) for result in sweep(name="all_gather", group=group)]
    file = tool.write("run.json", content)
    assert tool("report", file, "--out=out") == 0
    assert (tool.folder / "out/report.html").stat().st_size < 15e6
    assert "The links of node077 are slow" in tool.read("out/report.html")
