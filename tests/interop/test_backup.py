"""`shardmq backup` and `shardmq restore` on a single broker."""

import contextlib
import http.client
import os
import resource
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from pika import spec

from accounts import password_of, user
from backups import (
    BALLAST,
    FAILED,
    HEADER_SIZE,
    LAST_PASS,
    MESSAGES,
    OFFLINE,
    Download,
    RetryLoop,
    back_up,
    frames,
    restore,
)
from client import numbered
from features import LONG_MS, QUORUM, dead_letter_to, publish_all, reject
from manage import Commands
from management import EVERYTHING, Api, in_order, pick
from server import BINARY
from storage import LITTLE_MEMORY, PERSISTENT, TIDYING_S, TRANSIENT, DataFolder, StoringBroker, bulky, flip_byte
from test_parking import park
from test_ttl_changes import BRIEF_MS, let_brief_ttl_pass
from waiting import until


@pytest.fixture
def file(tmp_path):
    return tmp_path / "broker.backup"


@pytest.fixture
def restored(new_server):
    """Restores a backup, and gives a broker on the new folder."""
    with contextlib.ExitStack() as brokers:

        def make(path):
            broker = StoringBroker(restore(path, new_server(shards=3)).start())
            brokers.callback(broker.disconnect)
            return broker

        yield make


def api_of(broker):
    return Api(broker.server.http_url)


