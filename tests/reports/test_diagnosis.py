"""The findings and the hosts' verdicts of imported logs."""

import json
import random
import re
from itertools import combinations

import pytest
from imports import LOGS, alarms, hosts_with, run_of, text_of
from made_up_logs import NcclRun, nvbandwidth_log
from support import check_schema, fixture, tool  # noqa: F401

from reports.inputs import import_logs
from reports.logs.sweep import Hints
from reports.records import Collective, Links

H100 = "NVIDIA H100 80GB HBM3"
HEALTHY = [*LOGS.glob("healthy*"), *LOGS.glob("own-gpu*"), *LOGS.glob("rccl*")]
# The exit code, each finding's code and hosts (as numbers), the bad hosts, and the suspects.
FAULTS = {
    "shared-gpu.log": (0, [("shared-device", 4)], [], []),
    "slow-host": (3, [("slow-host", 53)], [53], []),
    "two-slow-hosts": (3, [("slow-host", 57), ("slow-host", 60)], [57, 60], []),
    "slow-pair": (3, [("slow-pair", 63, 65)], [], [63, 65]),
    "one-round": (3, [("slow-pair", 76, 77)], [], [76, 77]),
    "failing-host": (4, [("library-error", 70)], [70], []),
    "socket-fallback.log": (3, [("socket-fallback", 5, 6)], [], [5, 6]),
    "gdr-off.log": (3, [("gdr-off", 11)], [11], []),
    "gdr-off-channels-only.log": (3, [("gdr-off", 12, 13)], [], [12, 13]),
    "p2p-off.log": (3, [("below-reference", 14), ("p2p-off", 14)], [14], []),
    "completion-error.log": (4, [("library-error", 16, 17)], [], [16, 17]),
    "below-reference.log": (3, [("below-reference", 18)], [18], []),
    "below-reference-other-collective.log": (3, [("below-reference", 19)], [19], []),
    "dip.log": (3, [("curve-dip",)], [], []),
    "copies-of-one-host.log": (4, [("independent-copies",)], [], []),
    "copies-of-one-rank.log": (4, [("independent-copies",)], [], []),
    "connect-failed.log": (4, [("library-error", 36)], [36], []),
    "system-error.log": (4, [("library-error", 38)], [38], []),
    "cut-off-host-named.log": (4, [("unreachable", 42)], [42], []),
    "cut-off-nobody-named.log": (4, [], [], []),
}
QUOTES = {
    "completion-error.log": "vendor err 129",
    "dip.log": "dips at 64 MiB, 128 MiB, in both placements",
    "copies-of-one-host.log": "2 jobs of one host",
    "copies-of-one-rank.log": "4 jobs of only one rank",
}


def larches(numbers):
    return [f"larch{number:02}" for number in numbers]


def at(gbs, hosts, collective="sendrecv", ranks=2, sizes=(1 << 28, 1 << 32), **more):
    """A log whose algbw is that."""
    return NcclRun(
        collective, ranks, sizes=sizes, time_us=lambda size: size / gbs / 1e3, hosts=hosts, **more
    ).text()


def pair_logs(pairs, rate):
    return {f"n{a}_n{b}.log": at(rate(a, b), (f"n{a}", f"n{b}")) for a, b in pairs}


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.name)
def test_healthy_logs_raise_nothing(path):
    run = import_logs([path], Hints())
    assert (run.verdict, run.blames, run.facts.warnings) == ("pass", [], [])
    assert {host.verdict for host in run.hosts} == {"healthy"}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_get_their_cause_and_hosts(tool, name):
    code, findings, bad, suspects = FAULTS[name]
    run = import_logs([LOGS / name], Hints())
    assert alarms(run) == [(finding, *larches(numbers)) for finding, *numbers in findings]
    assert (hosts_with(run, "bad"), hosts_with(run, "suspect")) == (larches(bad), larches(suspects))
    assert tool("import", LOGS / name, "--check", "--json=run.json") == code
    assert len(json.loads(tool.read("run.json"))["findings"]) == len(findings)
    assert QUOTES.get(name, "") in tool.out and ("MPI=1" in tool.out) == name.startswith("copies")
    if (LOGS / name).is_dir():
        assert hosts_with(run, "untested") == []
        assert import_logs(sorted((LOGS / name).iterdir()), Hints()).hosts == run.hosts
    elif code == 4:
        assert hosts_with(run, "healthy") == []


