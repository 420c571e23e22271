"""Torn tails are cut off. Other damage stops start-up until `shardmq check --repair` has dealt with it."""

import os
import re
import subprocess

import pytest

from management import EVERYTHING, Api
from server import BINARY, STOP_S
from storage import LITTLE_MEMORY, bulky, flip_byte

BODIES = [*bulky(100), b"last" * 500]  # the last is too small for a segment, and so is only in the journal
RECORD_HEAD_MAX = 200  # a message's record starts no further than this before its body
CATALOG = "catalog.redb"


@pytest.fixture
def stopped(new_broker):
    """A cleanly stopped broker whose queue "jobs" holds BODIES, with a journal and segments."""
    broker = new_broker(*LITTLE_MEMORY, shards=1)
    broker.store([broker.queue(name="jobs")], BODIES[:-1])
    broker.end()
    first_journals = set(broker.folder.files("journal/*"))
    broker.start()  # its checkpoint leaves one copy of each message
    broker.until(lambda: not first_journals & set(broker.folder.files("journal/*")))
    broker.store(["jobs"], BODIES[-1:])
    broker.end()
    return broker


def check_refusal_and_repair(broker, path):
    """Gives what the refusal to start said, and what the repair did."""
    folder, name = broker.folder, str(path.relative_to(broker.folder.path))
    damaged = path.read_bytes() if path.exists() else None
    broker.server.check_refusal_to_start(name, f"shardmq check {folder.path}", "--repair")

    before = folder.contents()
    status, output = folder.check()
    assert status > 0 and name in output and "--repair" in output
    assert folder.contents() == before

    status, report = folder.check("--repair")
    assert status == 0, report
    if damaged is not None:
        assert [copy.read_bytes() == damaged for copy in folder.files("damaged/*")] == [True]
    assert folder.check()[0] == 0
    return broker.server.output, report


def offset_in(text):
    return int(re.search(r"offset (\d+)", text)[1])


def test_check_finds_nothing_and_changes_nothing_in_a_sound_folder(new_broker, ending):
    broker = new_broker(*LITTLE_MEMORY)
    broker.store([broker.queue()], BODIES)
    broker.end(ending)
    before = broker.folder.contents()
    for flags in [], ["--repair"]:
        status, output = broker.folder.check(*flags)
        assert status == 0 and "no damage" in output
    assert broker.folder.contents() == before


def test_torn_tail_is_cut_off_and_logged(new_broker):
    broker = new_broker()
    queue = broker.queue()
    broker.store([queue], BODIES[:2])
    known = (manifest := broker.folder.path / "manifest").read_bytes()
    broker.store([queue], BODIES[2:3])
    broker.end("kill")
    # As if the power had failed during the last sync.
    path, at = broker.folder.find("journal/*", BODIES[2])
    os.truncate(path, at + 1000)
    manifest.write_bytes(known)
    status, output = broker.folder.check()
    assert status == 0 and "torn tail" in output

    broker.start()
    (line,) = (entry for entry in broker.server.log if "torn tail" in entry["message"])
    assert (line["level"], line["file"]) == ("WARN", f"journal/{path.name}")
    assert at - RECORD_HEAD_MAX < line["offset"] < at
    broker.store([queue], [b"later"])
    broker.restart("kill")
    broker.expect_bodies(queue, [*BODIES[:2], b"later"])


@pytest.mark.parametrize("pattern", ["journal/*", "segments/*"], ids=["journal", "segment"])
def test_message_with_an_intact_copy_in_another_file_is_not_lost(new_broker, pattern):
    broker = new_broker(*LITTLE_MEMORY, shards=1)
    broker.store([broker.queue(name="jobs")], BODIES)
    broker.end()
    spilled = broker.folder.files("segments/*")[0].read_bytes()
    path, at = broker.folder.find(pattern, next(body for body in BODIES if body in spilled))
    flip_byte(path, at + 1000)
    assert "lost: message" not in check_refusal_and_repair(broker, path)[1]
    broker.start()
    broker.expect_bodies("jobs", BODIES)


@pytest.mark.parametrize("pattern, lost", [("journal/*", 100), ("segments/*", 40)], ids=["journal", "segment"])
def test_damaged_message_is_the_only_one_lost(stopped, pattern, lost):
    path, at = stopped.folder.find(pattern, BODIES[lost])
    flip_byte(path, at + 1000)
    refusal, report = check_refusal_and_repair(stopped, path)
    assert at - RECORD_HEAD_MAX < offset_in(refusal) == offset_in(report) < at
    assert re.findall(r'lost: message (\d+) of queue "jobs"', report) == [str(lost + 1)]
    stopped.start()
    stopped.expect_bodies("jobs", BODIES[:lost] + BODIES[lost + 1 :])


