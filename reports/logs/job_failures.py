"""Reads what stands around the runs: NCCL's messages, and the signs of a job that died or never started.

Some messages mean that anywhere. Between runs and after the last, so does any talk of failure, unless it was
also heard before the first run, which outlived it. So does a launcher that speaks after the last run.
"""

import re
from bisect import bisect_right
from pathlib import Path

from .launches import LAUNCHER, PROGRAM, launch_in
from .lines import Line, clean_lines
from .nccl_messages import by_any_name
from .sweep import Sweep

SIGNAL = r"(?:Killed|Terminated|Aborted|Hangup|Bus error|Illegal instruction|Floating point exception)\b"
# A shell repeats the command after the signal's name. That may hold secrets, so the match ends before it.
JOB_FAILURE = re.compile(
    rf"(?:^|line \d+: \d+ |\[\d+\][+-]? ){SIGNAL}|Segmentation fault"
    r"|\^C|^\x03|\x03$|KeyboardInterrupt"
    r"|(?:srun|sbatch|salloc): (?:error: |fatal: |interrupt|Job step aborted|Force Terminated).*"
    r"|slurmstepd.{0,40}: error: .*?(?:CANCELLED|DUE TO|(?i:oom.kill|being killed)|execve).*"
    r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED.*"
    r"|PBS: job killed.*|TERM_(?:RUNLIMIT|MEMLIMIT|OWNER|ADMIN)\b.*"
    r"|(?:mpirun|mpiexec|prterun|ORTE|PRTE) "
    r"(?:noticed|(?:has )?detected|has exited|has lost|was unable|could not).*"
    r"|(?:ORTE|PRTE) daemon has.*|Remote daemon ?:.*|There are not enough slots.*"
    r"|\[(?:mpiexec@|proxy:).*(?:error|unable)"
    r"|The user-provided time limit.*|Primary job terminated.*"
    r"|ssh: (?:connect to|Could not resolve).*|Host key verification failed|Permission denied \(publickey"
    rf"|\b(?:{LAUNCHER}|{PROGRAM}|orted|prted): "
    r"(?:No such file or directory|(?:command )?not found|Permission denied|cannot)"
    r"|error while loading shared libraries|Traceback \(most recent call last\)"
    r"|\*\*\* (?:An error occurred in |Process received signal).*|MPI_ABORT was invoked.*|Caught signal \d+"
    r"|BAD TERMINATION.*|Abort\(\d+\) on node.*|Fatal error in P?MPI.*|APPLICATION TIMED OUT"
    r"|CUDA call '.*' failed.*|Could Not Allocate Memory.*|Test failure \S+:\d+|Completion with error at.*"
)
# Most of slurmstepd's other errors are about its housekeeping, and the job goes on.
SLURM_ERROR = re.compile(r"slurmstepd.{0,40}: error: .*")
TALK_OF_FAILURE = re.compile(
    r"(?<![\w./=-])(?<!\bno )(?<!\b0 )(?<!without )"
    r"(?:\w{0,40}(?-i:Error)|error(?! file| log| path)|fatal|fail(?:ed|ure|s)?|abort(?:ed|ing)?"
    r"|kill(?:ed|ing)|cancell?ed|terminat(?:ed|ing)(?! normally)|interrupted|crashed|died|timed out"
    r"|exceeded|out.of.memory"
    r"|double free|fallen off the bus|state ?[:=] ?(?:timeout|node_fail|preempted)"
    r"|core dumped|unable to|cannot|can't|could not|couldn't|not found|no such|not enough|no route|no space"
    r"|denied|refused|unreachable|invalid|unrecognized|connection (?:reset|lost|closed)|broken pipe"
    r"|(?:exit(?:ed)?|return(?:ed)?)(?: with)?(?: exit)?(?: code| status)?[:= ]{1,3}[1-9]\d*)"
    r"(?![\w/=-])(?!(?: [a-z]+)? ?[:=] ?(?:0|none)\b(?!\.))",
    re.IGNORECASE,
)
HARMLESS = re.compile(
    r"\b(?:INFO|DEBUG|WARN|(?i:warning))\b|couldn't chdir|TMPDIR|propagate RLIMIT"
    r"|sent help message|_base_help_aggregate"  # Open MPI counts the repeats of a message at its exit
)
LAUNCHER_SPEAKS = re.compile(rf"(?:^| |\[)({LAUNCHER}|ssh|salloc|usage|Usage)[:@]")
NAMES_A_JOB = re.compile(rf"(?<![\w.-])(?:{PROGRAM}|srun|mpirun|mpiexec|prterun)(?![\w./-])")
LOOKS_BACK = re.compile(r"(?i)done|finish|complet|success|timed|exit|ended|was")  # before a command
BOX = "-" * 74  # around a message of Open MPI's
ONLY_A_ROW = re.compile(r"[\d .]+[a-z\d ]{0,20}[-\d .eNA/+]*")
ONLY_INFO = re.compile(r"[\w.-]+:\d+:\d+ \[\d+\] NCCL INFO (?!.*(?:rror|\^C|ill|ault))")  # to save time
MOST_LAUNCHER_LINES = 200


