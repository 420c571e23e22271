"""`shardmq doctor` and the tools in tuning/. Only their working is tested, never a speed."""

import json
import os
import re
import resource
import socket
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lib.command import Failure
from lib.listener import find_process
from lib.load import run_loads

TUNING = Path(__file__).parents[2] / "tuning"
BRIEF = "--seconds", "0.1", "--runs", "1"

pytestmark = [pytest.mark.shardmq_only("these run the binary"), pytest.mark.time_limit(90)]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def tool(name, *arguments):
    return run(TUNING / name, "--binary", os.environ["SHARDMQ_BIN"], *arguments)


def doctor(folder, limits=()):
    def lower_limits():
        for kind, limit in dict(limits).items():
            resource.setrlimit(kind, (limit, limit))

    return run(os.environ["SHARDMQ_BIN"], "doctor", "--data-dir", folder, preexec_fn=lower_limits)


def finding(report, subject):
    """Its verdict, and the line after it."""
    lines = [*report.stdout.splitlines(), ""]
    (index,) = (index for index, line in enumerate(lines) if line[9:].startswith(subject))
    return lines[index].split()[0], lines[index + 1]


def test_doctor_checks_everything_and_creates_nothing(tmp_path):
    report = doctor(tmp_path / "not" / "yet")
    assert report.returncode == 0, report
    subjects = "I/O driver", "locked memory", "open files", "CPUs", "data folder", "free space", "sync"
    assert {finding(report, subject)[0] for subject in subjects} <= {"ok", "warning"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "kind, limit, subject, fix",
    [
        (resource.RLIMIT_NOFILE, 1024, "open files", "ulimit -n"),
        (resource.RLIMIT_MEMLOCK, 64 << 10, "locked memory", "ulimit -l"),
        (resource.RLIMIT_FSIZE, 1 << 30, "file size", "ulimit -f"),
    ],
)
def test_doctor_gives_the_fix_for_a_low_limit(tmp_path, kind, limit, subject, fix):
    verdict, advice = finding(doctor(tmp_path, {kind: limit}), subject)
    assert verdict == "warning" and fix in advice


def test_doctor_advises_enough_locked_memory(tmp_path):
    low = doctor(tmp_path, {resource.RLIMIT_MEMLOCK: 64 << 10})
    assert (low.returncode, finding(low, "I/O driver")[0]) == (0, "ok") and "epoll, because" in low.stdout
    advised = int(re.search(r"ulimit -l (\d+)", low.stdout)[1]) << 10
    report = doctor(tmp_path, {resource.RLIMIT_MEMLOCK: min(advised, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])})
    assert finding(report, "locked memory")[0] == "ok" and "io-uring" in report.stdout


def test_doctor_fails_where_a_broker_would(tmp_path):
    (tmp_path / "file").touch()
    report = doctor(tmp_path / "file" / "data")
    assert (report.returncode, finding(report, "data folder")[0]) == (1, "error")


def test_compare_prints_a_table_and_draws_it(new_server, tmp_path):
    url, chart = new_server().start().url, tmp_path / "chart.svg"
    report = tool("compare", f"a|b={url}", f"<c>={url}", "--only", "work,64k,latency", "--chart", chart, *BRIEF)
    (heads, _, *rows), (_, _, *costs) = map(str.splitlines, report.stdout.split("\n\n"))
    assert heads == r"| Workload | a\|b | <c> |", report
    assert [row.split()[1] for row in rows] == ["work", "64k", "latency,", "latency,"]
    assert [row.split()[1] for row in costs] == ["work", "64k", "latency"]
    assert {"a|b", "<c>", "work", "64k"} <= {element.text for element in ElementTree.parse(chart).iter()}


