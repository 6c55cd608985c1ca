"""`import`: every layout, whatever was done to it on the way, and runs that went wrong."""

import json
import random
import re

import pytest
from made_up_logs import IN_PARTS, SECRET, SIZES, NcclRun, microseconds, osu_log
from support import check_schema, tool  # noqa: F401

ALL = [*IN_PARTS, "all_reduce", "broadcast", "reduce", "sendrecv"]
INFO = "gpu-2:7:9 [3] NCCL INFO Channel 00/02 : 0 1 2 3 4 5 6 7\n"


def imported(tool, text, *flags):
    assert tool("import", tool.write("run.log", text), "--json", "run.json", *flags) == 0, tool.err
    return check_schema(json.loads(tool.read("run.json")))


def refusal(tool, text, *flags):
    assert tool("import", tool.write("run.log", text), "--json", "refused.json", *flags) == 2
    assert "run.log" in tool.err and not (tool.folder / "refused.json").exists()
    return tool.err


def measurements(document):
    return [result for result in document["results"] if result["kind"] == "collective"]


def check_figures(document, run, within=2e-3):
    results = measurements(document)
    assert document["run"]["verdict"] == "pass" and document["run"]["warnings"] == []
    assert [(r["bytes"], r["in_place"]) for r in results] == [
        (run.size_and_count(size)[0], in_place) for size in run.sizes for in_place in run.placements
    ]
    for result in results:
        time_us, _, busbw = run.figures(result["bytes"])
        assert (result["collective"], result["ranks"], result["dtype"]) == (run.collective, run.ranks, "fp32")
        assert result["time_s"] == pytest.approx(time_us / 1e6, rel=within)
        assert result["busbw_gbs"] == pytest.approx(busbw, abs=0.006)
    (sweep,) = document["run"]["sweeps"]
    assert sweep["rows"] == len(run.sizes)
    assert sweep["avg_busbw_gbs"] == pytest.approx(sweep["reported_avg_busbw_gbs"], abs=0.006)


@pytest.mark.parametrize("layout", ["current", "error column"])
@pytest.mark.parametrize("collective", ALL)
def test_the_collective_is_inferred_where_the_columns_allow(tool, collective, layout):
    run = NcclRun(collective, layout=layout, named=False)
    if collective in ("gather", "scatter"):
        assert re.search("gather or scatter.*--collective", refusal(tool, run.text()))
    elif (collective, layout) == ("hypercube", "error column"):  # all_gather once had the same ratio
        assert "all_gather or hypercube" in refusal(tool, run.text())
    else:
        check_figures(imported(tool, run.text()), run)
        assert "(inferred)" in tool.out
    check_figures(imported(tool, run.text(), "--collective", collective), run)


@pytest.mark.parametrize(
    ("run", "doubt"),
    [
        (NcclRun("all_gather", named=False, checked=False), "all_gather or alltoall"),
        (NcclRun("sendrecv", ranks=2, named=False, checked=False), "all_reduce or sendrecv"),
    ],
)
def test_a_doubt_is_not_guessed_at(tool, run, doubt):
    assert doubt in refusal(tool, run.text())


def test_a_hint_names_only_the_runs_that_are_in_doubt(tool):
    clear, doubtful = (
        NcclRun(name, named=False, checked=False).text() for name in ("all_reduce", "alltoall")
    )
    sweeps = imported(tool, clear + doubtful, "--collective=alltoall")["run"]["sweeps"]
    assert [(s["collective"], s["inferred"]) for s in sweeps] == [("all_reduce", True), ("alltoall", False)]
    imported(tool, doubtful + doubtful, "--collective=alltoall")
    assert "2 runs that could each be all_gather or alltoall" in tool.out
    document = imported(tool, NcclRun("alltoall", named=False).text(), "--collective=all_gather")
    assert document["results"][0]["collective"] == "alltoall" and "was not used" in tool.out


def test_a_collective_that_contradicts_the_figures_is_refused(tool):
    assert "could be gather or scatter" in refusal(
        tool, NcclRun("gather", named=False).text(), "--collective=broadcast"
    )
    fits_none = NcclRun(named=False).text().replace("   sum", "  none")
    assert "not that of broadcast on 8 ranks" in refusal(tool, fits_none, "--collective=broadcast")


