"""Reads result files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCHEMA = 1
STATUSES = ("pass", "fail", "slow", "skip", "error")

Result = dict[str, Any]


class BadInput(Exception):
    """A file that is not a result file. The message names it and the cause."""


@dataclass(frozen=True)
class Run:
    path: Path
    facts: dict[str, Any]
    results: list[Result]

    @property
    def title(self) -> str:
        return str(self.facts.get("label") or self.path.name)

    @property
    def problems(self) -> list[Result]:
        return [result for result in self.results if result["status"] in ("fail", "error", "slow")]

    @property
    def verdict(self) -> str:
        """The file's own verdict, unless its content contradicts a pass."""
        stated = str(self.facts.get("verdict", "incomplete"))
        if stated == "pass" and self.problems:
            return "fail"
        return "incomplete" if stated == "pass" and not self.facts.get("completed") else stated

    def with_status(self, status: str) -> list[Result]:
        return [result for result in self.results if result["status"] == status]

    def measured(self, kind: str) -> list[Result]:
        return [r for r in self.results if r["kind"] == kind and r["status"] not in ("skip", "error")]


def load_run(path: Path) -> Run:
    try:
        document = json.loads(path.read_bytes())  # as bytes, so that a BOM or UTF-16 is detected
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is empty, cut off or not JSON: {error}") from error

    if not isinstance(document, dict) or "schema" not in document:
        raise BadInput(f"{path} is not a shardbench result file: it has no 'schema'")
    if document["schema"] != SCHEMA:
        raise BadInput(f"{path} has schema {document['schema']!r}, and this version reads schema {SCHEMA}")
    facts, results = document.get("run"), document.get("results")
    if not isinstance(facts, dict) or not isinstance(results, list):
        raise BadInput(f"{path} lacks 'run' or 'results'")
    for index, result in enumerate(results):
        if (
            not isinstance(result, dict)
            or not {"kind", "name"} <= result.keys()
            or result.get("status") not in STATUSES
        ):
            raise BadInput(f"{path}: result {index} lacks a 'kind', a 'name' or a known 'status'")
    return Run(path, facts, results)
