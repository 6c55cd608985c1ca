"""Imports logs without the command line, which is quicker."""

from pathlib import Path

from support import ROOT

from reports.hardware import preset
from reports.inputs import import_logs
from reports.logs.sweep import Hints

LOGS = ROOT / "tests/fixtures/logs"


def text_of(name):
    return (LOGS / f"{name}.log").read_text()


def run_of(folder: Path, logs, hardware=None):
    """`logs` is one text, or several by the names of their files."""
    for name, text in ({"run.log": logs} if isinstance(logs, str) else logs).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    path = folder / "run.log" if isinstance(logs, str) else folder
    return import_logs([path], Hints(hardware=preset(hardware) if hardware else None))


def alarms(run):
    return sorted((blame.code, *blame.hosts) for blame in run.blames if blame.severity != "info")


def hosts_with(run, verdict):
    return sorted(host.name for host in run.hosts if host.verdict == verdict)
