"""How every flag reads a path, size, duration or share. tests/vectors/quantities.json states the rule."""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from pathlib import Path

QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z%]*)", re.ASCII)
SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + ending: 1024**power for power, prefix in enumerate("kmgt", 1) for ending in ("", "b", "ib")
}
DURATION_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _in_units(text: str, units: Mapping[str, int], expected: str) -> float:
    match = QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in units or (value := float(match[1]) * units[match[2]]) >= 2**63:
        raise ArgumentTypeError(f"needs {expected}, not '{text}'")
    return value


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("is empty")
    return Path(text)


def size(text: str) -> int:
    return int(_in_units(text, SIZE_UNITS, "a size such as 512, 64K or 1M"))


def duration(text: str) -> float:
    """In seconds."""
    return _in_units(text, DURATION_UNITS, "a duration such as 90, 30m or 8h")


def share(text: str) -> float:
    """80%, 80 and 0.8 are the same."""
    value = _in_units(text, {"": 1, "%": 1}, "a share such as 5% or 0.05")
    if text.endswith("%") or value >= 2:
        return value / 100
    if value > 1:
        raise ambiguous_share(text)
    return value


def ambiguous_share(text: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{text} could be {float(text):g}% or {float(text) * 100:g}%; give the % sign")
