"""A file that must exist and is missing or short is damage, however the broker ended."""

import os
import shutil
import tarfile

import pytest

from cluster import LOCAL
from features import QUORUM
from server import REPOSITORY
from storage import LITTLE_MEMORY, TIDYING_S, DataFolder, bulky
from waiting import until

BODIES = bulky(200, 1024)


def expect_damage_and_repair(server, *words):
    folder = DataFolder(server.data_dir)
    before = folder.contents()
    server.check_refusal_to_start("shardmq check", *words)
    status, output = folder.check()
    assert status == 1 and words[0] in output
    assert folder.contents() == before
    status, output = folder.check("--repair")
    assert status == 0, output
    assert folder.check()[0] == 0


def test_cut_journal_is_damage_and_a_repair_keeps_what_is_left(new_broker, ending):
    broker = new_broker(shards=3)
    broker.store([queue := broker.queue()], BODIES)
    broker.end(ending)
    path, at = broker.folder.find("journal/*", BODIES[100])
    os.truncate(path, at)
    expect_damage_and_repair(broker.server, path.name, f"cut short at offset {at}")
    broker.start()
    broker.expect_bodies(queue, BODIES[:100])


@pytest.mark.parametrize("lost", ["journal/*", "journal", "segments/*", "manifest"])
def test_file_that_goes_missing_after_a_crash_is_damage(new_broker, lost):
    broker = new_broker(*LITTLE_MEMORY)
    broker.store([queue := broker.queue()], bodies := bulky(100))
    # Only the segments have their messages once the idle broker has replaced its journal.
    until(lambda: b"segments/" in (broker.folder.path / "manifest").read_bytes(), TIDYING_S)
    broker.end("kill")
    listed = (broker.folder.path / "manifest").read_text()
    path = next(path for path in sorted(broker.folder.path.glob(lost)) if "*" not in lost or path.name in listed)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    expect_damage_and_repair(broker.server, path.name, "is missing")
    broker.start()
    if lost == "manifest":
        broker.expect_bodies(queue, bodies)


def test_folder_of_format_4_keeps_its_own_list_and_then_gets_a_manifest(new_server):
    server = new_server(shards=2)
    with tarfile.open(REPOSITORY / "tests/formats/4/data.tar.gz") as archive:
        archive.extractall(server.data_dir, filter="data")
    path = DataFolder(server.data_dir).files("segments/*")[0]
    content = path.read_bytes()
    path.unlink()
    server.check_refusal_to_start(path.name, "is missing")
    path.write_bytes(content)
    server.start().kill()
    path.unlink()
    expect_damage_and_repair(server, path.name, "is missing")


def test_journal_of_format_4_that_is_cut_after_a_clean_stop_is_damage(new_server):
    server = new_server(shards=2)
    with tarfile.open(REPOSITORY / "tests/formats/4/data.tar.gz") as archive:
        archive.extractall(server.data_dir, filter="data")
    path = max(DataFolder(server.data_dir).files("journal/*"), key=os.path.getsize)
    os.truncate(path, path.stat().st_size // 2)
    expect_damage_and_repair(server, path.name, "is damaged at offset")
    server.start()


def test_space_is_freed_while_not_even_the_manifest_can_be_written(new_broker):
    broker = new_broker(*LITTLE_MEMORY)
    broker.store([queue := broker.queue()], bodies := bulky(100))
    broker.restart()
    assert b"segments/" in (broker.folder.path / "manifest").read_bytes()
    broker.server.limit_file_size(0)
    broker.expect_bodies(queue, bodies)
    until(lambda: not broker.folder.files("segments/*.segment"))
    broker.end("kill")
    assert broker.folder.check()[0] == 0


def test_nodes_whose_journals_are_cut_or_gone_after_a_crash_are_rebuilt(new_cluster):
    cluster = new_cluster().start()
    broker = cluster.broker(1)
    broker.store([broker.queue({**QUORUM, **LOCAL}, name="jobs")], BODIES)
    cluster.wait_until_replicated("jobs")
    for id, pattern, harm in (2, "journal/*", lambda path: os.truncate(path, 100)), (3, "cluster/*", os.unlink):
        cluster.kill(id)
        harm(path := max(cluster[id].folder.files(pattern), key=os.path.getsize))
        status, output = cluster[id].folder.check()
        assert status == 1 and output.count(path.name) == 1
        cluster.start(id).wait_until_replicated("jobs")
        assert "will be rebuilt" in cluster[id].output
    cluster.force_to_lead(3, "jobs").expect_bodies("jobs", [*BODIES, b"last"])
