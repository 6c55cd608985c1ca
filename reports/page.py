"""Writes report.html: one file that opens offline, with each figure beside it as a PNG too."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from . import units
from .figures import DTYPES, figures_of, pattern_of, to_png
from .results import BadInput, Result, Run

CAVEATS = {
    "measured on cpu": "This run used CPUs. It says nothing about any GPU.",
    "stand-in": "This run used the stand-in for the GPU libraries. No time here is a GPU's.",
    "measured on a shared GPU": "With --share-gpu the checks cover no real link, and the times mean nothing.",
    "predicted": "Nothing here was measured: the figures come from a recording of the step, or a simulation.",
}


def verification_matrix(run: Run) -> dict[str, dict[str, Result]]:
    matrix: dict[str, dict[str, Result]] = {}
    for result in run.measured("verify"):
        matrix.setdefault(pattern_of(result), {})[result["dtype"]] = result
    return matrix


def best_bandwidths(run: Run) -> list[dict[str, Any]]:
    results = run.measured("collective")
    rows = []
    for name in dict.fromkeys(result["collective"] for result in results):
        own = [result for result in results if result["collective"] == name]
        rows.append(
            {
                "name": name,
                "best": max(own, key=lambda result: result["busbw_gbs"]),
                "quickest": min(own, key=lambda result: result["time_s"]),
                "wrong": sum(result["wrong"] for result in own),
            }
        )
    return rows


def section_of(run: Run, prefix: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the template shows of one run, and its figures by file name."""
    images = {kind: to_png(figure) for kind, figure in figures_of(run)}
    section = {
        "run": run,
        "caveat": CAVEATS.get(run.facts.get("origin", "")),
        "devices": Counter(device["name"] for device in run.facts.get("devices", [])),
        "matrix": verification_matrix(run),
        "bandwidths": best_bandwidths(run),
        "images": {kind: base64.b64encode(png).decode() for kind, png in images.items()},
    }
    return section, {f"{prefix}{kind}.png": png for kind, png in images.items()}


def write_report(runs: list[Run], folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=units.as_bytes,
        size=units.as_binary_bytes,
        seconds=units.as_seconds,
        percent=units.as_percent,
        number=units.as_number,
    )
    bodies = []
    files: dict[str, bytes] = {}
    for number, run in enumerate(runs, 1):
        try:
            section, images = section_of(run, f"run{number}-" if len(runs) > 1 else "")
            bodies.append(environment.get_template("run.html").render(section, dtypes=DTYPES))
        except (KeyError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
            raise BadInput(
                f"{run.path}: a result lacks a key, or has one of the wrong type ({error!r})"
            ) from error
        files.update(images)
    files["report.html"] = (
        environment.get_template("report.html").render(runs=runs, bodies=bodies).encode(errors="replace")
    )

    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
