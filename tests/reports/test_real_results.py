"""What the program really writes: it fits the schema, keeps what version 1 wrote, and can be read."""

import csv
import json
import re
import shlex
import shutil
import socket
import sys
from xml.etree import ElementTree

import pytest
from made_up_results import collective, document, step, verify
from support import FIXTURES, PROGRAM, check_schema, command_line, figures_of, fixture, run, tool  # noqa: F401

# Each repeats the command of the fixture of its name, on this many ranks.
RUNS = dict.fromkeys(
    ("verify", "patterns", "self-test", "threshold", "links", "step", "pipeline", "suite"), 2
)
RUNS |= {"collectives": 3}
RUNS |= dict.fromkeys(("failing", "estimate", "plan", "schedule", "info", "refused", "configured"))
UNSTEADY_KEYS = {"warning", "note", "fits", "cpu_numa_nodes"}  # they depend on the machine, or on its timing


def paths(value, path):
    yield path
    if isinstance(value, list):
        for entry in value:
            yield from paths(entry, path)
    elif isinstance(value, dict):
        for key in value.keys() - UNSTEADY_KEYS:
            yield from paths(value[key], f"{path}.{key}")


def keys_of(content):
    in_results = {path for result in content["results"] for path in paths(result, result["kind"])}
    return in_results | {f"run.{key}" for key in content["run"].keys() - UNSTEADY_KEYS}


@pytest.mark.parametrize("name", RUNS)
def test_each_command_gives_the_cases_and_keys_that_it_gave_in_version_1(tool, name):
    old = fixture(name)
    for settings in FIXTURES.glob("*.toml"):
        shutil.copy(settings, tool.folder)
    words = shlex.split(old["run"]["command"])[1:]
    # It holds CPU ranks to a GPU's rates, so one wait for a core would decide the exit code.
    words += ["--allow", "below-reference"] * (name == "collectives")
    command = command_line(words, RUNS[name])
    variables = {key: value for key, value in old["run"].get("environment", {}).items() if "NCCL" in key}
    done = run(command, tool.folder, **variables)
    assert done.returncode == old["run"]["exit_code"], done.stdout + done.stderr
    file = "results/results.json" if name == "suite" else f"{name}.json"
    new = check_schema(json.loads(tool.read(file)))
    assert keys_of(old) - keys_of(new) == set()

    assert tool("report", file, "--markdown=s.md", "--out=out", "--check") == done.returncode, tool.err
    assert {path.stem for path in tool.folder.glob("out/*.png")} == figures_of(name)
    code = tool("compare", FIXTURES / f"{name}.json", file, "--tolerance=1e9%")
    has_nothing_that_passed = name in ("info", "refused")
    assert code == (2 if has_nothing_that_passed else done.returncode), tool.out


def test_the_programs_own_table_is_imported_as_a_cpus(tool):
    arguments = "collectives --collective reduce_scatter -e 16K -n 2 --format nccl-tests --json run.json"
    table = run(command_line(arguments, 2), tool.folder).stdout
    assert tool("import", tool.write("run.log", table), "--json=log.json") == 0
    own, imported = (json.loads(tool.read(name)) for name in ("run.json", "log.json"))
    assert [r["name"] for r in imported["results"]] == [r["name"] for r in own["results"]]
    assert (imported["run"]["backend"], imported["run"]["warnings"]) == ("cpu", [])


@pytest.mark.parametrize("hostile_host", [False, True])
def test_hostile_names_stay_text_in_every_output(tool, hostile_host):
    label, host = '=cmd|"a",<b>&$c$', '=1+<i>"$&,'
    command = command_line(
        "collectives --collective sendrecv -e 1K -n 1 --json r.json --junit r.xml --csv r.csv"
    )
    command += ["--label", label]
    # In a namespace of its own, the process can have any host name.
    rename = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
    if hostile_host:
        if not shutil.which("unshare") or run(["unshare", "--uts", "true"], tool.folder).returncode:
            pytest.skip("naming a host needs root and unshare")
        command = ["unshare", "--uts", sys.executable, "-c", rename, host, *command]
    done = run(command, tool.folder)
    assert done.returncode == 0, done.stderr

    assert ElementTree.parse(tool.folder / "r.xml").find("testsuite").get("name") == label
    row = next(csv.DictReader(tool.read("r.csv").splitlines()))
    assert row["label"] == "'" + label
    assert row["slowest_host"] == ("'" + host if hostile_host else socket.gethostname())
    assert tool("report", "r.json", "--out=out") == 0
    assert not re.search("<b>|<i>", tool.read("out/report.html"))


@pytest.mark.parametrize("command", ["report", "compare", "import"])
def test_the_program_and_the_package_have_the_same_flags(tool, command):
    with pytest.raises(SystemExit):
        tool(command, "--help")
    ours = tool.capsys.readouterr().out
    theirs = run([PROGRAM, command, "--help"], tool.folder, SHARDBENCH_PYTHON="/no/python").stdout
    assert set(re.findall(r"--[a-z-]+", ours)) == set(re.findall(r"--[a-z-]+", theirs))


def test_the_program_passes_exit_codes_on(tool):
    tool.write("base.json", document([verify(), step()]))
    runs = {0: [verify(), step()], 1: [step()], 3: [verify(), step(seconds=2)], 2: [collective(8)]}
    for code, results in runs.items():
        new = tool.write("-new file.json", document(results))
        assert (
            run([PROGRAM, "compare", "--tolerance", "10%", "base.json", f"./{new}"], tool.folder).returncode
            == code
        )