def _gist(line: Line) -> str:
    return re.sub(r"\d+", "", line.whole)


class Listener:
    def __init__(self, path: Path, sweeps: list[Sweep]) -> None:
        self.sweeps, self.starts = sweeps, [sweep.line for sweep in sweeps]
        self.lost = Sweep(path, 0, *((sweeps[0].tool, sweeps[0].backend) if sweeps else ("a job",)))
        self.started = 0
        self.hosts = by_any_name(sweeps[0].hosts if sweeps else ())
        self.heard_at_first: set[str] = set()
        self.talk = ""  # of failure, since the last launch
        self.box: list[str] | None = None
        self.launched: tuple[Line, str] | None = None  # and no run has followed yet

    def fail(self, line: Line, cause: str) -> None:
        """A failure before the first run is that of one more."""
        sweep = self.sweeps[self.started - 1] if self.started else self.lost
        self.lost.line = self.lost.line or (0 if self.started else line.number)
        if not sweep.failed_by_itself:
            sweep.failure = sweep.failure or cause
            if len(sweep.launcher_lines) < MOST_LAUNCHER_LINES:
                sweep.launcher_lines.append(cause)

    def end_launch(self) -> None:
        if self.launched and self.started:
            line, program = self.launched
            self.fail(line, f"line {line.number} starts {program}, which printed nothing")

    def is_harmless(self, line: Line) -> bool:
        is_message = not line.is_comment and not line.text.startswith(("+ ", "++ ", "$ "))
        return not is_message or bool(HARMLESS.search(line.whole)) or _gist(line) in self.heard_at_first

    def read_before_first(self, line: Line) -> None:
        """Talk of failure counts if it is about a benchmark or a launcher, or if another launch follows."""
        word = None if self.is_harmless(line) else TALK_OF_FAILURE.search(line.whole)
        launch = launch_in(line)
        if launch and launch.flags and not word:
            if self.launched and self.talk:
                self.fail(line, self.talk)
            self.launched, self.talk = (line, launch.program), ""
        elif word and "echo " not in line.text:
            self.talk = f"line {line.number} says '{word[0]}'"
            if NAMES_A_JOB.search(line.whole) and not (launch and launch.flags) and self.sweeps:
                self.fail(line, self.talk)
        self.heard_at_first.add(_gist(line))

    def read_outside(self, line: Line) -> None:
        is_last = self.started == len(self.sweeps)
        launch = launch_in(line)
        if launch and launch.is_a_command and not LOOKS_BACK.search(" ".join(launch.before)):
            if self.launched and self.launched[1] != launch.program:
                self.end_launch()
            self.launched = line, launch.program
        elif line.text == BOX:
            self.box = [] if self.box is None else None
        elif self.box is not None:
            if is_last and not self.box and not HARMLESS.search(line.whole):
                self.fail(line, f"Open MPI has a message on line {line.number}")
            self.box.append(line.text)
        elif self.is_harmless(line):
            return
        elif word := TALK_OF_FAILURE.search(line.whole):
            self.fail(line, f"line {line.number} says '{word[0]}'")
        elif is_last and (speaker := LAUNCHER_SPEAKS.search(line.whole)):
            self.fail(line, f"no run follows the message of {speaker[1]} on line {line.number}")

    def read_of_nccl(self, line: Line, sweep: Sweep) -> None:
        is_of_next = sweep.finished and sweep.last_line < line.number and 0 < self.started < len(self.sweeps)
        if is_of_next:
            self.sweeps[self.started].messages.read(line.whole, {})
        else:
            sweep.messages.read(line.whole, self.hosts)

    def read(self, line: Line) -> None:
        if (started := bisect_right(self.starts, line.number)) != self.started:
            self.started, self.box, self.launched = started, None, None
            self.hosts = by_any_name(self.sweeps[started - 1].hosts)
        sweep = self.sweeps[max(started - 1, 0)] if self.sweeps else self.lost
        if started and line.number < sweep.last_line and (line.is_comment or ONLY_A_ROW.fullmatch(line.text)):
            return
        if "NCCL " in line.whole or ": Test " in line.whole:
            self.read_of_nccl(line, sweep)
            if ONLY_INFO.match(line.text):
                return
        if failure := JOB_FAILURE.search(line.whole) or JOB_FAILURE.match(line.text):
            self.fail(line, failure[0].replace("\x03", "^C"))
        elif error := SLURM_ERROR.search(line.whole):
            sweep.slurm_error = sweep.slurm_error or error[0]
        elif not started:
            self.read_before_first(line)
        elif line.number > sweep.last_line:
            self.read_outside(line)


def with_job_failures(path: Path, sweeps: list[Sweep], text: str) -> list[Sweep]:
    """The sweeps are in the order of their lines. There may be none, if the job never started."""
    listener = Listener(path, sweeps)
    for line in clean_lines(text):
        listener.read(line)
    listener.end_launch()
    return [listener.lost] * bool(listener.lost.failure) + sweeps
