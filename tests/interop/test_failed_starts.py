"""A start that fails leaves the data folder as it was, and `shardmq check` only reads it."""

import fcntl
import json
import os
import socket
import subprocess
import tarfile

import pytest

from sandbox import run_under
from server import BINARY, REPOSITORY, STOP_S
from storage import DataFolder
from waiting import until

# Root may write anywhere, unless it gives up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def state_of(path):
    return {entry: entry.is_file() and entry.read_bytes() for entry in path.rglob("*")}


def unpack(version, folder):
    with tarfile.open(REPOSITORY / "tests/formats" / version / "data.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def expect_refusal(server, *words):
    before = state_of(server.data_dir)
    server.check_refusal_to_start(*words)
    assert state_of(server.data_dir) == before


@pytest.fixture(params=["new", "alone", "node"])
def server(request, new_server, new_cluster):
    """One that is not started, on an empty folder or on one of an earlier format."""
    if request.param == "node":
        cluster = new_cluster()
        unpack("4-cluster", cluster.folder)
        return cluster[1]
    server = new_server(shards=2)
    if request.param == "alone":
        unpack("4", server.data_dir)
    return server


def test_taken_port_refused_io_uring_and_bad_definitions_change_nothing(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server.flags = "--listen", f"127.0.0.1:{taken.getsockname()[1]}"
        expect_refusal(server, "already in use")

    (path := tmp_path / "definitions.json").write_text(json.dumps({"queues": [{"name": "q", "vhost": "nowhere"}]}))
    server.flags = "--definitions", path
    expect_refusal(server, "nothing was changed")

    server.flags = "--io", "io-uring"
    run_under(server, "prlimit", "--memlock=65536")
    expect_refusal(server, "io_uring")


def test_any_shortage_of_descriptors_changes_nothing(server):
    before = state_of(server.data_dir)
    for limit in range(8, 100, 2):
        run_under(server, "prlimit", f"--nofile={limit}")
        server.spawn()
        until(lambda: not server.running or any(entry.get("message") == "ready" for entry in server.log))
        started = server.running
        server.kill()
        if started:
            break
        assert state_of(server.data_dir) == before, server.output
    assert started and limit > 8


def test_another_nodes_id_changes_nothing(new_cluster):
    cluster = new_cluster()
    unpack("4-cluster", cluster.folder)
    cluster[2].data_dir = cluster[1].data_dir
    expect_refusal(cluster[2], "is the data folder of node 1")
    cluster[1].id = None
    expect_refusal(cluster[1], "is the data folder of node 1")


@pytest.mark.parametrize("version", ["4", "4-cluster"])
def test_read_only_folder_can_be_checked_but_not_served(new_server, version):
    server = new_server()
    unpack(version, server.data_dir)
    server.data_dir = min(server.data_dir.rglob("format")).parent
    paths = [server.data_dir, *server.data_dir.rglob("*")]
    run_under(server, *UNPRIVILEGED)
    for path in server.data_dir.glob("journal/*"):
        path.chmod(0o400)
    expect_refusal(server, "cannot write to", ".journal")
    try:
        for path in paths:
            path.chmod(0o500 if path.is_dir() else 0o400)
        command = [*UNPRIVILEGED, BINARY, "check", server.data_dir]
        result = subprocess.run(command, capture_output=True, text=True, timeout=STOP_S)
        assert result.returncode == 0 and "no damage" in result.stdout, result
    finally:
        for path in paths:
            path.chmod(0o700)


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf], ids=["whole-file", "range"])
def test_locked_catalog_is_not_damage(new_server, lock):
    server = new_server()
    unpack("4", server.data_dir)
    before = state_of(server.data_dir)
    with open(server.data_dir / "catalog.redb", "r+b") as catalog:
        lock(catalog, fcntl.LOCK_EX)
        server.check_refusal_to_start("catalog.redb is locked")
        status, output = DataFolder(server.data_dir).check("--repair")
    assert status > 0 and "catalog.redb is locked" in output
    assert "--repair" not in server.output + output
    assert state_of(server.data_dir) == before
    server.start()