def test_a_folder_of_pairs_gives_a_heat_map(tool):
    assert tool("import", LOGS / "slow-pair", "--json=pairs/results.json") == 0
    links = check_schema(json.loads(tool.read("pairs/results.json")))["results"][-1]
    assert [member["host"] for member in links["members"]] == larches(range(62, 67))
    assert links["matrix_gbs"][1][3] == links["matrix_gbs"][3][1] == pytest.approx(43.5, abs=0.1)
    assert tool("report", LOGS / "slow-pair", "--out=report", "--check") == 3
    assert (tool.folder / "report/links.png").exists()


@pytest.mark.parametrize(
    ("pairs", "is_slow", "expected"),
    [
        (combinations(range(3), 2), lambda pair: 0 in pair, [("slow-host", "n0")]),
        (combinations(range(4), 2), lambda pair: min(pair) < 2, [("slow-host", "n0"), ("slow-host", "n1")]),
        (
            combinations(range(4), 2),
            lambda pair: sum(pair) == 3,
            [("slow-pair", "n0", "n3"), ("slow-pair", "n1", "n2")],
        ),
        (combinations(range(7), 2), lambda pair: 0 == pair[0] < pair[1] - 1, [("slow-host", "n0")]),
        ([(n, (n + 1) % 6) for n in range(6)], lambda pair: 2 in pair, [("slow-host", "n2")]),
        # One host against each of the others is not blamed for its partners.
        (
            [(0, n) for n in range(1, 7)],
            lambda pair: pair[1] < 3,
            [("slow-pair", "n0", "n1"), ("slow-pair", "n0", "n2")],
        ),
    ],
)
def test_any_choice_of_pairs(tmp_path, pairs, is_slow, expected):
    assert alarms(run_of(tmp_path, pair_logs(pairs, lambda *pair: 20 if is_slow(pair) else 40))) == expected


def test_many_hosts_with_few_pairs_are_listed_as_routes(tmp_path):
    run = run_of(
        tmp_path, pair_logs([(n, n + 1) for n in range(0, 140, 2)], lambda a, _: 20 if a == 8 else 40)
    )
    (links,) = run.of_kind(Links)
    assert (
        not links.matrix_gbs and len(list(links.measured_routes())) == 140 and links.suspects == ["n8", "n9"]
    )


def test_single_hosts_are_set_against_each_other(tmp_path):
    logs = {f"{n}.log": at(60 if n == 2 else 100, (f"n{n}",)) for n in range(4)}
    assert alarms(run_of(tmp_path, logs)) == [("slow-host", "n2")]


@pytest.mark.parametrize("log", ["", "srun: error: Unable to create step\n", "starting the job\n"])
def test_jobs_that_never_started_are_known_by_their_names(tmp_path, log):
    logs = pair_logs(combinations(range(4), 2), lambda *_: 40)
    run = run_of(tmp_path, {name: log if "n3" in name else text for name, text in logs.items()})
    assert run.verdict == "error" and alarms(run) == [("library-error", "n3")]
    assert hosts_with(run, "healthy") == ["n0", "n1", "n2"]


def test_other_files_of_a_folder_do_no_harm(tool):
    others = {"hosts.log": "n0 slots=8\nn1 slots=8\n", "job": "#!/bin/sh\necho Killed\n", "n0_n1.err": ""}
    run_of(tool.folder, pair_logs([(0, 1)], lambda *_: 40) | others | {"smi.log": "| GPU Name | Temp |\n"})
    for _ in range(2):
        assert (
            tool("import", ".", "--check", "--json=results.json") == 0 and "smi.log held no run" in tool.out
        )


def test_a_host_in_every_run_with_wrong_values_is_named(tmp_path):
    logs = {f"{a}{b}.log": at(40, (a, b), bad_check="3" * (b == "z")) for a, b in combinations("wxyz", 2)}
    run = run_of(tmp_path, logs)
    assert alarms(run) == [("corrupt-transfer", "z")] and hosts_with(run, "healthy") == ["w", "x", "y"]


@pytest.mark.parametrize(
    ("gpu", "hosts", "hardware", "busbw", "expected"),
    [
        ("NVIDIA H200", ("a",), None, 200, [("below-reference", "a")]),
        ("NVIDIA H200", ("a",), None, 340, []),
        ("NVIDIA H100 NVL", ("a",), None, 20, []),
        ("Graphics Device", ("a",), "h100", 200, [("below-reference",)]),
        (H100, ("a", "b"), None, 40, []),  # its network is not known
        (H100, ("a", "b"), None, 2, [("below-reference",)]),  # but none is so slow
        ("NVIDIA A100 80GB PCIe", ("a", "b"), None, 2, []),
        (H100, ("a", "b"), "h100", 40, [("below-reference",)]),
        (H100, ("a", "b"), "h100-edr", 40, []),
    ],
)
def test_the_hardware_is_named_by_the_log_or_the_user(tmp_path, gpu, hosts, hardware, busbw, expected):
    ranks = 8 * len(hosts)
    log = at(busbw * ranks / (ranks - 1), hosts, "all_gather", ranks, gpu=gpu)
    assert alarms(run_of(tmp_path, log, hardware)) == expected


