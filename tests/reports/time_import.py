"""Times `import` on folders of pairs, and on single logs of a growing length. Run it by hand."""

import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from itertools import combinations, islice
from pathlib import Path

from made_up_logs import NcclRun

sys.path.append(str(Path(__file__).resolve().parents[2]))
from reports.__main__ import main

SIZES = tuple(1 << power for power in range(25, 35))
INFO = "gpu-1:7:9 [3] NCCL INFO Channel {}/0 : 0[0] -> 1[1] via P2P/CUMEM\n"


def pairs(count):
    for hosts in islice(combinations([f"node{number:02}" for number in range(64)], 2), count):
        runs = (NcclRun(name, 16, sizes=SIZES, hosts=hosts) for name in ("alltoall", "sendrecv"))
        yield "_".join(hosts), "".join(run.text() for run in runs)


WORKLOADS = {
    "logs of pairs": (pairs, 200),
    "runs in one log": (lambda count: [("run", NcclRun(sizes=SIZES).text() * count)], 300),
    "lines of NCCL": (
        lambda count: [("run", NcclRun().text() + "".join(map(INFO.format, range(count))))],
        20_000,
    ),
}


def seconds(logs):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        for name, text in logs:
            Path(folder, f"{name}.log").write_text(text)
        sys.argv = ["shardbench", "import", folder, "--check", f"--json={folder}/results.json"]
        start = time.process_time()
        assert main() == 0
        return time.process_time() - start


if __name__ == "__main__":
    for what, (logs, count) in WORKLOADS.items():
        few, many = min(seconds(logs(count)) for _ in range(3)), seconds(logs(10 * count))
        print(f"{10 * count:,} {what}: {many:.1f} s of CPU time, {many / few:.1f} times that of {count:,}")
