"""The files in tests/fixtures/v1 open whole."""

import html
import json
import re
import shutil

import pytest
from support import FIXTURES, PROGRAM, figures_of, fixture, leaves, run, tool  # noqa: F401

from reports.codec import from_json, to_json
from reports.records import KINDS, ResultFile

NAMES = sorted(file.stem for file in FIXTURES.glob("*.json"))
JOB = "--model mini-llama --layers 1 --seq 32 --dtype fp32 --world 2 --zero 3"


def test_every_kind_has_a_fixture():
    kinds = {result["kind"] for name in NAMES for result in fixture(name)["results"]}
    assert kinds == KINDS.keys() - {"burn"}  # which that release lacked


@pytest.mark.parametrize("name", NAMES)
def test_the_records_lose_no_key(name):
    content = fixture(name)
    for holder in (content, content["run"], *content["results"]):
        holder["of a later version"] = {"a": [1]}
    assert leaves(content).items() <= leaves(to_json(from_json(ResultFile, content))).items()


@pytest.mark.parametrize("name", NAMES)
def test_report(tool, name):
    content = fixture(name)
    code = tool("report", FIXTURES / f"{name}.json", "--out=out", "--markdown=s.md", "--check")
    assert (code, tool.err) == (content["run"]["exit_code"], "")
    verdict = (
        "PREDICTION" if content["run"].get("origin") == "predicted" else content["run"]["verdict"].upper()
    )
    assert tool.read("s.md").startswith(f"## {verdict}:")
    assert {path.stem for path in tool.folder.glob("out/*.png")} == figures_of(name)
    page = html.unescape(tool.read("out/report.html"))
    assert [result["name"] for result in content["results"] if result["name"] not in page] == []


def test_report_names_the_slow_host(tool):
    assert tool("report", FIXTURES / "slow-host.json", "--markdown=s.md") == 0
    assert re.search(r"\*\*Slow:\*\* .*node2", tool.read("s.md")) and "suspect: node2" in tool.read("s.md")


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"info", "refused", "imported"}))
def test_compare_matches_every_case_that_ran(tool, name):
    ran = [result for result in fixture(name)["results"] if result["status"] != "skip"]
    assert (
        tool("compare", FIXTURES / f"{name}.json", FIXTURES / f"{name}.json", "--json=c.json")
        == fixture(name)["run"]["exit_code"]
    )
    cases = json.loads(tool.read("c.json"))["results"]
    # A links result gives a case for each of its rates.
    names = {"links" if case.get("of") == "links" else case["name"] for case in cases}
    assert names >= {result["name"] for result in ran} and "the same run" in tool.out
    assert not {case["outcome"] for case in cases} & {"missing", "added"}


def estimate(tool, *flags):
    done = run([PROGRAM, "estimate", *flags, "--json", "estimate.json"], tool.folder)
    assert done.returncode == 0, done.stderr
    return json.loads(tool.read("estimate.json"))


def slowed(value, key=""):
    if isinstance(value, dict):
        return {key: slowed(entry, key) for key, entry in value.items()}
    if isinstance(value, list):
        return [slowed(entry, key) for entry in value]
    is_time = isinstance(value, float) and re.search(r"(?<!per)_s$|^seconds$", key)
    return value * 100 if is_time else value


@pytest.mark.parametrize("name", ["suite", "step", "pipeline"])
def test_hardware_predicts_by_the_times_in_the_file(tool, name):
    def predicted(content):
        content = estimate(tool, *JOB.split(), "--hardware", tool.write("measured.json", content))
        return content["results"][0]["predicted_step_time_s"]

    assert predicted(slowed(fixture(name))) > 10 * predicted(fixture(name))


@pytest.mark.parametrize("name", ["collectives", "links", "slow-host", "nccl-tests", "imported", "estimate"])
def test_hardware_takes_figures_from_the_other_kinds(tool, name):
    hardware = estimate(tool, *JOB.split(), "--hardware", FIXTURES / f"{name}.json")["run"]["hardware"]
    if name == "estimate":
        assert leaves(fixture(name)["run"]["hardware"]).items() <= leaves(hardware).items()
    else:
        assert any(f"{name}.json" in source for source in hardware["sources"].values()), hardware


def test_a_config_and_a_hardware_file_mean_what_they_meant(tool):
    for name in ("config.toml", "hardware.toml"):
        shutil.copy(FIXTURES / name, tool.folder)
    old, new = fixture("configured"), estimate(tool, "--config", "config.toml")
    assert new["run"]["label"] == old["run"]["label"] == "from a file"
    assert leaves(old["run"]["hardware"]).items() <= leaves(new["run"]["hardware"]).items()
    for key in ("layout", "model", "bytes_by_group"):
        assert leaves(old["results"][0][key]).items() <= leaves(new["results"][0][key]).items()