def test_hardware_is_a_preset_or_a_result_file(tool):
    slow = tool.write("ib.log", re.sub(r"39\d\.", "92.", text_of("ib-write-bw")))
    codes = [tool("import", slow, "--check", "--hardware", name) for name in ("h100", "a100", "h1000")]
    assert codes == [3, 0, 2] and "h100-pcie" in tool.err
    assert tool("import", slow, "--check", "--hardware", tool.write("ours.json", fixture("estimate"))) == 3
    assert tool("import", slow, "--hardware=ours.json", "--json=ours.json") == 2 and "an input" in tool.err


def addressed(text):
    return re.sub(r"larch(\d+)<", r"10.0.0.\1<", text)


def without_info(text):
    return re.sub(r".*NCCL INFO.*\n", "", text)


SOFT = "".join(
    f"larch{n}:1:1 [0] misc/ibvwrap.cc:9 NCCL WARN Call to ibv_open_device failed\n" for n in range(34, 40)
)


@pytest.mark.parametrize("change", [addressed, without_info, lambda text: without_info(addressed(text))])
@pytest.mark.parametrize(("name", "host"), [("connect-failed", "larch36"), ("system-error", "larch38")])
def test_the_cause_is_found_behind_addresses_and_noise(tmp_path, change, name, host):
    text = change(text_of(name))
    noise = "".join(line for line in SOFT.splitlines(True) if line[:7] in text)
    for log in (text, text.replace("NCCL version", f"{noise}NCCL version")):
        assert hosts_with(run_of(tmp_path, log), "bad") == [host]


def test_a_host_that_reaches_nobody_is_the_cause(tmp_path):
    warning = (
        "gpu-2:1:2 [0] net_ib.cc:9 NCCL WARN NET/IB: Got completion from peer gpu-{}<9> with status=12\n"
    )
    start = "\n".join(NcclRun(ranks=16).preamble()) + "\n"
    assert hosts_with(run_of(tmp_path, start + warning.format(1) + warning.format(3)), "bad") == ["gpu-2"]
    killed = "srun: error: gpu-3: task 9: Killed\nsrun: error: gpu-1: tasks 0-3: Terminated\n"
    assert alarms(run_of(tmp_path, start + killed)) == [("library-error", "gpu-3")]
    assert (
        alarms(run_of(tmp_path, f"{start}*** JOB 1 ON gpu-1 CANCELLED AT 9 DUE TO TIME LIMIT\n{killed}"))
        == []
    )


def test_slow_transports_are_only_noted_on_hardware_without_better(tmp_path):
    for name in ("socket-fallback", "gdr-off-channels-only"):
        run = run_of(tmp_path, re.sub("NVIDIA .*", "NVIDIA GeForce RTX 4090", text_of(name)))
        assert run.verdict == "pass" and [blame.severity for blame in run.blames] == ["info"]


def test_copies_are_recognised_however_their_lines_mix(tmp_path):
    draw = random.Random(1)
    copies = [NcclRun(ranks=1, hosts=(host,)).text() for host in "ab"]
    for _ in range(30):
        left = [text.splitlines(True) for text in copies]
        turns = draw.sample([0, 1] * len(left[0]), 2 * len(left[0]))
        run = run_of(tmp_path, "".join(left[turn].pop(0) for turn in turns))
        assert alarms(run) == [("independent-copies",)] and "2 jobs of only one rank" in run.blames[0].message

    same_label = re.sub("(?m)^", "launcher-1 | ", text_of("copies-of-one-host"))
    jobs = zip(*(NcclRun(hosts=hosts).text().splitlines(True) for hosts in ("ab", "cd")), strict=True)
    for text in (same_label, "".join(map("".join, jobs))):
        assert run_of(tmp_path, text).verdict == "error"

    def labelled(*labels):
        return "".join(re.sub("(?m)^(?=.)", label, text) for label, text in zip(labels, copies, strict=True))

    for text in ("mpirun -np 2 ./all_reduce_perf\n" + "".join(copies), labelled("0: ", "1: ")):
        assert alarms(run_of(tmp_path, text)) == [("independent-copies",)]
    for text in (
        labelled("[job-7@1,0]<stdout>:", "[job-8@1,0]<stdout>:"),
        copies[0][:-300] + "\n" + copies[1],
    ):
        assert alarms(run_of(tmp_path, text)) == []


