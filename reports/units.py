"""Numbers as people read them. A result file stores NaN as null."""

MISSING = "n/a"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if value < step - 0.5:
            return f"{value:.3g} {unit}" if value < 1000 else f"{value:.0f} {unit}"
        value /= step
    return f"{value:.3g} {units[-1]}"


def as_bytes(value: float | None) -> str:
    return MISSING if value is None else _scaled(value, 1000, ("B", "kB", "MB", "GB", "TB", "PB"))


def as_binary_bytes(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def as_seconds(value: float | None) -> str:
    return MISSING if value is None else _scaled(value * 1e9, 1000, ("ns", "µs", "ms", "s"))


def as_percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0%}"


def as_number(value: float | None, style: str = ".3g") -> str:
    return MISSING if value is None else format(value, style)
