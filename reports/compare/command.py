"""The `compare` command: its own flags, and its outputs."""

from argparse import ArgumentParser, Namespace

from .. import markdown
from ..commands import clear_outputs, in_folder, load_runs, tell
from ..outputs import Kind, as_json, as_utf8
from ..quantities import ambiguous_share, share, size
from ..results import BadInput, ExitCode, worst_code
from . import writers
from .differences import differences
from .verdict import compare, distinct_titles


def tolerance(text: str) -> float:
    """A bare 1 that was meant as 1% would let a run pass that takes twice as long."""
    value = share(text)
    if not text.endswith("%") and 0.5 <= float(text) <= 1:
        raise ambiguous_share(text)
    return value


def add_flags(compare: ArgumentParser) -> None:
    compare.add_argument(
        "--tolerance", type=tolerance, default=0.05, help="the slowdown that is allowed (5%%)"
    )
    compare.add_argument(
        "--min-bytes", type=size, default=0, metavar="BYTES", help="leave smaller sizes' times out"
    )


def run(arguments: Namespace) -> ExitCode:
    outputs = clear_outputs(arguments)
    if len(arguments.files) < 2:
        raise BadInput("compare needs a base and at least one new run: compare BASE NEW...")
    runs = load_runs(arguments)
    titles = distinct_titles(runs)
    comparisons = [
        compare(runs[0], new, title, arguments.tolerance, arguments.min_bytes)
        for new, title in zip(runs[1:], titles[1:], strict=True)
    ]
    files = []
    parts = comparisons, titles, differences(runs)
    tell(arguments, writers.as_text(*parts))
    if arguments.json:
        files.append((arguments.json, Kind.COMPARISON, as_json(writers.as_document(*parts))))
    if arguments.junit:
        files.append((arguments.junit, Kind.JUNIT, writers.as_junit(comparisons)))
    if arguments.markdown:
        files.append((arguments.markdown, Kind.SUMMARY, as_utf8(markdown.comparison_summary(*parts))))
    if arguments.out:
        from ..page.documents import comparison_files

        files += in_folder(arguments.out, comparison_files(*parts))
    outputs.write(files)
    if arguments.out:
        tell(arguments, f"Report: {arguments.out.absolute() / 'compare.html'}")
    return worst_code([comparison.exit_code for comparison in comparisons])