def limit_file_size(size):
    """Gives what a command must run first, so that its writes fail as on a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


def test_definitions_and_messages_come_back_as_they_were(new_broker, restored, file):
    broker = new_broker(*LITTLE_MEMORY)
    api, backlog = api_of(broker), [*bulky(150), bytes(3 << 20), *numbered(5000)]
    api.put("vhosts/shop", {"description": "orders", "default_queue_type": "quorum"})
    api.post("vhosts/shop/deletion/protection", {})
    api.put("users/app", {"password": "a secret", "tags": "monitoring"})
    api.put("permissions/shop/app", EVERYTHING)
    api.put("user-limits/app/max-connections", {"value": 7})
    api.put("policies/shop/short", {"pattern": "^s", "definition": {"max-length": 5}})
    broker.queue({"x-max-priority": 9}, bind=broker.exchange("topic", "events", durable=True), key="a.#", name="ranked")
    broker.store([broker.queue(name="backlog")], backlog)
    small = [broker.queue(name=f"small{n}") for n in range(80)]
    broker.store(small, [b"only"])
    broker.store([broker.queue(QUORUM, name="quorum")], [b"stored all the same"], delivery_mode=TRANSIENT)
    properties = {"delivery_mode": PERSISTENT, "headers": {"n": 1}, "timestamp": 7, "expiration": str(LONG_MS)}
    for body, priority in (b"low", 1), (b"high", 9), (b"low again", 1):
        broker.publish("events", "a.b", body, priority=priority, **properties)
        broker.publish("events", "a.b", b"transient", priority=priority)
    definitions = in_order(api.get("definitions"))
    broker.ch.queue_declare("exclusive", exclusive=True)

    result = back_up(broker.server, file)
    assert result == {"file": str(file), "queues": 83, "messages": len(backlog) + 84, "bytes": file.stat().st_size}
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and os.listdir(file.parent) == [file.name]
    assert broker.marked("small0") == [(b"only", False)]

    copy = restored(file)
    assert in_order(api_of(copy).get("definitions")) == definitions
    assert Api(copy.server.http_url, ("app", "a secret")).get("whoami")["name"] == "app"
    copy.publish("events", "a.c", b"new", priority=1, delivery_mode=PERSISTENT)
    copy.restart("kill", shards=2)
    ranked = copy.messages("ranked")
    assert [body for *_, body in ranked] == [b"high", b"low", b"low again", b"new"]
    method, kept, _ = ranked[0]
    assert (method.exchange, method.routing_key, method.redelivered) == ("events", "a.b", False)
    assert {name: getattr(kept, name) for name in properties} == properties
    copy.expect_bodies("backlog", backlog)
    assert copy.bodies("quorum") == [b"stored all the same"]
    assert [copy.bodies(queue) for queue in small] == [[b"only"]] * len(small)


def test_deliveries_parking_and_waiting_dead_letters_are_kept(new_broker, restored, file):
    broker = new_broker()
    broker.store([broker.queue(name="classic")], numbered(6))
    wire, held = broker.hold("classic", 4)
    wire.ack(held[1])
    wire.send(spec.Basic.Reject(held[2].method.delivery_tag, requeue=True))
    wire.barrier()
    park(broker, broker.queue(QUORUM, name="quorum"), b"poison")
    broker.store(["quorum"], [b"tried", b"fresh"])
    for _ in range(3):
        reject(broker, "quorum", requeue=True)
    patient = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish", **dead_letter_to("later")}
    broker.store([broker.queue({**QUORUM, **patient}, name="dying")], [b"has nowhere to go"])
    reject(broker, "dying")
    assert (broker.ready("quorum"), broker.ready("dying")) == (2, 0)

    back_up(broker.server, file)
    copy = restored(file)
    assert copy.marked("classic") == [(b"0", True), (b"2", True), (b"3", True), (b"4", False), (b"5", False)]
    parked = api_of(copy).get("queues/%2F/quorum/messages", parked="true")
    assert [pick(row, "payload", "parked") for row in parked] == [("poison", True)]
    (tried, counted, _), (fresh, *_) = copy.messages("quorum")
    assert (tried.redelivered, counted.headers["x-delivery-count"], fresh.redelivered) == (True, 3, False)
    assert copy.marked("dying") == [(b"has nowhere to go", True)]


def test_messages_keep_their_age_and_their_time_to_live(new_broker, restored, file):
    broker = new_broker()
    broker.store([broker.queue(name="spared")], [b"backlog"])
    api_of(broker).put("policies/%2F/brief", {"pattern": "^spared", "definition": {"message-ttl": BRIEF_MS}})
    broker.store(["spared"], [b"later"])
    broker.store([broker.queue({"x-message-ttl": 1000}, name="aged")], [b"old"])
    broker.hold("aged", 1)
    let_brief_ttl_pass(broker, 1000)
    back_up(broker.server, file)
    copy = restored(file)
    assert (copy.bodies("aged"), copy.bodies("spared")) == ([], [b"backlog"])


def test_messages_that_change_queues_meanwhile_are_there_once_even_after_a_conversion(new_broker, restored, file):
    broker = new_broker()
    api, bodies = api_of(broker), [*BALLAST, b"moved", b"rejected", b"consumed"]
    broker.store([broker.queue(name="read")], [b"was here"])
    broker.store([broker.queue(dead_letter_to("new"), name="source")], bodies)
    download = Download(broker.server)
    download.read_until(MESSAGES)

    broker.queue(name="new")
    for queue in "read", "source":
        Commands(broker.server.http_url).run("queues", "convert", queue, "--to", "quorum", "--yes")
    api.post("queues/%2F/source/move", {"to": "read", "count": len(BALLAST) + 1})
    reject(broker, "source")
    assert broker.get("source")[2] == b"consumed"
    until(lambda: broker.ready("new"))
    assert LAST_PASS not in download.kinds

    copy = restored(download.save(file))
    copy.expect_bodies("read", [b"was here", *BALLAST, b"moved"])
    assert api_of(copy).get("queues/%2F/read")["type"] == "quorum"
    assert (copy.bodies("new"), copy.bodies("source")) == ([b"rejected"], [])


def test_a_retry_loop_that_never_stops_loses_and_repeats_nothing(new_broker, restored, tmp_path):
    broker, files = new_broker(shards=3), [tmp_path / str(n) for n in range(3)]
    with RetryLoop([broker] * 3, [{}, QUORUM, {}], 200) as loop:
        for file in files:
            loop.await_round()
            back_up(broker.server, file)
        loop.await_round()
    for file in files:
        assert loop.restored_bodies(restored(file)) == loop.bodies


@pytest.mark.time_limit(90)
def test_a_hold_ends_by_itself_under_a_slow_reader_and_the_last_pass_is_repeated(new_broker, restored, file):
    broker = new_broker()
    broker.store([broker.queue(name="a")], BALLAST)
    broker.store([broker.queue(dead_letter_to("dead"), name="doomed")], [b"outlives its queue"])
    for name in "b", "dead":
        broker.queue(name=name)
    broker.exchange("x-delayed-message", name="x", durable=True, arguments={"x-delayed-type": "fanout"})
    due, delayed = broker.queue(bind="x"), "exchanges/%2F/x/delayed"
    broker.publish("x", "", b"due", headers={"x-delay": LONG_MS}, delivery_mode=PERSISTENT)
    (held,) = api_of(broker).get(delayed)
    download = Download(broker.server)
    with ThreadPoolExecutor() as threads:
        move, source, target = download.stall_in_last_pass(threads, "a", "b")
        delivery = threads.submit(api_of(broker).post, f"{delayed}/{held['handle']}/deliver", None)
        reject(broker, "doomed")
        broker.ch.queue_delete("doomed")  # which waits for the dead letter, and so for the end of the hold
        assert move.result()["moved"] == len(BALLAST)
        delivery.result()
    until(lambda: api_of(broker).get("exchanges/%2F/x")["messages_delayed"] == 0)
    copy = restored(download.save(file))
    assert download.kinds.count(LAST_PASS) > 1 and "hold has run out" in broker.server.output
    assert (copy.bodies(due), api_of(copy).get(delayed)) == ([b"due"], [])
    copy.expect_bodies(target, BALLAST)
    assert (copy.bodies(source), copy.bodies("dead")) == ([], [b"outlives its queue"])
    assert api_of(copy).status("GET", "queues/%2F/doomed") == 404


def test_a_stalled_backup_pins_no_disk_and_ends_with_its_users_rights(new_broker, file):
    broker = new_broker(*LITTLE_MEMORY)
    api = api_of(broker)
    api.put("users/watcher", user("watcher", "monitoring", "policymaker"))
    assert Api(broker.server.http_url, ("watcher", password_of("watcher"))).status("GET", "backup") == 401
    assert Api(broker.server.http_url, None).status("GET", "backup") == 401

    api.put("users/admin", user("admin", "administrator"))
    broker.store([broker.queue(name="q")], BALLAST * 2)
    download = Download(broker.server, f"admin:{password_of('admin')}")
    download.read_until(MESSAGES)
    Commands(broker.server.http_url).fails("backup", file, saying=["another backup is being made"])
    broker.ch.queue_purge("q")
    until(lambda: not broker.folder.files("segments/*"), TIDYING_S)

    api.delete("users/admin")
    broker.server.wait_for_log(message="a backup has failed")
    assert b"no longer an administrator" in download.read_until(FAILED)
    with pytest.raises(http.client.IncompleteRead):
        download.response.read()
    download.close()
    file.write_bytes(download.content)
    OFFLINE.fails("restore", file, "--data-dir", file.parent / "new", saying=["no longer an administrator"])


@pytest.mark.parametrize("fault", ["Ctrl-C", "broker killed", "disk full"])
def test_a_backup_that_fails_leaves_the_earlier_file_and_no_other(new_broker, file, fault):
    broker = new_broker()
    broker.store([broker.queue(name="q")], BALLAST * 2)
    file.write_bytes(b"the last good one")

    command, env = [BINARY, "backup", file], Commands(broker.server.http_url).env
    limit = limit_file_size(1 << 20) if fault == "disk full" else None
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, preexec_fn=limit) as process:
        if fault != "disk full":
            while len(os.listdir(file.parent)) < 2:
                assert process.poll() is None
            broker.server.process.send_signal(signal.SIGSTOP)
            if fault == "Ctrl-C":
                process.send_signal(signal.SIGINT)
            else:
                broker.end("kill")
        errors = process.communicate()[1]
    broker.server.process.send_signal(signal.SIGCONT)
    cause = {"Ctrl-C": "interrupted", "broker killed": "connection to the broker was lost", "disk full": "cannot write"}
    assert process.returncode == 1 and "no backup was written" in errors and cause[fault] in errors
    assert DataFolder(file.parent).contents() == {file: b"the last good one"}


def test_a_terminal_shows_the_progress(new_broker, file):
    broker = new_broker()
    broker.store([broker.queue(name="q")], BALLAST * 2)
    with Commands(broker.server.http_url).at_terminal("backup", file) as terminal:
        while not os.listdir(file.parent):
            assert terminal.process.poll() is None
        broker.server.process.send_signal(signal.SIGSTOP)
        try:
            terminal.expect(" of about ")
        finally:
            broker.server.process.send_signal(signal.SIGCONT)
        assert terminal.status() == 0
        terminal.expect("backed up the definitions, 1 queue and 28 messages")


def test_a_bad_backup_or_a_used_folder_is_refused_with_nothing_written(new_broker, file, tmp_path):
    broker = new_broker()
    messages = [("", broker.queue(), body, {"delivery_mode": PERSISTENT}) for body in bulky(2, 256)]
    publish_all(broker, messages)
    back_up(broker.server, file)
    good, bad, folder = file.read_bytes(), tmp_path / "bad", tmp_path / "parent/new"
    header, parts = good[:HEADER_SIZE], frames(good)

    def expect_refusal(content, words, flipped=None):
        bad.write_bytes(content)
        if flipped is not None:
            flip_byte(bad, flipped)
        OFFLINE.fails("restore", bad, "--data-dir", folder, saying=[words])
        assert not folder.parent.exists()

    expect_refusal(b'{"vhosts": []}', "not a shardmq backup")
    expect_refusal(good + b"\0", "damaged")
    expect_refusal(good, "damaged", flipped=16)
    expect_refusal(b"", "cut short")
    offset = HEADER_SIZE
    for index, part in enumerate(parts):
        expect_refusal(good[:offset], "cut short")
        expect_refusal(good[: offset + len(part) - 1], "cut short")
        expect_refusal(good, f"damaged at offset {offset}", flipped=offset + 3)
        expect_refusal(good, f"damaged at offset {offset}", flipped=offset + len(part) - 1)
        expect_refusal(header + b"".join(parts[: index + 1] + parts[index:]), "damaged")
        offset += len(part)

    broker.end()
    before = broker.folder.contents()
    OFFLINE.fails("restore", file, "--data-dir", broker.folder.path, saying=["is not empty"])
    assert broker.folder.contents() == before

    assert "2 queues and 2 messages" in OFFLINE("restore", file, "--data-dir", folder)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    DataFolder(folder).files("segments/*")[0].unlink()
    assert DataFolder(folder).check()[0] == 1


def test_a_restore_that_cannot_write_removes_what_it_has_written(new_broker, file, tmp_path):
    broker = new_broker()
    broker.store([broker.queue(name="q")], [*bulky(80), bytes(3 << 20)])
    back_up(broker.server, file)

    command = [BINARY, "restore", file, "--data-dir", tmp_path / "new"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size(5 << 19))
    assert result.returncode == 1 and "File too large" in result.stderr
    assert os.listdir(tmp_path) == [file.name]
