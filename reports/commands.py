"""What each command does. Pages are imported late, so that the rest needs only the standard library."""

import sys
from argparse import Namespace
from pathlib import Path

from . import markdown
from .findings import Level, as_lines, findings_of
from .inputs import file_of, import_logs, load_run
from .logs.sweep import Hints
from .outputs import Kind, Output, Outputs, as_json, as_utf8, is_of_kind, page_and_figures, say
from .overview import overview_of
from .records import ResultFile, Schedule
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
    return Outputs(older, map(file_of, arguments.files))


def load_runs(arguments: Namespace) -> list[Run]:
    return [load_run(path, Hints(arguments.collective, arguments.ranks)) for path in arguments.files]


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


def import_files(arguments: Namespace) -> ExitCode:
    for path in arguments.files:  # refused first, since the output may then have been meant as another input
        if is_of_kind(path, Kind.RESULTS):
            import_logs([path], Hints(arguments.collective, arguments.ranks))
    outputs = clear_outputs(arguments)
    run = import_logs(arguments.files, Hints(arguments.collective, arguments.ranks))
    if arguments.label:
        run.facts.label = arguments.label
    if arguments.json:
        content = as_json(ResultFile(run=run.facts, results=run.results))
        outputs.write([(arguments.json, Kind.RESULTS, content)])
    lines = []
    for sweep in run.facts.sweeps:
        what = (sweep.collective or "an unnamed collective") + " (inferred)" * sweep.inferred
        what += f" on {counted(sweep.ranks, 'rank')}" if sweep.ranks else ""
        what += f", {counted(sweep.rows, 'row')}"
        what += "" if sweep.avg_busbw_gbs is None else f", average bus bandwidth {sweep.avg_busbw_gbs:g} GB/s"
        lines.append(one_line(f"{sweep.file}, line {sweep.line}: {sweep.tool} {what}"))
    lines += as_lines([finding for finding in findings_of(run) if finding.level < Level.GOOD])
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
