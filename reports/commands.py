"""What each command does. Pages are imported late, so that the rest needs only the standard library."""

import gc
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import markdown
from .findings import MOST_LINES, Level, as_lines, findings_of
from .inputs import file_of, import_logs, load_hardware, load_run
from .logs.sweep import Hints
from .outputs import Kind, Output, Outputs, as_json, as_utf8, is_of_kind, page_and_figures, say
from .overview import hosts_in_brief, overview_of
from .records import ResultFile, Schedule, SweepSummary
from .results import BadInput, ExitCode, Run, worst_code
from .units import counted, one_line

PAGES = {"report": "report.html", "compare": "compare.html"}


def _named_outputs(arguments: Namespace) -> list[Output]:
    document = Kind.COMPARISON if arguments.command == "compare" else Kind.RESULTS
    kinds = {"json": document, "junit": Kind.JUNIT, "markdown": Kind.SUMMARY}
    return [(path, kind) for flag, kind in kinds.items() if (path := getattr(arguments, flag, None))]


def clear_outputs(arguments: Namespace) -> Outputs:
    older = _named_outputs(arguments)
    if out := getattr(arguments, "out", None):
        page = PAGES.get(arguments.command)
        older += page_and_figures(out / page) if page else [(out, Kind.PNG)]
    inputs = arguments.files if arguments.command == "import" else [*map(file_of, arguments.files)]
    hardware = getattr(arguments, "hardware", None)
    return Outputs(older, inputs + [file_of(Path(hardware))] if hardware else inputs)


def _hints(arguments: Namespace) -> Hints:
    hardware = None if arguments.hardware is None else load_hardware(arguments.hardware)
    return Hints(arguments.collective, arguments.ranks, hardware)


def load_runs(arguments: Namespace) -> list[Run]:
    hints = _hints(arguments)
    return [load_run(path, hints) for path in arguments.files]


def in_folder(folder: Path, files: dict[str, bytes]) -> list[tuple[Path, Kind, bytes]]:
    return [
        (folder / name, Kind.PAGE if name in PAGES.values() else Kind.FIGURE, content)
        for name, content in files.items()
    ]


def tell(arguments: Namespace, text: str) -> None:
    say(text, sys.stderr if Path("/dev/stdout") in dict(_named_outputs(arguments)) else sys.stdout)


def report(arguments: Namespace) -> ExitCode:
    if not arguments.out and not arguments.markdown:
        raise BadInput("report needs --out DIR, --markdown FILE, or both")
    outputs = clear_outputs(arguments)
    runs = load_runs(arguments)
    overviews = [overview_of(run) for run in runs]
    files = []
    if arguments.out:
        from .page.documents import report_files

        files += in_folder(arguments.out, report_files(runs, overviews))
    if arguments.markdown:
        summary = "\n".join(map(markdown.run_summary, overviews))
        files.append((arguments.markdown, Kind.SUMMARY, as_utf8(summary)))
    outputs.write(files)
    if arguments.out:
        tell(arguments, f"Report: {arguments.out.absolute() / 'report.html'}")
    return worst_code([run.exit_code for run in runs]) if arguments.check else ExitCode.PASSED


def _sweep_lines(sweeps: Sequence[SweepSummary]) -> list[str]:
    lines = []
    for sweep in sweeps[:MOST_LINES]:
        what = " ".join(filter(None, (sweep.tool, sweep.collective or "without a named test", sweep.call)))
        what += " (inferred)" * sweep.inferred
        what += f" on {counted(sweep.ranks, 'rank')}" if sweep.ranks else ""
        what += f", {counted(sweep.rows, 'row')}"
        what += "" if sweep.avg_busbw_gbs is None else f", average bus bandwidth {sweep.avg_busbw_gbs:g} GB/s"
        lines.append(one_line(f"{sweep.file}, line {sweep.line}: {what}"))
        if sweep.reference and f"  {sweep.reference}" not in lines:
            lines.append(one_line(f"  {sweep.reference}"))
    return lines + [f"and {len(sweeps) - MOST_LINES:,} more runs"] * (len(sweeps) > MOST_LINES)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Results hold no cycles, and the collector's passes over them would cost more the more there are."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collecting()
def import_files(arguments: Namespace) -> ExitCode:
    for path in arguments.files:  # refused first, since the output may then have been meant as another input
        if is_of_kind(path, Kind.RESULTS):
            import_logs([path], Hints())
    outputs = clear_outputs(arguments)
    run = import_logs(arguments.files, _hints(arguments))
    if arguments.label:
        run.facts.label = arguments.label
    if arguments.json:
        content = ResultFile(run=run.facts, findings=run.blames, hosts=run.hosts, results=run.results)
        outputs.write([(arguments.json, Kind.RESULTS, as_json(content))])
    lines = _sweep_lines(run.facts.sweeps)
    lines += as_lines([finding for finding in findings_of(run) if finding.level < Level.GOOD])
    lines += [one_line(f"hosts: {hosts_in_brief(run.hosts)}")] * bool(run.hosts)
    destination = f"written to {arguments.json}" if arguments.json else "--json FILE would keep them"
    lines.append(f"verdict: {run.verdict} ({counted(len(run.results), 'result')}; {destination})")
    tell(arguments, "\n".join(lines))
    return run.exit_code if arguments.check else ExitCode.PASSED


def timeline(arguments: Namespace) -> ExitCode:
    from .figures.timelines import schedule_figure

    outputs = clear_outputs(arguments)
    run = load_runs(arguments)[0]
    picture = next(filter(None, map(schedule_figure, run.measured(Schedule))), None)
    if not picture:
        raise BadInput(f"{run.path} holds no schedule with a timeline")
    outputs.write([(arguments.out, Kind.PNG, picture.png)])
    return ExitCode.PASSED
