"""The command that started a benchmark. It may hold secrets, so only counts, sizes and hosts are taken."""

import re
from dataclasses import dataclass

from .lines import Line

LAUNCHER = r"srun|mpirun|mpiexec(?:\.hydra)?|mpirun_rsh|prterun|aprun|torchrun|deepspeed"
PROGRAM = (
    r"osu_(?!hello|init)\w+|IMB-[\w-]+|[a-z_]+_perf(?:_mpi)?|ib_[a-z]+_(?:bw|lat)|nvbandwidth"
    r"|all_reduce_bench\.py|ds_bench|run_all\.py"
)
IS_LAUNCHER, IS_PROGRAM = re.compile(LAUNCHER), re.compile(PROGRAM)
PROMPT = re.compile(r"(?:\++|.*[$#])(?: \w+=\S*)*")  # or the shell's trace, and then variables
ONLY_ASKS = {"-h", "--help", "--version", "--list"}
HOST = re.compile(r"[A-Za-z0-9][\w.-]*")


def flag_value(words: list[str], pattern: str, *names: str) -> str | None:
    match = re.search(rf" (?:{'|'.join(names)})[ =]?({pattern})(?= )", f" {' '.join(words)} ")
    return match[1] if match else None


@dataclass(frozen=True)
class Launch:
    before: list[str]
    flags: list[str] | None  # the launcher's, if there is one
    program: str
    arguments: list[str]

    @property
    def is_a_command(self) -> bool:
        """As opposed to a mention of the program."""
        return self.flags is not None or bool(
            PROMPT.fullmatch(" ".join(self.before)) and not ONLY_ASKS.intersection(self.arguments)
        )

    @property
    def ranks(self) -> int | None:
        def count(*names: str) -> int:
            return int(flag_value(self.flags or [], r"\d{1,7}", *names) or 0)

        on_nodes = count("-N", "--nodes") * count("--ntasks-per-node")
        return count("-np", "--np", "-n", "--ntasks") or on_nodes or None

    @property
    def hosts(self) -> list[str]:
        listed = flag_value(self.flags or [], r"[^\s-]\S*", "-H", "--?hosts?(?=[ =])", "-w", "--nodelist")
        names = [name.partition(":")[0] for name in (listed or "").split(",")]
        return list(dict.fromkeys(names)) if all(map(HOST.fullmatch, names)) else []


def launch_in(line: Line) -> Launch | None:
    words = line.text.split()
    names = [word.rpartition("/")[2] for word in words]
    launcher = next((index for index, name in enumerate(names) if IS_LAUNCHER.fullmatch(name)), None)
    for index in range(launcher or 0, len(words)):
        if IS_PROGRAM.fullmatch(names[index]):
            flags = None if launcher is None else words[launcher + 1 : index]
            before = words[: index if launcher is None else launcher]
            return Launch(before, flags, names[index], words[index + 1 :])
    return None
