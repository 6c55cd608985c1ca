"""Opens whatever the user names: a result file, its folder, another tool's log, or a folder of logs."""

import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from .codec import Malformed, from_json, is_number
from .hardware import PRESETS, Hardware, preset
from .logs import all_reduce_bench, deepspeed, imb, nccl_json, nccl_text, nvbandwidth, osu, perftest
from .logs.convert import run_from_sweeps
from .logs.folders import NoRun, as_one_campaign, logs_in
from .logs.job_failures import with_job_failures
from .logs.sweep import MOST_ROWS, Hints, Sweep
from .records import HardwareFigures, ResultFile
from .results import BadInput, Run
from .units import listed

MOST_BYTES = 256 << 20
MOST_LEVELS = 32
STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*[\[\]{"])')  # a log may start with "[1,0]<stdout>:"

READERS = (nccl_text, osu, imb, all_reduce_bench, deepspeed, perftest, nvbandwidth)


def _read_text(path: Path) -> str:
    try:
        too_large = path.stat().st_size > MOST_BYTES
        with path.open("rb") as file:
            data = b"" if too_large else file.read(MOST_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if too_large or len(data) > MOST_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    if data.startswith(b"\x1f\x8b"):
        raise BadInput(f"{path} is compressed; unpack it with gunzip first")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        raise NoRun(f"{path} is empty", is_ominous=True)
    return text


def _is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MOST_LEVELS + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return bool(containers)


def _parse_json(path: Path, text: str) -> Any:
    too_deep = BadInput(f"{path} is nested deeper than the limit of {MOST_LEVELS} levels")
    try:
        document = json.loads(text, parse_constant=lambda _: None)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{path} is empty, cut off or not JSON: {error}") from error
    if _is_too_deep(document):
        raise too_deep
    return document


def _read_log(path: Path, text: str) -> list[Sweep]:
    sweeps = [sweep for reader in READERS for sweep in reader.read(path, text)]
    if sum(len(sweep.rows) for sweep in sweeps) > MOST_ROWS:
        raise BadInput(f"{path} has more than the limit of {MOST_ROWS:,} rows")
    return with_job_failures(path, sorted(sweeps, key=lambda sweep: sweep.line), text)


def _read_results(path: Path, document: object) -> Run:
    if not isinstance(document, dict) or "schema" not in document:
        raise NoRun(
            f"{path} is JSON, but neither a shardbench result file nor one of nccl-tests", is_harmless=True
        )
    schema, known = document["schema"], ResultFile.schema
    if schema != known:
        advice = "; a newer shardbench wrote it" if is_number(schema) and schema > known else ""
        raise BadInput(f"{path} has schema {schema!r:.40}, and this version reads schema {known}{advice}")
    content = from_json(ResultFile, document)
    return Run(path, content.run, content.results, content.findings, content.hosts)


def _only_starts_as_json(error: BaseException | None) -> bool:
    """As a log may. A file that breaks off further on is JSON that was cut."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg == "Extra data" or "\n" not in error.doc[: error.pos].lstrip()


def _read(path: Path) -> Run | list[Sweep]:
    text = _read_text(path)
    if not STARTS_AS_JSON.match(text):
        if sweeps := _read_log(path, text):
            return sweeps
        problem = "is not a shardbench result file, and holds no output of nccl-tests or OSU, or of the like"
        raise NoRun.of_text(f"{path} {problem}", text)
    try:
        document = _parse_json(path, text)
    except BadInput as error:
        sweeps = _read_log(path, text) if _only_starts_as_json(error.__cause__) else []
        if any(sweep.rows or sweep.columns or sweep.settings for sweep in sweeps):
            return sweeps
        raise
    try:
        if nccl_json.recognises(document):
            return [nccl_json.read(path, document)]
        return _read_results(path, document)
    except Malformed as error:
        raise BadInput(f"{path}: {error}") from error


def file_of(path: Path) -> Path:
    return path / "results.json" if os.path.isdir(path) else path  # Path.is_dir() can raise


def _sweeps_of(paths: list[Path]) -> list[Sweep]:
    sweeps: list[Sweep] = []
    without_run: dict[Path, NoRun] = {}
    for named in paths:
        for path in logs_in(named) if os.path.isdir(named) else [named]:
            try:
                content = _read(path)
            except NoRun as refusal:
                if path == named and not refusal.is_harmless:
                    raise
                without_run[path] = refusal
                continue
            if isinstance(content, Run):
                raise BadInput(f"{path} is a result file already; `report` and `compare` take it as it is")
            sweeps += content
    if not sweeps:
        no_log = BadInput(f"{paths[0]} holds neither a results.json nor a log of a benchmark")
        raise without_run.get(paths[0], no_log)
    return as_one_campaign(sweeps, without_run)


def import_logs(paths: list[Path], hints: Hints) -> Run:
    run = run_from_sweeps(_sweeps_of(paths), hints)
    run.facts.label = listed((path.absolute().name for path in dict.fromkeys(paths)), 3)
    run.facts.command = shlex.join(["shardbench", "import", *map(str, dict.fromkeys(paths))])
    return run


def load_run(path: Path, hints: Hints) -> Run:
    if os.path.isdir(path) and not os.path.lexists(file_of(path)):
        return replace(import_logs([path], hints), path=path)
    content = _read(file_of(path))
    return content if isinstance(content, Run) else run_from_sweeps(content, hints)


def load_hardware(name: str) -> Hardware:
    """A preset, or the description that a result file holds."""
    if hardware := preset(name):
        return hardware
    if not os.path.exists(name) or name.endswith(".toml"):
        raise BadInput(
            f"--hardware {name}: give one of {', '.join(PRESETS['gpus'])}, perhaps ending in "
            f"-{', -'.join(PRESETS['networks'])}; or a result file, which "
            "`estimate --hardware FILE.toml --json` makes of a TOML file"
        )
    described = load_run(Path(name), Hints()).facts.hardware
    try:
        figures = from_json(HardwareFigures, described.extra if described else {})
    except Malformed as error:
        raise BadInput(f"{name}: run.hardware.{error}") from error
    if not (described and (figures.inside_node.gbs or figures.between_nodes.gbs)):
        raise BadInput(f"--hardware {name}: that file gives no rate of a link")
    return Hardware(
        described.name or name,
        figures.inside_node.gbs,
        figures.between_nodes.gbs,
        figures.host_to_device_gbs,
        figures.adapter_gbs,
        figures.ranks_per_node,
        figures.hosts_per_node or 1,
    )
