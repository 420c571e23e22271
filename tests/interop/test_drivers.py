"""The broker starts on hosts that refuse something, and says which I/O driver it runs on."""

import os
import random
import subprocess

import pytest

from client import Broker
from manage import Commands
from management import Api
from operating import Operator
from sandbox import DRIVER, FORBIDS_IO_URING, IO_URING, refusing, run_under
from server import BINARY
from waiting import until

FALLBACK = "using epoll in place of io_uring"
KIB_PER_SHARD = 256  # of locked memory, as the docs say

pytestmark = [pytest.mark.shardmq_only("these run the binary"), pytest.mark.time_limit(60)]
needs_io_uring = pytest.mark.skipif(FORBIDS_IO_URING, reason="needs io_uring")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run as another user")


def as_new_user():
    """The kernel counts locked memory and threads for each real user, and exempts root's capabilities."""
    return (
        "setpriv",
        f"--ruid={random.SystemRandom().randrange(40_000, 60_000)}",
        "--bounding-set=-all",
        "--inh-caps=-all",
    )


def driver_of(server):
    """Also checks that a message gets through."""
    broker = Broker(server.url, server)
    queue = broker.queue()
    broker.fill([queue], 1)
    assert len(broker.bodies(queue)) == 1
    broker.disconnect()
    (node,) = Api(server.http_url).get("nodes")
    return node["io_driver"]


def remarks(server):
    """The warnings, and the lines about a driver."""
    return [entry for entry in server.log if entry["level"] != "INFO" or "io_uring" in str(entry.get("message"))]


def doctor(folder, *flags):
    """Gives the exit status, and each subject's verdict and fact."""
    report = subprocess.run([BINARY, "doctor", "--data-dir", folder, *flags], capture_output=True, text=True)
    findings = {line[9:24].strip(): (line[:9].strip(), line[24:]) for line in report.stdout.splitlines()}
    return report.returncode, findings


def test_shared_brokers_run_on_the_driver_of_this_run(broker):
    assert {node["io_driver"] for node in Api(broker.server.http_url).get("nodes")} == {DRIVER}


@needs_io_uring
@pytest.mark.parametrize("choice, driver", [("auto", "io-uring"), ("io-uring", "io-uring"), ("epoll", "epoll")])
def test_status_and_doctor_name_the_chosen_driver(new_server, tmp_path, choice, driver):
    server = new_server(env={"SHARDMQ_IO": choice}).start()
    assert (driver_of(server), remarks(server)) == (driver, [])
    assert ["I/O", "driver", driver] in [line.split() for line in Commands(server.http_url)("status").splitlines()]
    status, findings = doctor(tmp_path, "--io", choice)
    assert (status, findings["I/O driver"]) == (0, ("ok", driver))


@pytest.mark.parametrize("calls", [IO_URING, ["io_uring_enter"]], ids=["as-docker", "only-enter"])
def test_forbidden_io_uring_means_epoll_and_one_log_line(new_server, calls):
    with refusing(*calls).on_children():
        server = new_server(shards=4).start()
    assert driver_of(server) == "epoll"
    (entry,) = remarks(server)
    assert (entry["level"], entry["message"]) == ("INFO", FALLBACK) and "not permitted here" in entry["cause"]


def test_demand_for_a_forbidden_io_uring_is_refused(new_server, tmp_path):
    with refusing(*IO_URING).on_children():
        new_server(flags=["--io", "io-uring"]).check_refusal_to_start("io_uring is not permitted here", "--io epoll")
        status, findings = doctor(tmp_path, "--io", "io-uring")
    assert (status, findings["I/O driver"][0]) == (1, "error")


def test_doctor_accepts_a_host_that_forbids_io_uring(tmp_path):
    with refusing(*IO_URING).on_children():
        status, findings = doctor(tmp_path)
    verdict, fact = findings["I/O driver"]
    assert (status, verdict) == (0, "ok") and fact.startswith("epoll, because io_uring is not permitted here")
    assert "locked memory" not in findings


def test_forbidden_pinning_is_only_a_warning(new_server, tmp_path):
    with refusing("sched_setaffinity").on_children():
        server = new_server(shards=4).start()
        status, findings = doctor(tmp_path)
    assert driver_of(server) == DRIVER
    assert ["not pinned" in entry["message"] for entry in server.log if entry["level"] == "WARN"] == [True]
    assert (status, findings["pinning"][0]) == (0, "warning")


@needs_io_uring
@pytest.mark.parametrize("online", [None, "not a list"], ids=["hidden", "garbled"])
def test_io_uring_needs_no_sysfs(new_server, online):
    script, namespace = "mount -t tmpfs none /sys", ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*namespace, script]).returncode != 0:
        pytest.skip("needs a mount namespace")
    if online:
        for kind in "cpu", "node":
            script += f"; mkdir -p /sys/devices/system/{kind}; echo {online} >/sys/devices/system/{kind}/online"
    server = new_server(shards=None)
    run_under(server, *namespace, f'{script}; exec "$@"', "sh")
    assert (driver_of(server.start()), remarks(server)) == ("io-uring", [])


@needs_io_uring
@needs_root
@pytest.mark.parametrize("shards", [2, 16])
def test_advised_locked_memory_is_enough_whatever_the_soft_limit(new_server, shards):
    server = new_server(shards=shards)
    run_under(server, "prlimit", f"--memlock=65536:{shards * KIB_PER_SHARD << 10}", *as_new_user())
    assert (driver_of(server.start()), remarks(server)) == ("io-uring", [])


@needs_io_uring
@needs_root
def test_too_little_locked_memory_for_many_shards_costs_at_most_one_log_line(new_server):
    """Some kernels do not count the rings themselves, and then io_uring still starts."""
    server = new_server(shards=16)
    run_under(server, "prlimit", f"--memlock={640 << 10}", *as_new_user())
    driver = driver_of(server.start())
    assert [entry["message"] for entry in remarks(server)] == {"epoll": [FALLBACK], "io-uring": []}[driver]


@needs_root
def test_too_few_threads_for_the_shards_are_an_error_and_no_panic(new_server):
    for limit in range(3, 14):
        server = new_server(shards=4)
        run_under(server, "prlimit", f"--nproc={limit}", *as_new_user())
        server.check_refusal_to_start("Resource temporarily unavailable")


@needs_io_uring
def test_each_node_shows_the_drivers_of_all(new_cluster):
    cluster = new_cluster()
    cluster[2].flags = "--io", "epoll"
    operator, drivers = Operator(cluster.start()), {1: "io-uring", 2: "epoll", 3: "io-uring"}
    until(lambda: operator.nodes(1, "io_driver") == operator.nodes(2, "io_driver") == drivers)
    rows = operator.commands(3)("cluster", "status").split("\n\n")[1].splitlines()
    assert [row.split()[5] for row in rows] == ["DRIVER", *drivers.values()]