def test_compare_finds_the_broker_and_runs_the_workloads_of_plain_clients(new_server):
    server, workloads = new_server().start(), ["headers", "fair", "one-by-one", "crowd", "handshakes"]
    report = tool("compare", f"a={server.url}", "--only", ",".join(workloads), "--json", *BRIEF)
    lines = list(map(json.loads, report.stdout.splitlines()))
    assert [line["workload"] for line in lines if line["brokers"]["a"]["per_second"] > 0] == workloads, report
    assert f"process {server.process.pid} " in report.stderr
    assert any(line["brokers"]["a"]["broker_cpu_ns"] > 0 for line in lines)


def test_a_process_is_found_only_at_the_address_where_it_listens():
    with socket.create_server(("127.0.0.2", 0)) as listener:
        port = listener.getsockname()[1]
        assert find_process(f"amqps://user:secret@127.0.0.2:{port}/vhost?heartbeat=0")[0] == os.getpid()
        assert find_process(f"amqp://127.0.0.3:{port}") is None
    assert find_process(f"amqp://127.0.0.2:{port}") is None
    assert find_process("amqp://127.0.0.2:port") is None


def test_several_loads_start_together_and_pass_on_a_failure(new_server):
    url, binary, cpus = new_server().start().url, os.environ["SHARDMQ_BIN"], [min(os.sched_getaffinity(0))] * 3
    assert [summary["received"] for summary in run_loads(binary, url, ["--count", "50"], cpus)] == [50] * 3
    with pytest.raises(Failure, match="--size must be"):
        run_loads(binary, url, ["--size", "1"], cpus)


def test_compare_passes_on_why_a_run_failed(new_server):
    url = new_server().start().url.replace("guest:guest", "guest:wrong")
    report = tool("compare", f"a={url}", *BRIEF)
    assert report.returncode == 1 and "ACCESS_REFUSED" in report.stderr and "Traceback" not in report.stderr


def test_sweep_recommends_one_of_its_counts():
    report = tool("sweep", "--shards", "3,1", "--json", *BRIEF, "--", "--queues", "4", "--count", "5000")
    figures = json.loads(report.stdout)
    assert list(figures["shards"]) == ["1", "3"] and figures["recommended"] in (1, 3)
    assert all(result["per_second"] > 0 for result in figures["shards"].values())


def test_sweep_draws_shards_that_share_one_cpu(tmp_path):
    options = "--shards", "1,2,4", "--shard-cpus", "1", "--loads", "1", "--io", "epoll", "--chart", tmp_path / "a.svg"
    report = tool("sweep", *options, *BRIEF)
    assert "The shards had 1 of the CPUs" in report.stdout, report
    rate_ideal, rate, _, cost = (
        [tuple(map(float, point.split(","))) for point in line.get("points").split()]
        for line in ElementTree.parse(tmp_path / "a.svg").findall("{*}polyline[@stroke-width]")[:4]
    )
    assert len(rate) == len(cost) == 3
    assert {y for _, y in rate_ideal} == {rate[0][1]}


def test_sweep_refuses_more_cpus_than_there_are():
    report = tool("sweep", "--shard-cpus", "100000")
    assert report.returncode == 1 and "lower --shard-cpus" in report.stderr


def test_size_gives_a_figure_for_each_part():
    parts = "connections,transient,durable,unbound,exclusive,listing"
    report = tool("size", "--only", parts, "--json", "--seconds", "0.1", "--connections", "20", "--queues", "100")
    assert len(json.loads(report.stdout)) == 25, report


def test_work_queues_gives_a_figure_for_each_part():
    sizes = "--messages", "1000", "--rate", "200", "--delays", "10ms..50ms", "--keys", "1000"
    report = tool("work-queues", "--only", "backlog,lateness,rates,keys", "--json", *BRIEF, *sizes)
    assert len(json.loads(report.stdout)) == 23, report


def test_quotas_gives_the_figures_of_a_quota():
    report = tool("quotas", "--only", "max-publish-rate", "--publishers", "2", "--json", *BRIEF)
    assert len(json.loads(report.stdout)) == 4, report
