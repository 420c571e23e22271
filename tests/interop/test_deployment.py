"""The systemd unit, the image's settings, and the backup procedure."""

import base64
import contextlib
import ctypes
import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.request

import pytest

from sandbox import ALLOW, KILL_PROCESS, Filter
from server import BINARY, REPOSITORY, START_S
from storage import LITTLE_MEMORY, StoringBroker, bulky
from waiting import until

UNIT = (REPOSITORY / "tuning/shardmq.service").read_text()
SECCOMP_EQUAL = 4

pytestmark = pytest.mark.time_limit(30)
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


def unit_values(key):
    return re.findall(rf"^{key}=(.*)", UNIT, re.MULTILINE)


def calls_in(name):
    """Expands a group such as @system-service."""
    if not name.startswith("@"):
        return {name}
    lines = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True).splitlines()[1:]
    return {call for line in map(str.strip, lines) if line and line[0] != "#" for call in calls_in(line)}


@functools.cache
def calls_of_unit():
    calls = set()
    for line in unit_values("SystemCallFilter"):
        named = {call for name in line.lstrip("~").split() for call in calls_in(name)}
        calls = calls - named if line.startswith("~") else calls | named
    return calls


def confined_to(calls):
    """A process that is started inside dies at any other call, or at a socket that the unit forbids."""
    rules = Filter(KILL_PROCESS)
    for call in calls - {"socket"}:
        rules.add(ALLOW, call)
    for family in unit_values("RestrictAddressFamilies")[0].split():
        is_family = (ctypes.c_uint32 * 6)(0, SECCOMP_EQUAL, getattr(socket, family))  # a struct scmp_arg_cmp
        rules.add(ALLOW, "socket", is_family)
    return rules.on_children()


def fetch(server, path):
    request = urllib.request.Request(server.http_url + path)
    request.add_header("Authorization", "Basic " + base64.b64encode(b"guest:guest").decode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read()


@pytest.fixture
def manager(tmp_path):
    """The socket on which systemd would listen."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(tmp_path / "notify"))
        notices.settimeout(START_S)
        yield notices


def test_manager_hears_ready_and_stopping(new_server, manager):
    server = new_server(env={"NOTIFY_SOCKET": manager.getsockname()}).spawn()
    assert manager.recv(100) == b"READY=1\n"
    server.wait_for_log(message="ready")
    server.stop()
    assert manager.recv(100) == b"STOPPING=1\n"


def test_failed_start_is_never_reported_as_ready(new_server, manager):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = [f"127.0.0.1:{taken.getsockname()[1]}"]
        new_server(listen=listen, env={"NOTIFY_SOCKET": manager.getsockname()}).check_refusal_to_start("in use")
    manager.setblocking(False)
    with pytest.raises(BlockingIOError):
        manager.recv(100)


def test_absent_manager_is_only_a_warning(new_server, tmp_path):
    server = new_server(env={"NOTIFY_SOCKET": str(tmp_path / "absent")}).start()
    server.wait_for_log(level="WARN", message="cannot reach the service manager at NOTIFY_SOCKET")


@needs_systemd
def test_systemd_accepts_the_unit(tmp_path):
    path = tmp_path / "shardmq.service"
    path.write_text(UNIT.replace("/usr/local/bin/shardmq", str(BINARY)).replace("/bin/kill", "/bin/true"))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0 and path.name not in result.stderr, result.stderr


@needs_systemd
@pytest.mark.parametrize("driver", ["io-uring", "epoll"])
def test_unit_allows_every_call_that_the_broker_makes(new_server, manager, driver):
    flags = *LITTLE_MEMORY, "--io", driver
    server = new_server(shards=2, flags=flags, env={"NOTIFY_SOCKET": manager.getsockname()})
    bodies = bulky(200)
    with confined_to(calls_of_unit()):
        broker = StoringBroker(server.start())
        queue = broker.queue()
        broker.store([queue], bodies)
        until(lambda: broker.folder.files("segments/*"))
        for path in "/", "/metrics", "/api/overview", "/api/nodes", "/api/shards", "/api/definitions":
            assert fetch(server, path)
        server.process.send_signal(signal.SIGHUP)
        broker.restart("kill")
        broker.expect_bodies(queue, bodies)
        broker.end()


@needs_systemd
@pytest.mark.parametrize("call", ["io_uring_setup", "sched_setaffinity", "setpriority"])
def test_unit_makes_no_needless_exception(new_server, call):
    with confined_to(calls_of_unit() - {call}):
        assert new_server().spawn().wait() == -signal.SIGSYS


def test_variables_of_the_image_are_settings():
    """The broker ignores an unknown one, so the image would listen only on loopback."""
    usage = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    names = re.findall(r"SHARDMQ_(\w+)", (REPOSITORY / "Dockerfile").read_text())
    assert {"LISTEN", "HTTP"} <= set(names)
    for name in names:
        assert f"--{name.lower().replace('_', '-')} <" in usage


def test_exported_definitions_restore_the_topology(new_broker, tmp_path):
    old, path = new_broker(), tmp_path / "definitions.json"
    exchange = old.exchange("fanout", durable=True)
    queue = old.queue(bind=exchange)
    old.store([queue], [b"not in the export"])
    subprocess.run([BINARY, "definitions", "export", path, "--url", old.server.http_url], check=True)
    new = new_broker("--definitions", path)
    new.publish(exchange, "", b"routed")
    assert new.bodies(queue) == [b"routed"]


def follow_manual(section, data_dir, scratch):
    """Runs the commands in that section of the page on backups, on this folder and without systemd."""
    page = (REPOSITORY / "docs/backup.md").read_text()
    script = re.search(rf"## {section}\n\n```sh\n(.*?)```", page, re.DOTALL)[1]
    script = re.sub(r"(?m)^systemctl .*", "", script).replace("shardmq check", f"{BINARY} check")
    assert set(re.findall(r" (/\w+/\w+)", script.replace(str(BINARY), ""))) == {"/var/lib", "/var/backups"}
    script = script.replace("/var/lib/shardmq", str(data_dir.parent)).replace("/var/backups", str(scratch))
    subprocess.run(["sh", "-ec", script], check=True)


@contextlib.contextmanager
def frozen(server):
    """The folder stands still meanwhile, as in a snapshot."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(server.process.pid, os.WUNTRACED)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("method", ["copy", "snapshot"])
def test_restore_brings_back_the_moment_of_the_backup(new_server, tmp_path, method):
    server = new_server(shards=2, flags=LITTLE_MEMORY)
    server.data_dir /= "shardmq-data"
    broker, bodies = StoringBroker(server.start()), bulky(200)
    exchange = broker.exchange("fanout", durable=True)
    queue = broker.queue(bind=exchange)
    broker.store([queue], bodies)
    if method == "copy":
        broker.end()
        follow_manual("Copy the data folder", server.data_dir, tmp_path)
        broker.start()
    else:
        with frozen(server):
            follow_manual("Copy the data folder", server.data_dir, tmp_path)

    broker.expect_bodies(queue, bodies)
    later = broker.queue()
    broker.store([queue, later], [b"later"])
    broker.end()

    follow_manual("Restore a copy", server.data_dir, tmp_path)
    broker.start(shards=3)
    broker.publish(exchange, "", b"routed")
    broker.expect_bodies(queue, [*bodies, b"routed"])
    assert not broker.exists(later)
    broker.end()