@pytest.mark.parametrize(
    ("run", "within"),
    [
        (NcclRun(per_iteration=True), 2e-3),
        (NcclRun(timestamps=True), 2e-3),
        (NcclRun("reduce", per_iteration=True, timestamps=True), 2e-3),
        (NcclRun(cpu_time=True), 3e-2),
        (NcclRun(layout="milliseconds"), 3e-2),
        (NcclRun("broadcast", layout="milliseconds"), 3e-2),
        (NcclRun("alltoall", ranks=24), 2e-3),
        (NcclRun(sizes=(1 << 40,)), 3e-2),  # 1.2e+07 microseconds
    ],
)
def test_other_columns_and_units(tool, run, within):
    document = imported(tool, run.text())
    check_figures(document, run, within)
    for result in measurements(document) if run.per_iteration else []:
        assert result["time_max_s"] == pytest.approx(1.02 * result["time_s"], rel=1e-3)


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


MISHAPS = {
    "mpirun tags": lambda run: prefixed("[1,0]<stdout>:", run.text()),
    "tags inside rows": lambda run: prefixed("[1,0]<stdout>:", run.text("[1,0]<stdout>:")),
    "Open MPI 5 tags": lambda run: prefixed("[prterun-gpu-1-55@1,0]<stdout>: ", run.text()),
    "another rank inside rows": lambda run: prefixed("[1,0]<stdout>:", run.text("\0")).replace(
        "\0", f"[1,5]<stdout>:{INFO}[1,0]<stdout>:"
    ),
    "srun labels": lambda run: prefixed(" 0: ", run.text(" 0: ")),
    "MPICH labels": lambda run: prefixed("[0] ", run.text()),
    "quoted pdsh": lambda run: prefixed("> gpu-1: ", run.text()),
    "pdsh": lambda run: prefixed("gpu-1: ", run.text()),
    "kubectl": lambda run: prefixed("[pod/launcher-x1/main] 2026-03-04T05:06:07.123456Z ", run.text()),
    "compose": lambda run: prefixed("launcher-1  | ", run.text()),
    "syslog": lambda run: prefixed("Dec  5 13:00:00 gpu-1 bash[123]: ", run.text()),
    "journal": lambda run: prefixed("2026-03-04T05:06:07+0000 gpu-1 job.sh[123]: ", run.text()),
    "CRI": lambda run: prefixed("2026-03-04T05:06:07.123456789Z stdout F ", run.text()),
    "logging": lambda run: prefixed("2026-03-04 05:06:07,123 - INFO - ", run.text()),
    "named logger": lambda run: prefixed("2026-03-04 05:06:07,123 - bench.nccl - INFO - ", run.text()),
    "default logger": lambda run: prefixed("INFO:root:", run.text()),
    "INFO inside rows": lambda run: run.text(INFO),
    "INFO of an unlisted host": lambda run: run.text(INFO.replace("gpu-2", "login")),
    "INFO between lines": lambda run: run.text().replace("\n", "\n" + INFO),
    "CRLF": lambda run: run.text().replace("\n", "\r\n"),
    "colours": lambda run: prefixed("\x1b[1;32m", run.text("\x1b[0m")),
    "lost signs": lambda run: re.sub(r"(?m)^# ?", "", run.text()),
    "no sign at all": lambda run: run.text().replace("#", ""),
    "quoted and squeezed": lambda run: prefixed("> ", re.sub(" +", "\xa0", run.text())),
    "a JSON record first": lambda run: '{"event": "start"}\n' + run.text(),
    "a dictionary first": lambda run: "{'nodes': 2}\n" + run.text(),
    "Open MPI's notice first": lambda run: "[[52545,1],0]: A high-performance module\n" + run.text(),
    "UTF-16": lambda run: run.text().encode("utf-16"),
    "stray bytes": lambda run: b"\xef\xbb\xbfmodule loaded \xff\xfe\n" + run.text().encode(),
}


