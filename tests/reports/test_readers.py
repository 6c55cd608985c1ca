"""The benchmarks beside nccl-tests, and that no damaged log or dead job passes."""

import json
import re

import pytest
from imports import LOGS, run_of, text_of
from made_up_logs import SECRET, NcclRun, nvbandwidth_log, osu_log
from support import check_schema, tool  # noqa: F401

from reports.records import Collective
from reports.results import BadInput

MIB = 1 << 20
UCX = "[1700000000.123456] [node01:12345:0] ucp_context.c:1780 UCX  WARN  UCP version is incompatible\n"
BOX = "-" * 74 + "\n"
VALIDATED = "# OSU MPI Allreduce Latency Test v7.3\n# Size  Avg Latency(us)  Validation\n" + "".join(
    f"{MIB >> shift}   {99.25 - shift}   Pass\n" for shift in (3, 2, 1, 0)
)
# The number of rows, and the last one.
LAST_ROWS = {
    "persistent": (
        5,
        dict(collective="all_reduce", ranks=4, dtype="int32", call="persistent", busbw_gbs=7.397),
    ),
    "osu-bw": (6, dict(collective="p2p_bandwidth", ranks=2, bytes=4 * MIB, busbw_gbs=47.19)),
    "imb": (6, dict(collective="all_reduce", ranks=16, dtype="fp32", bytes=16 * MIB, busbw_gbs=3.743)),
    "all-reduce-bench": (6, dict(ranks=16, bytes=2048 * MIB, busbw_gbs=354.37, time_s=0.01136)),
    "ds-bench": (
        1,
        dict(collective="all_reduce", ranks=8, bytes=256 * MIB, time_s=0.013472, busbw_gbs=34.87),
    ),
    "ib-write-bw": (3, dict(collective="rdma_write_bandwidth", bytes=8 * MIB, busbw_gbs=49.0)),
    "overlap-before": (
        7,
        dict(call="non-blocking", overlap=0.92, overall_time_s=2339.87e-6, time_s=2127.15e-6),
    ),
    "rccl-in-place-only": (12, dict(in_place=True, busbw_gbs=307.66)),
}


def last_row(folder, text):
    run = run_of(folder, text)
    assert run.verdict == "pass", run.results[-1].reason
    return run.of_kind(Collective)[-1]


def verdict_of(folder, text):
    try:
        return run_of(folder, text).verdict
    except BadInput:
        return "refused"


@pytest.mark.parametrize("name", LAST_ROWS)
def test_each_tool_gets_the_sizes_and_busbw_of_nccl_tests(tool, name):
    rows, expected = LAST_ROWS[name]
    assert tool("import", LOGS / f"{name}.log", "--check", "--json=run.json") == 0
    results = check_schema(json.loads(tool.read("run.json")))["results"]
    assert len(results) == rows
    assert {key: results[-1][key] for key in expected} == pytest.approx(expected, rel=3e-4)
    saved = "\ufeff" + "".join(f"[1,0]<stdout>:\x1b[0m{line}\r\n" for line in text_of(name).splitlines())
    saved = saved.replace(" ", "\xa0")
    assert tool("import", tool.write(f"{name}.log", saved), "--json=run.json") == 0
    assert json.loads(tool.read("run.json"))["results"] == results


def test_the_versions_of_rccl(tmp_path):
    versions = [run_of(tmp_path, text_of(name)).facts.versions for name in ("rccl", "rccl-in-place-only")]
    assert versions == [
        {"rccl": "2.21.5", "rccl-tests": "develop:be1d456"},
        {"rccl": "2.28.3", "rccl-tests": "2.17.9"},
    ]


def test_kinds_of_call_stay_apart(tmp_path):
    results = run_of(tmp_path, text_of("both-kinds-after") + text_of("persistent")).of_kind(Collective)
    assert [each.call for each in results if each.bytes == 4 * MIB] == [None, "non-blocking", "persistent"]
    assert len({each.name for each in results}) == len(results)


def test_any_percentile_is_kept(tmp_path):
    columns = "Avg Latency(us)  P50 Tail Lat(us)  P75 Tail Lat(us)  P90 Tail Lat(us)"
    row = last_row(tmp_path, osu_log(columns=columns, cells=("1.00 2.00 3.00",)))
    assert (row.time_p50_s, row.other_percentiles_s, row.time_p90_s) == (1e-6, {"75": 2e-6}, 3e-6)