@pytest.mark.parametrize(
    ("gpu", "rate", "expected"),
    [
        (H100, lambda row, column: 390 + row, []),
        (H100, lambda *route: 200 if 5 in route else 390, [("slow-host", [5])]),
        (H100, lambda row, _: 200 if row == 5 else 390, [("slow-host", [5])]),
        (H100, lambda *route: 200 if route == (6, 2) else 390, [("slow-host", [2, 6])]),
        (H100, lambda *_: 50, [("below-reference", ())]),
        (H100, lambda *route: None if 5 in route else 390, [("p2p-off", ())]),
        ("NVIDIA A40", lambda row, column: 50 if row // 2 == column // 2 else 20, []),
        (
            "NVIDIA A40",
            lambda row, column: 8 if row == 5 else 50 if row // 2 == column // 2 else 20,
            [("slow-host", [5])],
        ),
    ],
)
def test_a_matrix_between_gpus_is_judged_as_links(tmp_path, gpu, rate, expected):
    run = run_of(tmp_path, nvbandwidth_log(rate, name=gpu))
    (links,) = run.of_kind(Links)
    assert [(blame.code, blame.ranks) for blame in run.blames] == expected
    assert links.matrix_gbs[6][2] == rate(6, 2) and run.exit_code == (3 if expected else 0)


def died(*lines, hosts=8):
    """A line is a launcher's, or a host's number and NCCL's warning."""
    names = [f"ip-10-0-0-{n}" for n in range(1, hosts + 1)]
    said = [
        line if isinstance(line, str) else "ip-10-0-0-{}:1:2 [0] x.cc:9 NCCL WARN {}".format(*line)
        for line in lines
    ]
    return "\n".join([*NcclRun(ranks=hosts, hosts=names).preamble(), *said, ""])


NO_ROUTE = "socketStartConnect: Connect to 10.0.0.{}<1> failed : No route to host".format
REFUSED = (
    "socketPollConnect: connect to 10.0.0.{}<1> returned Connection refused, exceeded retry count".format
)
CLOSED = "socketProgress: Connection closed by remote peer 10.0.0.{}<1>".format
COMPLETION = "NET/IB: Got completion from peer 10.0.0.{}<1> with status=12 vendor err 129".format
NO_PATH = "Call to ibv_modify_qp failed with 110 Connection timed out, remote GID ::ffff:10.0.0.{}".format
TIME_LIMIT = "slurmstepd: error: *** STEP 1.0 ON ip-10-0-0-1 CANCELLED AT 9 DUE TO TIME LIMIT ***"


@pytest.mark.parametrize(
    ("lines", "bad", "suspects"),
    [
        ([(1, NO_ROUTE(3)), (2, NO_ROUTE(3)), (4, REFUSED(1))], [3], []),
        ([(4, REFUSED(1)), (1, COMPLETION(3)), (2, COMPLETION(3)), (4, COMPLETION(1))], [3], []),
        ([(1, REFUSED(3)), (2, REFUSED(3))], [3], []),
        ([(1, NO_PATH(3)), (2, NO_PATH(3))], [3], []),
        ([(1, CLOSED(2)), (1, CLOSED(3))], [], [2, 3]),
        ([(5, COMPLETION(99))], [], [5]),
        ([(5, COMPLETION(99)), (6, COMPLETION(99))], [], []),
        ([(2, "NET/IB : Got async event : client reregistration"), TIME_LIMIT], [], []),
        ([(2, "Call to ibv_open_device failed"), TIME_LIMIT], [], []),
        ([(2, "Call to ibv_reg_mr failed"), TIME_LIMIT], [2], []),
        (["srun: error: Task launch for StepId=5.0 failed on node ip-10-0-0-3: Socket timed out"], [3], []),
        (
            [
                "srun: error: ip-10-0-0-1: task 0: Exited with exit code 3",
                "srun: error: ip-10-0-0-3: task 2: Segmentation fault",
            ],
            [],
            [3],
        ),
    ],
)
def test_bystanders_of_a_failure_are_not_blamed(tmp_path, lines, bad, suspects):
    run = run_of(tmp_path, died(*lines))
    found = [[int(name[-1]) for name in hosts_with(run, verdict)] for verdict in ("bad", "suspect")]
    assert (run.verdict, found) == ("error", [bad, suspects])


def test_a_connection_without_an_address_points_to_the_silent_host(tmp_path):
    warning = "socketPollConnect: connect returned Connection refused, exceeded error retry count (35)"
    assert alarms(run_of(tmp_path, died((1, warning), (2, warning), hosts=3))) == [
        ("library-error", "ip-10-0-0-3")
    ]


@pytest.mark.parametrize("place", [r"(on +larch\d+)", r"(?m)^(larch\d+)"])
def test_a_host_is_one_with_and_without_its_domain(tmp_path, place):
    for name in ("p2p-off", "connect-failed"):
        run = run_of(tmp_path, re.sub(place, r"\1.example.org", text_of(name)))
        assert (len(hosts_with(run, "bad")), hosts_with(run, "suspect")) == (1, [])


def test_other_words_for_a_transport(tmp_path):
    info = "gpu-1:1:2 [0] NCCL INFO {}\n".format
    near, far = (info(f"GPU Direct RDMA {word} for GPU 18000 / HCA 0") for word in ("Enabled", "Disabled"))
    log = NcclRun(gpu=H100).text()
    assert alarms(run_of(tmp_path, far + near + log)) == []
    assert alarms(run_of(tmp_path, far + log)) == [("gdr-off", "gpu-1")]
    tcp = info("NET/OFI Selected Provider is tcp (found 1 nics)")
    assert alarms(run_of(tmp_path, tcp + log)) == [("socket-fallback", "gpu-1")]


@pytest.mark.parametrize(
    ("last_words", "verdict"),
    [
        (
            "[n1:9] 7 more processes have sent help message help-mpi-btl-openib.txt / error in device init",
            "pass",
        ),
        ('[n1:9] Set MCA parameter "orte_base_help_aggregate" to 0 to see all help / error messages', "pass"),
        ("all_reduce_perf -b 8 -e 8G: PASSED", "pass"),
        ("+ NCCL_DEBUG=WARN ./all_gather_perf -g 8", "error"),
        ("me@n1:~$ ./all_gather_perf", "error"),
        ("State: NODE_FAIL", "error"),
    ],
)
def test_what_follows_the_last_run(tmp_path, last_words, verdict):
    assert run_of(tmp_path, f"{NcclRun().text()}{last_words}\n").verdict == verdict


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        ("{}_{}/out.log", ["n1", "n2", "n3", "n4"]),
        ("{}-{}.log", ["gpu-1", "gpu-2", "gpu-3", "gpu-4"]),
        ("bw_{}_{}.log", ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]),
        ("{}_to_{}.txt", ["ant", "bee", "cat", "dog"]),
    ],
)
def test_the_names_of_files_give_the_hosts_of_pairs(tmp_path, name, hosts):
    fast = text_of("ib-write-bw")
    slow = re.sub(r"39\d\.", "92.", fast)
    run = run_of(
        tmp_path, {name.format(*pair): slow if hosts[2] in pair else fast for pair in combinations(hosts, 2)}
    )
    assert alarms(run) == [("slow-host", hosts[2])]
    assert sum(result.status == "slow" for result in run.of_kind(Collective)) == 3


