import argparse
import sys
from pathlib import Path

from .figures import timeline_figure, to_png
from .page import write_report
from .results import BadInput, load_run

BAD_USAGE = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="shardbench")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="write report.html and its figures")
    report.add_argument("files", type=Path, nargs="+")
    report.add_argument("--out", type=Path, required=True)
    timeline = commands.add_parser("timeline", help="draw the result of `shardbench schedule`")
    timeline.add_argument("files", type=Path, nargs=1)
    timeline.add_argument("--out", type=Path, required=True)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    try:
        runs = [load_run(path) for path in arguments.files]
        if arguments.command == "report":
            write_report(runs, arguments.out)
        else:
            arguments.out.write_bytes(to_png(timeline_figure(runs[0].measured("schedule")[0])))
    except (BadInput, OSError) as error:
        print(f"shardbench: error: {error}", file=sys.stderr)
        return BAD_USAGE
    return 0


if __name__ == "__main__":
    sys.exit(main())