OSU = "# OSU {} Test v7.4\n# Size {}\n4194304 {}\n"
IMB = "# Benchmarking {}\n# #processes = 4\n#bytes #repetitions {}\n1000000 10 {}\n"
IMB += "# All processes entering MPI_Finalize\n"
DEEPSPEED = "---- Performance of {} on 4 devices ---\nSize Duration BusBW ({unit})\n{}\n"
PERFTEST = "{} Test\n#bytes #iterations {}\n1000000 10 {}\n" + "-" * 87 + "\n"


@pytest.mark.parametrize(
    ("text", "name", "size", "busbw"),
    [
        (OSU.format("MPI Latency", "Latency (us)", "4194.30"), "p2p_latency", 4 * MIB, 1),
        (
            OSU.format("MPI Bi-Directional Bandwidth", "Bandwidth (MB/s)", "900.00"),
            "p2p_bidirectional",
            4 * MIB,
            0.9,
        ),
        (
            OSU.format("MPI Multiple Bandwidth / Message Rate", "MB/s Messages/s", "900.00 1.00"),
            "p2p_multiple_bandwidth",
            4 * MIB,
            0.9,
        ),
        (OSU.format("MPI_Put Bandwidth", "Bandwidth (MB/s)", "900.00"), "put_bandwidth", 4 * MIB, 0.9),
        (IMB.format("PingPong", "t[usec] Mbytes/sec", "500.00 2000.00"), "p2p_latency", 10**6, 2),
        (IMB.format("Alltoall", "t_min[usec] t_avg[usec]", "1.00 500.00"), "alltoall", 4 * 10**6, 6),
        (IMB.format("Reduce_scatter", "t_avg[usec]", "500.00"), "reduce_scatter", 10**6, 1.5),
        (
            IMB.format("Ibcast", "t_ovrl[usec] t_pure[usec] overlap[%]", "900.00 500.00 20.00"),
            "broadcast",
            10**6,
            2,
        ),
        (
            DEEPSPEED.format("all_gather", "1000000 250000x4 500.000 8.000 6.000", unit="GBps"),
            "all_gather",
            4 * 10**6,
            6,
        ),
        (
            DEEPSPEED.format("all_to_all", "976.56 KB 500000x2 500.000 us 16.000 12.000", unit="Gbps"),
            "alltoall",
            10**6,
            1.5,
        ),
        (
            PERFTEST.format("RDMA_Read BW", "BW peak[MB/sec] BW average[MB/sec]", "0.00 1000.00"),
            "rdma_read_bandwidth",
            10**6,
            1.048576,
        ),
        (
            PERFTEST.format("Send Latency", "t_typical[usec] t_avg[usec]", "1.00 500.00"),
            "rdma_send_latency",
            10**6,
            2,
        ),
        (
            "The average bandwidth of all_reduce with a 4.0GB payload (5 trials, 16 ranks):\n"
            " algbw: 40.000 GBps (320.0 Gbps)\n busbw: 75.000 GBps (600.0 Gbps)\n",
            "all_reduce",
            4 * 10**9,
            75,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_other_tests_and_units(tmp_path, text, name, size, busbw):
    row = last_row(tmp_path, text)
    assert (row.collective, row.bytes, row.busbw_gbs) == (name, size, pytest.approx(busbw, rel=1e-5))


def test_all_tools_in_one_file(tmp_path):
    logs = [*map(text_of, LAST_ROWS), nvbandwidth_log(lambda *_: 390)]
    for texts in (logs, logs[::-1]):
        run = run_of(tmp_path, "".join(texts))
        assert run.verdict == "pass" and len(run.results) == 1 + sum(rows for rows, _ in LAST_ROWS.values())


@pytest.mark.parametrize(
    ("name", "code"),
    [("fail-row-touched", 1), ("then-no-daemon", 4), ("then-no-program", 4), ("interrupted", 4)],
)
def test_bad_logs_do_not_pass(tool, name, code):
    assert tool("import", LOGS / f"{name}.log", "--check") == code


def test_a_row_that_says_fail_is_never_lost(tmp_path):
    row = "262144   97.25   Fail\n"
    start, end = VALIDATED.split(row.replace("Fail", "Pass"))
    for message in (UCX, UCX.strip(), "node01:7:9 [3] NCCL INFO Connected all rings\n"):
        for place in range(len(row)):
            text = start + row[:place] + message + row[place:] + end
            assert verdict_of(tmp_path, text) in ("fail", "error"), text
    assert verdict_of(tmp_path, start[:-1] + row + end) == "fail"


@pytest.mark.parametrize(
    "text", [VALIDATED, text_of("imb"), text_of("ib-write-bw"), NcclRun(ranks=2).text()], ids=range(4)
)
def test_a_message_in_a_row_changes_no_figure_of_a_log_that_passes(tmp_path, text):
    whole = run_of(tmp_path, text).results
    start, end = list(re.finditer(r"(?m)^ *\d+ +\d.*", text))[2].span()
    places = [place for place in range(start, end + 1) if text[place - 1] != " "]
    passed = []
    for place in places:
        run = run_of(tmp_path, text[:place] + UCX + text[place:])
        assert run.verdict != "pass" or run.results == whole, text[start:place]
        passed += [place] * (run.verdict == "pass")
    assert {start, end} <= set(passed)


SCAN = DEEPSPEED.format(
    "all_reduce", "\n".join(f"1 KB {8 << n}x4 9.000 us 1.000 1.000" for n in range(23)), unit="Gbps"
)
ALL_SIZES = text_of("all-reduce-bench").replace("64MiB", "32KiB").replace(" 2GiB", "16GiB")


@pytest.mark.parametrize(
    "text",
    [
        VALIDATED,
        *map(text_of, ("osu-bw", "imb", "ib-write-bw")),
        nvbandwidth_log(lambda *_: 390).split("\nSUM")[0],
        SCAN,
        ALL_SIZES,
    ],
    ids=range(7),
)
def test_a_log_that_is_cut_between_lines_does_not_pass(tmp_path, text):
    lines = text.splitlines(True)
    verdicts = [verdict_of(tmp_path, "".join(lines[:count])) for count in range(1, len(lines) + 1)]
    assert verdicts.index("pass") == len(lines) - 1


def test_osu_has_finished_at_the_size_that_its_command_asks_for(tmp_path):
    short = VALIDATED.partition("524288")[0]
    for flags, verdict in (("-m 8:262144", "pass"), ("-m 300000", "pass"), ("-m 524288", "incomplete")):
        assert verdict_of(tmp_path, f"mpirun -np 2 osu_allreduce {flags}\n{short}") == verdict


@pytest.mark.parametrize(
    "said",
    [
        "./job.sh: line 9: ./next_test: Permission denied\n",
        f"{BOX}All nodes which are allocated for this job are already filled.\n{BOX}",
        "srun: job 7 queued and waiting for resources\n",
        f"$ mpirun -x TOKEN={SECRET} -np 2 ./alltoall_perf -b 8\n",
        "RuntimeError: CUDA is busy\n",
        "the second step exited with code 137\n",
    ],
)
def test_a_job_that_leaves_only_a_message_fails_the_log(tmp_path, said):
    for log in (NcclRun().text(), text_of("imb")):
        run = run_of(tmp_path, log + said)
        assert run.verdict == "error" and SECRET not in run.results[-1].reason


@pytest.mark.parametrize(
    "said",
    [
        "zsh: no such file or directory: ./alltoall_perf\n",
        "mpirun -np 2 ./alltoall_perf\nthe device is invalid\nmpirun -np 8 ./all_reduce_perf\n",
    ],
)
def test_so_does_one_before_the_first_run(tmp_path, said):
    assert verdict_of(tmp_path, said + NcclRun().text()) == "error"


def test_what_healthy_jobs_say_around_their_runs_does_no_harm(tmp_path):
    log = NcclRun().text()
    before = (
        f"job.sh: line 2: module: command not found\n{BOX}No OpenFabrics connection could be used.\n{BOX}"
    )
    after = (
        "real 0m9.1s\nState: COMPLETED (exit code 0)\nTime limit: 01:00\nFailed tests: 0\n+ grep error x\n$\n"
    )
    assert verdict_of(tmp_path, before + log + before + log + after + UCX) == "pass"
    assert verdict_of(tmp_path, log + before + log) == "error"