def test_pairs_without_hosts_are_said_not_to_be_compared(tmp_path):
    run = run_of(tmp_path, {f"slurm-{n}.out": text_of("ib-write-bw") for n in range(3)})
    assert "3 logs of two ranks name no hosts" in run.facts.warnings[0]


def test_a_log_of_an_unknown_network_is_told_what_the_usual_one_gives(tmp_path):
    run = run_of(tmp_path, at(40, ("a", "b"), "all_reduce", 16, gpu=H100))
    assert "(--hardware h100), at least 233 is expected" in run.facts.sweeps[0].reference


def test_the_page_of_a_folder_leads_with_a_heat_map_of_each_test(tool):
    logs = {
        f"{a}{b}.log": at(40, (a, b), sizes=(1 << 28,)) + at(40, (a, b), ranks=4, sizes=(1 << 28,))
        for a, b in combinations("xyz", 2)
    }
    run_of(tool.folder, logs)
    assert tool("report", ".", "--out=report") == 0
    page = tool.read("report/report.html")
    assert page.index("Is any link slow?") < page.index("How fast are the collectives?")
    assert (tool.folder / "report/links-2.png").exists()


def test_a_table_of_all_reduce_bench_is_read_without_its_title(tmp_path):
    text = text_of("all-reduce-bench")
    whole, pasted = (run_of(tmp_path, log) for log in (text, text[text.index("| payload") :]))
    assert [each.busbw_gbs for each in pasted.results] == [each.busbw_gbs for each in whole.results]
