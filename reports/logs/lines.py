"""Takes off what launchers, terminals and chat windows add to a program's output."""

import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_LINE = 2000  # no line of a table is longer, and this bounds the work of every pattern

NUMBER = r"(?:-?\d+(?:\.\d+)?(?:[eE][+-]\d{1,3})?|-?nan|-?inf)"
COLOUR = re.compile(r"(?:\x1b|\^\[|\ufffd)\[[0-9;?]*[A-Za-z]|[\x00\ufeff\u200b]")
DATE = r"[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \d{4}"
# Open MPI tags every piece of output, and a row is written in several pieces.
TAG = re.compile(rf"(?:{DATE})?\[([^\[\]\s]{{1,200}})\](?:\[[^\[\]\s]{{1,200}}\])?<std(?:out|err|diag)>:")
ISO_TIME = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
SYSLOG = rf"(?:[A-Z][a-z]{{2}} \d\d? )?{ISO_TIME} [\w.-]{{1,200}} [\w./@-]{{1,200}}(?:\[\d+\])?:"
KUBERNETES = rf"{ISO_TIME} std(?:out|err) [FP]"
LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR)"
LOGGER = r"[\w.:]{1,200}"
PYTHON_LOGGING = rf"{ISO_TIME}(?: [-|])?(?: {LOGGER} [-|])? {LEVEL}(?: [-|] {LOGGER}(?= [-|] ))?(?: [-|])?"
STAMP = re.compile(
    rf"\s*(?:(?:{KUBERNETES}|{PYTHON_LOGGING}|{SYSLOG}|\[?{ISO_TIME}\]?|{DATE}):?(?=\s|$)|{LEVEL}:[\w.]+:|>+)"
)
# srun's "0:", pdsh's "node1:", MPICH's "[0]", torchrun's "[rank0]:", Ray's "(worker pid=1)", compose's "a |"
SOURCE = re.compile(
    r"\s*(\[[^\[\]]{1,200}\]:?|[\w.-]{1,200}:(?=\s|$|#)|\([^()]{0,200}pid=[^()]{1,80}\)|[\w.-]+ +\|)"
)
COMMENT_SIGNS = re.compile(r"^[\s>]*(?:\\?#+)?\s*")
LINE = re.compile(r"([^\r\n]*)(\r*\n|\r|$)")
# A run that dies in mid-row leaves no line end before the next run's first comment.
BEFORE_COMMENT = re.compile(r"(?<=[^\s>\\#]) ?(?=# )")


class Line(NamedTuple):
    number: int
    source: str  # who wrote it, if a launcher said so
    text: str  # without prefixes, tags or a leading '#'
    whole: str  # with its prefixes, which may be part of a message
    is_comment: bool
    is_ended: bool  # else the file may have been cut in it


def _without_prefixes(text: str) -> tuple[str, str]:
    sources = []
    while match := (STAMP.match(text) if ":" in text else None) or SOURCE.match(text):
        if match.re is SOURCE:
            sources.append(match[1])
        text = text[match.end() :]
    return " ".join(sources), text


def clean_lines(text: str) -> Iterator[Line]:
    for number, match in enumerate(LINE.finditer(text), 1):
        whole = match[1][:LONGEST_LINE]
        if not (whole.isascii() and whole.isprintable()) or "^[" in whole:
            whole = COLOUR.sub("", whole)
        tag = TAG.search(whole) if "<std" in whole else None
        whole = " ".join((TAG.sub(" ", whole) if tag else whole).split())
        source, rest = _without_prefixes(whole)
        for piece in BEFORE_COMMENT.split(rest) if rest.find("# ", 1) > 0 else (rest,):
            bare = COMMENT_SIGNS.sub("", piece)
            if bare or (source and not piece):  # "ERROR:" looks like a prefix
                is_comment = "#" in piece[: len(piece) - len(bare)]
                yield Line(number, tag[1] if tag else source, bare, whole, is_comment, bool(match[2]))