@pytest.mark.parametrize("layout", ["current", "error column"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_what_happened_to_a_log_changes_no_result(tool, mishap, layout):
    run = NcclRun("reduce_scatter", layout=layout, named=False)
    expected = imported(tool, run.text())
    found = imported(tool, MISHAPS[mishap](run))
    assert found["results"] == expected["results"] and found["run"]["devices"] == expected["run"]["devices"]


def test_several_runs_and_tools_in_one_file(tool):
    text = NcclRun().text() + osu_log() + NcclRun("alltoall", ranks=4, layout="error column").text()
    sweeps = imported(tool, text)["run"]["sweeps"]
    assert [(s["tool"], s["collective"], s["ranks"], s["rows"]) for s in sweeps] == [
        ("nccl-tests", "all_reduce", 8, len(SIZES)),
        ("OSU", "all_reduce", None, 3),
        ("nccl-tests", "alltoall", 4, len(SIZES)),
    ]


def test_separate_copies_are_told_apart_and_named(tool):
    lines = NcclRun(ranks=1).text().splitlines()
    document = imported(tool, "".join(f"[1,{copy}]<stdout>:{line}\n" for line in lines for copy in range(2)))
    assert [sweep["rows"] for sweep in document["run"]["sweeps"]] == [len(SIZES)] * 2
    assert "2 jobs of only one rank ran side by side" in tool.out


@pytest.mark.parametrize(
    "run", [NcclRun(ranks=12), NcclRun("all_gather", ranks=6), NcclRun(layout="error column")]
)
def test_a_tail_alone_gives_its_ranks(tool, run):
    document = imported(tool, "\n".join(run.text().splitlines()[len(run.preamble()) :]))
    assert {(r["collective"], r["ranks"]) for r in measurements(document)} == {(run.collective, run.ranks)}
    assert "start of this run is missing" in tool.out


def test_no_cut_passes_or_bends_a_figure(tool):
    text = NcclRun().text()
    whole = measurements(imported(tool, text))
    end = text.index("# Out of bounds")
    for cut in [*range(end - 110, end + 22), *random.Random(1).sample(range(70, end), 40)]:
        document = imported(tool, text[:cut])
        assert document["run"]["verdict"] == "incomplete" and not document["run"]["completed"], cut
        assert measurements(document) == whole[: len(measurements(document))], cut
    assert tool("import", "run.log", "--check") == 4


def test_a_run_that_dies_in_a_row_does_not_spoil_the_next(tool):
    run = NcclRun("alltoall")
    start = "\n".join([*run.preamble(), run.row_pieces(SIZES[0])[0]])
    failure = (
        "gpu-2: Test NCCL failure common.cu:9 'remote error'\n .. gpu-2 pid 7: Test failure common.cu:99\n"
    )
    for ending, verdict, words in ((failure, "error", "'remote error'"), ("", "incomplete", "cut off")):
        document = imported(tool, start + ending + NcclRun().text())
        (problem,) = [result for result in document["results"] if result["status"] != "pass"]
        assert (problem["status"], problem["collective"]) == ("error", "alltoall") and words in problem[
            "reason"
        ]
        assert document["run"]["verdict"] == verdict and len(measurements(document)) == 2 * len(SIZES)


@pytest.mark.parametrize(
    ("run", "wrong"),
    [
        (NcclRun(bad_check="3"), 3),
        (NcclRun(bad_check="3.55843e+07"), 35584300),
        (NcclRun(layout="error column", bad_check="4e+00"), None),
        (NcclRun(layout="error column", bad_check="nan"), None),
    ],
)
def test_wrong_values_fail_with_or_without_the_trailer(tool, run, wrong):
    for text in (run.text(), run.text().partition("# Out of bounds")[0]):
        document = imported(tool, text)
        (failure,) = [result for result in document["results"] if result["status"] == "fail"]
        assert (failure["bytes"], failure["in_place"], failure["wrong"]) == (SIZES[-1], False, wrong)
        assert document["run"]["verdict"] == "fail" and tool("import", "run.log", "--check") == 1


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [("0 OK", "2 FAILED", "fail"), (" \n#\n# Collective test c", " FAILED\n#\n# Collective test c", "slow")],
)
def test_the_trailer_can_fail_a_run(tool, old, new, verdict):
    assert imported(tool, NcclRun().text().replace(old, new))["run"]["verdict"] == verdict


JOB_FAILURES = [
    "[gpu-1:1234] *** Process received signal ***",
    "srun: error: gpu-2: task 1: Segmentation fault (core dumped)",
    "slurmstepd: error: *** JOB 77 ON gpu-1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***",
    "slurmstepd-gpu-1: error: Detected 1 oom_kill event in StepId=77.0",
    "mpirun detected that one or more processes exited with non-zero status",
    "Abort(805) on node 0 (rank 0 in comm 0): Fatal error in PMPI_Alltoall: Other MPI error",
    "ORTE has lost communication with a remote daemon.",
    "The user-provided time limit for job execution has been reached:",
    "=>> PBS: job killed: walltime 61 exceeded limit 60",
    f"./job.sh: line 5: 12345 Killed      mpirun -x TOKEN={SECRET} -np 2 ./osu_allreduce",
    "[util/osu_util_mpi.c:900] CUDA call 'cudaMalloc' failed with 2: out of memory",
    "Could Not Allocate Memory [rank 0]",
    "gpu-1: Killed",
]
CHDIR = "slurmstepd: error: couldn't chdir to `/home/a': No such file or directory: going to /tmp instead\n"


@pytest.mark.parametrize("failure", JOB_FAILURES)
def test_a_job_failure_counts_once_wherever_it_stands(tool, failure):
    nccl, osu, failure = NcclRun().text(), osu_log(), failure + "\n"
    for text in (
        failure + nccl,
        nccl + failure + nccl,
        nccl + osu + failure,
        failure + osu,
        osu + failure + nccl,
    ):
        document = imported(tool, text)
        assert (document["run"]["verdict"], document["run"]["completed"]) == ("error", False)
        assert [result["status"] for result in document["results"]].count("error") == 1
        assert SECRET not in tool.read("run.json") + tool.out


def test_a_launchers_complaint_adds_nothing_to_a_run_that_failed_by_itself(tool):
    slow = NcclRun().text().replace(" \n#\n# Collective test c", " FAILED\n#\n# Collective test c")
    ending = f" .. gpu-1 pid 7: Test failure common.cu:99\n{JOB_FAILURES[4]}\n"
    for text, verdict in ((NcclRun(bad_check="3").text(), "fail"), (slow, "slow")):
        document = imported(tool, text + ending + osu_log())
        assert {result["status"] for result in document["results"]} == {"pass", verdict}
    assert imported(tool, JOB_FAILURES[1] + "\n" + slow)["run"]["verdict"] == "error"


@pytest.mark.parametrize("log", [NcclRun().text(), osu_log()])
def test_a_complaint_that_the_job_outlives_is_a_warning(tool, log):
    lines = log.splitlines(keepends=True)
    for text in (CHDIR + log, "".join([*lines[:3], CHDIR, *lines[3:]]), log + CHDIR + log):
        assert imported(tool, text)["run"]["verdict"] == "pass" and "couldn't chdir" in tool.out


def test_unknown_talk_of_failure_ends_osu_only_if_no_row_follows(tool):
    talk = f"launcher: step failed with TOKEN={SECRET}\n"
    assert imported(tool, osu_log() + talk)["run"]["verdict"] == "error" and SECRET not in tool.out
    for text in (osu_log().replace("\n4096", f"\n{talk}4096"), osu_log() + "[1.5] UCX WARN unmap failed\n"):
        assert imported(tool, text)["run"]["verdict"] == "pass"


def test_lost_and_damaged_rows_are_noticed(tool):
    run = NcclRun()
    pieces = run.row_pieces(SIZES[2])
    imported(tool, run.text().replace("".join(pieces), ""))
    assert "rows are missing" in tool.out
    document = imported(tool, run.text().replace("".join(pieces), "".join(pieces[:2])))
    assert document["run"]["verdict"] == "error" and "damaged" in tool.out


def test_rows_that_cannot_be_read_are_an_error(tool):
    document = imported(tool, NcclRun().text() + prefixed("an odd prefix ~ ", NcclRun().text()))
    assert document["run"]["verdict"] == "error" and "no row could be read" in tool.out


@pytest.mark.parametrize(
    ("first_line", "average"),
    [("", "-nan"), ("# shardbench 0.1.0, in the format of nccl-tests (measured on cpu)", "0")],
)
def test_a_run_that_had_nothing_to_do_is_a_skip(tool, first_line, average):
    ending = ["# Out of bounds values : 0 OK", f"# Avg bus bandwidth : {average}"]
    document = imported(tool, "\n".join([first_line, *NcclRun("hypercube").preamble()[1:], *ending]))
    assert [result["status"] for result in document["results"]] == ["skip"]
    assert tool("import", "run.log", "--check") == document["run"]["exit_code"] == 2


def test_collapsing_bandwidth_is_a_finding(tool):
    run = NcclRun("sendrecv", time_us=lambda size: microseconds(size) * max(1, size >> 27))
    (finding,) = imported(tool, run.text())["findings"]
    assert re.search(r"collapses at 1 GiB.* to 11\.6 GB/s, from 91\.\d GB/s", finding["message"])
    assert tool("report", "run.log", "--markdown", "summary.md") == 0
    assert tool.read("summary.md").count("collapses") == 1


@pytest.mark.parametrize(("gpus", "misspelt"), [(1, False), (4, True)])
def test_json_gives_what_the_table_gives_and_no_environment(tool, gpus, misspelt):
    run = NcclRun("alltoall")
    document = imported(tool, run.json(gpus, misspelt))
    check_figures(document, run)
    assert len(document["run"]["devices"]) == 8 and document["run"]["versions"] == {"nccl": "2.27.5"}
    assert document["run"]["environment"] == {} and SECRET not in tool.read("run.json")


def test_json_of_runs_that_went_wrong(tool):
    assert imported(tool, NcclRun(bad_check="5").json())["run"]["verdict"] == "fail"
    document = json.loads(NcclRun().json())
    del document["out_of_bounds"], document["results"][-1]["in_place"]
    document["results"][0]["in_place"]["bus_bw"] = "nan"
    assert imported(tool, document)["run"]["verdict"] == "incomplete"
    assert "cut off" in refusal(tool, NcclRun().json()[:-40])
    assert "version 9" in refusal(tool, document | {"version": 9})


@pytest.mark.parametrize(
    ("test", "collective", "size", "factor"),
    [
        ("Allreduce", "all_reduce", 1 << 20, 2 * 5 / 6),
        ("All-to-All Personalized Exchange", "alltoall", 6 << 20, 5 / 6),
        ("Allgather", "all_gather", 6 << 20, 5 / 6),
        ("Reduce_scatter", "reduce_scatter", 1 << 20, 5 / 6),
        ("Broadcast", "broadcast", 1 << 20, 1),
    ],
)
def test_osu_gets_the_sizes_of_nccl_tests(tool, test, collective, size, factor):
    for command in (f"$ mpirun -x TOKEN={SECRET} -np 6 ./osu_x", "srun -N3 --ntasks-per-node=2 osu_x -i 9"):
        last = imported(tool, osu_log(test, command=command))["results"][-1]
        assert (last["collective"], last["bytes"], last["dtype"], last["wrong"]) == (
            collective,
            size,
            "int32",
            None,
        )
        assert last["busbw_gbs"] == pytest.approx(size / microseconds(1 << 20) / 1e3 * factor, rel=1e-3)
        assert SECRET not in tool.read("run.json")


def test_osu_without_a_command_asks_for_the_ranks(tool):
    assert imported(tool, osu_log())["results"][-1]["busbw_gbs"] is None and "--ranks" in tool.out
    assert tool("report", "run.log", "--out", "report") == 0
    assert imported(tool, osu_log(), "--ranks", 2)["results"][-1]["busbw_gbs"] == pytest.approx(32, abs=0.1)


def test_osu_keeps_the_ranks_of_its_own_command(tool):
    document = imported(tool, osu_log(command="mpirun -np 6 osu_allreduce") + osu_log(), "--ranks", 2)
    assert [sweep["ranks"] for sweep in document["run"]["sweeps"]] == [6, 2] and "was not used" in tool.out


def test_osu_columns_and_failures(tool):
    columns = "Avg Latency(us)   Min Latency(us)   Max Latency(us)  Iterations  Validation"
    text = osu_log(columns=columns, cells=("1.00 99.00 100 Pass", "1.00 99.00 100 Fail"), library="MPI-CUDA")
    document = imported(tool, text)
    assert [result["status"] for result in document["results"]] == ["pass", "pass", "fail"]
    assert document["results"][0]["slowest_rank_time_s"] == 99e-6 and document["run"]["backend"] == "cuda"

    columns = "Overall(us)   Compute(us)   Pure Comm.(us)   Overlap(%)"
    text = osu_log("Non-blocking Allreduce", columns, ("9.00 7.50 12.00",))
    assert imported(tool, text)["results"][0]["time_s"] == 7.5e-6
    barrier = "# OSU MPI Barrier Latency Test v5.8\n# Avg Latency(us)\n             4.25\n"
    assert imported(tool, barrier)["results"][0]["time_s"] == 4.25e-6

    assert imported(tool, osu_log()[:-7])["run"]["verdict"] == "incomplete"
    assert imported(tool, osu_log() + "srun: error: gpu-2: task 3: Killed\n")["run"]["verdict"] == "error"


def test_an_output_never_replaces_an_input(tool):
    text = NcclRun().text()
    assert tool("import", tool.write("run.log", text), "--json", "./run.log") == 2
    assert tool.read("run.log") == text