@pytest.mark.parametrize("pattern", ["journal/*", "segments/*"], ids=["journal", "segment"])
def test_damaged_file_header_costs_no_message(stopped, pattern):
    path = stopped.folder.files(pattern)[0]
    flip_byte(path, 0)
    refusal, _ = check_refusal_and_repair(stopped, path)
    assert offset_in(refusal) == 0
    stopped.start()
    stopped.expect_bodies("jobs", BODIES)


def test_shortened_segment_is_found(stopped):
    path = stopped.folder.files("segments/*")[0]
    os.truncate(path, size := path.stat().st_size - 1000)
    refusal, report = check_refusal_and_repair(stopped, path)
    assert offset_in(refusal) == size
    (lost,) = map(int, re.findall(r"lost: message (\d+)", report))
    stopped.start()
    stopped.expect_bodies("jobs", BODIES[: lost - 1] + BODIES[lost:])


@pytest.mark.parametrize("pattern, kept", [("journal/*", 0), ("segments/*", -1)], ids=["journal", "segment"])
def test_file_that_went_missing_after_a_clean_stop_is_noticed(stopped, pattern, kept):
    (path := stopped.folder.files(pattern)[0]).unlink()
    refusal, report = check_refusal_and_repair(stopped, path)
    assert "is missing" in refusal and "are lost" in report
    stopped.start()
    bodies = [body for body, _ in stopped.marked("jobs")]
    assert len(bodies) < len(BODIES) and bodies[kept] == BODIES[kept]


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(lambda path: path.write_bytes(path.read_bytes().replace(b"jobs", b"jabs")), id="altered"),
        pytest.param(lambda path: flip_byte(path, 0), id="header"),
        pytest.param(lambda path: os.truncate(path, 5000), id="shortened"),
        pytest.param(lambda path: os.truncate(path, 0), id="emptied"),
        pytest.param(os.unlink, id="missing"),
    ],
)
def test_messages_outlive_their_catalog(stopped, harm):
    harm(path := stopped.folder.path / CATALOG)
    _, report = check_refusal_and_repair(stopped, path)
    (queue,) = re.findall(r"recovered-\d+", report)
    stopped.start()
    stopped.expect_bodies(queue, BODIES)


def test_missing_catalog_is_noticed_when_no_message_is_stored(new_broker):
    broker = new_broker()
    broker.queue()
    broker.end()
    (path := broker.folder.path / CATALOG).unlink()
    check_refusal_and_repair(broker, path)
    broker.start()


@pytest.mark.parametrize("obstacle", ["name is taken", "vhost is deleted"])
def test_queue_that_an_old_catalog_does_not_know_is_adopted(new_broker, obstacle):
    broker = new_broker()
    broker.store([broker.queue(name="recovered-2")], [b"old"])
    broker.end()
    old = (path := broker.folder.path / CATALOG).read_bytes()
    if obstacle == "vhost is deleted":
        broker.start()
        broker.disconnect()
        Api(broker.server.http_url).delete("vhosts/%2F")
        broker.end()
        old, with_vhost = path.read_bytes(), old
        path.write_bytes(with_vhost)
    broker.start()
    broker.store([broker.queue(name="jobs")], [b"new"])
    broker.end()
    path.write_bytes(old)

    status, report = broker.folder.check("--repair")
    assert status == 0, report
    (adopted,) = re.findall(r"now in the queue (\S+)", report)
    broker.server.start()
    Api(broker.server.http_url).put("permissions/%2F/guest", EVERYTHING)
    broker.attach(broker.server.url)
    broker.expect_bodies(adopted, [b"new"])
    if obstacle == "name is taken":
        broker.expect_bodies("recovered-2", [b"old"])


def test_repair_is_finished_though_nobody_reads_its_report(stopped):
    flip_byte(stopped.folder.files("segments/*")[0], 1000)
    reader, writer = os.pipe()
    os.close(reader)
    for flags, status in ([], 1), (["--repair"], 0), ([], 0):
        command = [BINARY, "check", *flags, stopped.folder.path]
        assert subprocess.run(command, stdout=writer, stderr=writer, timeout=STOP_S).returncode == status
    os.close(writer)
