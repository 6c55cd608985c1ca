"""The `compare` command: its own flags, and its outputs."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from itertools import combinations

from .. import markdown
from ..commands import clear_outputs, in_folder, load_runs, tell
from ..outputs import Kind, as_json, as_utf8
from ..quantities import ambiguous_share, path, share, size
from ..results import BadInput, ExitCode, Run, worst_code
from ..units import counted
from . import writers
from .differences import differences, is_other_hardware, is_same_run
from .ranking import ranking_of
from .verdict import Comparison, compare, distinct_titles


def tolerance(text: str) -> float:
    """A bare 1 that was meant as 1% would let a run pass that takes twice as long."""
    value = share(text)
    if not text.endswith("%") and 0.5 <= float(text) <= 1:
        raise ambiguous_share(text)
    return value


def prices(text: str) -> list[float]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", word) and float(word) for word in words):
        raise ArgumentTypeError(f"needs a price above 0 for each file, such as 1.29,2.49, not '{text}'")
    return list(map(float, words))


def add_flags(compare: ArgumentParser) -> None:
    compare.add_argument(
        "--prices", type=prices, default=[], metavar="P,P", help="of a GPU-hour, for each file"
    )
    compare.add_argument(
        "--new", type=path, metavar="FILE", help="the new run; all other files are baselines"
    )
    compare.add_argument("--tolerance", type=tolerance, help="the slowdown that is allowed (5%%)")
    compare.add_argument(
        "--min-bytes", type=size, default=0, metavar="BYTES", help="leave smaller sizes' times out"
    )


def _baselines(runs: list[Run], new: Run) -> list[Run]:
    """A pattern such as nightly/*.json may catch the new run too, which would then vouch for itself."""
    bases = [run for run in runs if not is_same_run(run, new)] or runs[:1]
    for one, other in combinations(bases, 2):
        if is_other_hardware(one, other):
            raise BadInput(f"the baselines {one.path} and {other.path} differ in devices, hosts or ranks")
    return bases


def _comparisons(runs: list[Run], titles: list[str], arguments: Namespace) -> list[Comparison]:
    settings = arguments.tolerance, arguments.min_bytes
    if not arguments.new:
        news = zip(runs[1:], titles[1:], strict=True)
        return [compare(runs[:1], new, (titles[0], title), *settings) for new, title in news]
    bases = _baselines(runs[:-1], runs[-1])
    name = f"{len(bases)} baselines" if len(bases) > 1 else titles[runs.index(bases[0])]
    return [compare(bases, runs[-1], (name, titles[-1]), *settings)]


def run(arguments: Namespace) -> ExitCode:
    arguments.files += [arguments.new] if arguments.new else []
    outputs = clear_outputs(arguments)
    if len(arguments.files) < 2:
        raise BadInput("compare needs a base and at least one new run: compare BASE NEW...")
    if len(arguments.prices) not in (0, len(arguments.files)):
        given = counted(len(arguments.prices), "price")
        raise BadInput(f"--prices has {given} for {len(arguments.files)} files; give one for each, in order")
    runs = load_runs(arguments)
    titles = distinct_titles(runs)
    comparisons = _comparisons(runs, titles, arguments)
    files = []
    parts = comparisons, titles, differences(runs)
    ranking = ranking_of(runs, titles, arguments.prices)
    tell(arguments, writers.as_text(*parts, ranking))
    if arguments.json:
        files.append((arguments.json, Kind.COMPARISON, as_json(writers.as_document(*parts))))
    if arguments.junit:
        files.append((arguments.junit, Kind.JUNIT, writers.as_junit(comparisons)))
    if arguments.markdown:
        files.append(
            (arguments.markdown, Kind.SUMMARY, as_utf8(markdown.comparison_summary(*parts, ranking)))
        )
    if arguments.out:
        from ..page.documents import comparison_files

        files += in_folder(arguments.out, comparison_files(*parts, ranking))
    outputs.write(files)
    if arguments.out:
        tell(arguments, f"Report: {arguments.out.absolute() / 'compare.html'}")
    return worst_code([comparison.exit_code for comparison in comparisons])
