"""Each case overloads a broker in one way. `Rig.overload` has the demands that they share."""

import contextlib
import errno
import glob
import os
import resource
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pytest
from pika import spec

import server
from cluster import LOCAL
from management import Api
from preloading import preload
from rig import MIB, PERSISTENT, ClusterRig, Rig
from streams import PATIENCE_S, Feed, Sink, pump
from waiting import until
from wire import HEARTBEAT, Wire

NewRig = Callable[..., Rig]
LARGEST = 16 * MIB


def fill(rig: Rig, queue: str, count: int, size: int, **properties: object) -> None:
    pump(Feed(rig.wire(), "", queue, count, size, **properties))


def wrap_broker(folder: Path, monkeypatch: pytest.MonkeyPatch, prefix: str) -> None:
    """Has the broker started by way of a shell command."""
    script = folder / "broker"
    script.write_text(f'#!/bin/sh\nexec {prefix} "{server.BINARY}" "$@"\n')
    script.chmod(0o700)
    monkeypatch.setattr(server, "BINARY", script)


@pytest.mark.parametrize("mode", [1, PERSISTENT], ids=["transient", "persistent"])
@pytest.mark.parametrize("publishers, count, size", [(500, 512, 4096), (32, 2, LARGEST)], ids=["4KiB", "16MiB"])
def test_publishers_with_no_consumer(new_rig: NewRig, publishers: int, count: int, size: int, mode: int) -> None:
    rig = new_rig()
    with rig.overload():
        queues = [rig.queue(f"backlog-{number}") for number in range(4)]
        pump(*(Feed(rig.wire(), "", queues[n % 4], count, size, delivery_mode=mode) for n in range(publishers)))
        for queue in queues:
            assert Counter(rig.drain(queue)) == dict.fromkeys(range(count), publishers // 4)
        rig.expect_empty_disk()


def test_consumers_that_never_read(new_rig: NewRig) -> None:
    rig, count = new_rig(), 500_000
    with rig.overload():
        queue, stalled = rig.queue("backlog"), [rig.wire() for _ in range(400)]
        for wire in stalled:
            wire.consume(queue)
        fill(rig, queue, count, 4096, delivery_mode=PERSISTENT)
        assert rig.ready(queue) > 0, "the sockets' buffers took it all"
        rig.disconnect(stalled)
        until(lambda: rig.ready(queue) == count, PATIENCE_S)
        assert rig.drain(queue) == list(range(count))
        rig.expect_empty_disk()


def test_consumers_that_never_read_large_messages(new_rig: NewRig) -> None:
    rig = new_rig()
    with rig.overload():
        queues, stalled = [rig.queue(f"large-{number}") for number in range(24)], [rig.wire() for _ in range(24)]
        for queue, wire in zip(queues, stalled):
            fill(rig, queue, 2, LARGEST)
            wire.consume(queue)
        rig.server.wait_for_log(seconds=PATIENCE_S, message="closing connection")
        rig.disconnect(stalled)
        for queue in queues:
            until(lambda queue=queue: rig.ready(queue) == 2, PATIENCE_S)
            assert rig.drain(queue) == [0, 1]


def test_consumers_that_never_ack(new_rig: NewRig) -> None:
    """Two that take turns are the worst, since no two of a consumer's deliveries are neighbours."""
    rig, count = new_rig(memory_mib=128), 2_000_000
    with rig.overload():
        queue = rig.queue("backlog")
        feed, *sinks = Feed(rig.wire(), "", queue, count, 16), *(Sink(rig.wire(), [queue], 0, False) for _ in "ab")
        pump(feed, *sinks)
        assert all(sink.numbers for sink in sinks)
        rig.disconnect(sink.wire for sink in sinks)
        until(lambda: rig.ready(queue) == count, PATIENCE_S)
        assert rig.drain(queue) == list(range(count))


def test_consumer_that_acks_only_at_the_end(new_rig: NewRig) -> None:
    rig, count = new_rig(), 250_000
    with rig.overload():
        queue = rig.queue("backlog")
        sink = Sink(rig.wire(), [queue], count, no_ack=False)
        pump(Feed(rig.wire(), "", queue, count, 4096, delivery_mode=PERSISTENT), sink)
        assert sink.numbers == list(range(count))
        sink.wire.send(spec.Basic.Ack(count, multiple=True))
        sink.wire.barrier()
        rig.expect_empty_disk()


@pytest.mark.parametrize("kind, mode, readers", [("classic", 1, 10), ("classic", PERSISTENT, 100), ("quorum", 1, 10)])
def test_fanout_of_the_largest_messages(new_rig: NewRig, kind: str, mode: int, readers: int) -> None:
    """Each reader takes the first message of ten queues."""
    rig, count = new_rig(), 24
    with rig.overload():
        queues = [rig.queue(f"fan-{number}", {"x-queue-type": kind}, "amq.fanout") for number in range(1000)]
        pump(Feed(rig.wire(), "amq.fanout", "", count, LARGEST, delivery_mode=mode))
        print(f"\n{count * LARGEST // MIB} MiB published, {rig.disk() // MIB} MiB on disk")
        assert rig.disk() < 4 * count * LARGEST
        wires = [rig.wire() for _ in range(readers)]
        for wire in wires:
            wire.qos(1)
        sinks = [Sink(wire, queues[number::100], 10, no_ack=False) for number, wire in enumerate(wires)]
        pump(*sinks)
        assert all(sink.numbers == [0] * 10 for sink in sinks)
        for wire in wires:
            wire.close()
        assert rig.drain(queues.pop()) == list(range(count))
    is_stored = (kind, mode) != ("classic", 1)
    assert {rig.ready(queue) for queue in queues} == {count if is_stored else 0}
    assert rig.drain(queues[0]) == list(range(count if is_stored else 0))
    rig.delete(*queues)
    rig.expect_empty_disk()


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("width, count, size", [(60, 4, 4 * MIB), (300, 500, 4096)], ids=["4MiB", "4KiB"])
def test_fanout_in_a_cluster(new_rig: NewRig, width: int, count: int, size: int, kind: str) -> None:
    """Other nodes get a copy for each queue, where the publisher's credit counts one."""
    rig, arguments = new_rig(ClusterRig), {"x-queue-type": kind}
    with rig.overload():
        queues = [rig.queue(f"fan-{number}", arguments, "amq.fanout") for number in range(width)]
        pump(Feed(rig.wire(), "amq.fanout", "", count, size, delivery_mode=PERSISTENT))
    assert {rig.ready(queue) for queue in queues} == {count}
    assert all(rig.drain(queue) == list(range(count)) for queue in queues[:6])


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_publishers_with_no_consumer_in_a_cluster(new_rig: NewRig, kind: str) -> None:
    rig, arguments = new_rig(ClusterRig), {"x-queue-type": kind}
    with rig.overload():
        queues = [rig.queue(f"backlog-{number}", arguments) for number in range(4)]
        pump(*(Feed(rig.wire(), "", queues[n % 4], 512, 4096, delivery_mode=PERSISTENT) for n in range(500)))
    for queue in queues:
        assert Counter(rig.drain(queue)) == dict.fromkeys(range(512), 125)


def test_a_follower_that_falls_behind_in_a_cluster(new_rig: NewRig) -> None:
    """Its link stays up, as when its network or its disk is slow."""
    rig, arguments = new_rig(ClusterRig), {"x-queue-type": "quorum", **LOCAL}
    with rig.overload() as bystander:
        queues = [rig.queue(f"backlog-{number}", arguments) for number in range(32)]
        feeds = [Feed(rig.wire(), "", queue, 256, 65536, delivery_mode=PERSISTENT) for queue in queues]
        with bystander.excusing():
            rig.cluster[3].freeze()
            pump(*feeds)
            assert rig.server.links() == {2, 3}
            rig.cluster[3].thaw()
        api = Api(rig.server.http_url)
        for queue in queues:
            until(lambda queue=queue: set(api.get(f"queues/%2F/{queue}")["lag"].values()) == {0}, PATIENCE_S)
    assert all(rig.drain(queue) == list(range(256)) for queue in queues)


def quorum_queues(rig: ClusterRig, count: int, leader: int = 1, **arguments: object) -> list[str]:
    """They are bound to `amq.fanout`."""
    names, api = [f"many-{number}" for number in range(count)], Api(rig.cluster[leader].http_url)
    for name in names:
        api.put(f"queues/%2F/{name}", {"durable": True, "arguments": {"x-queue-type": "quorum", **LOCAL, **arguments}})
        rig.control.call(spec.Queue.Bind(queue=name, exchange="amq.fanout"), spec.Queue.BindOk)
    return names


@pytest.mark.parametrize("fault", ["disk", "link"])
def test_a_stalled_follower_of_many_queues_in_a_cluster(new_rig: NewRig, tmp_path: Path, fault: str) -> None:
    """A frozen process reads nothing, so the leader sees a link that is as slow as can be."""
    rig, flag = new_rig(ClusterRig, memory_mib=128), tmp_path / "hang"
    follower = rig.cluster[3]
    follower.env = {**preload("hanging_disk", tmp_path), "HANGING_DISK": str(flag)}
    rig.cluster.restart(3)
    stall, resume = (flag.touch, flag.unlink) if fault == "disk" else (follower.freeze, follower.thaw)
    with rig.overload() as bystander:
        queues, feed = quorum_queues(rig, 500), Feed(rig.wire(), "amq.fanout", "", 2, 400_000)
        with bystander.excusing():
            stall()
            try:
                pump(feed)
            finally:
                resume()
        api = Api(rig.server.http_url)
        for queue in queues:
            until(lambda queue=queue: set(api.get(f"queues/%2F/{queue}")["lag"].values()) == {0}, PATIENCE_S)
    assert {rig.ready(queue) for queue in queues} == {2}


def test_consumers_of_many_queues_that_never_read_in_a_cluster(new_rig: NewRig) -> None:
    rig, count = new_rig(ClusterRig, memory_mib=128), 100
    with rig.overload():
        queues, stalled = quorum_queues(rig, 200, leader=2), [rig.wire() for _ in range(20)]
        for wire in stalled:
            for queue in queues:
                wire.consume(queue)
        pump(Feed(rig.wire(), "amq.fanout", "", count, 30_000))
        assert sum(map(rig.ready, queues)) > 0, "the sockets' buffers took it all"
        rig.disconnect(stalled)
        until(lambda: {rig.ready(queue) for queue in queues} == {count}, PATIENCE_S)
        assert rig.drain(queues[0]) == list(range(count))


@pytest.mark.parametrize("lost", [[3], [2, 3]], ids=["with a lease", "without"])
def test_publishers_to_leaderless_queues_in_a_cluster(new_rig: NewRig, lost: list[int]) -> None:
    """Half of them use confirms, and half of each kind disconnect."""
    rig = new_rig(ClusterRig, memory_mib=128)
    queues, wires = quorum_queues(rig, 100, leader=3, **{"x-quorum-initial-group-size": 1}), rig.crowd(1200)
    for wire in wires[::2]:
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    rig.cluster.kill(*lost)
    if len(lost) > 1:
        rig.server.wait_until_lease_ends(rig.control)
    for number, wire in enumerate(wires):
        wire.publish("", queues[number % len(queues)], bytes(200_000), delivery_mode=PERSISTENT)
        wire.flush()
        if number % 4 >= 2:
            wire.sock.close()
    time.sleep(3)
    assert rig.memory("VmHWM") <= rig.memory_limit
    print(f"\npeak {rig.memory('VmHWM') / MIB:.0f} of {rig.memory_limit // MIB} MiB while the queues have no leader")
    rig.cluster.start(*lost)
    acks = sum(wire.next().is_a(spec.Basic.Ack) for wire in wires[::4])
    assert sum(map(rig.ready, queues)) >= acks
    rig.check_memory()
    print(f"peak {rig.peak / MIB:.0f} MiB once they have one again, {acks} of {len(wires[::4])} confirmed")


def test_ten_thousand_connections_at_once(new_rig: NewRig) -> None:
    """They vanish together too."""
    rig = new_rig(memory_mib=128)
    with rig.overload():
        before = rig.descriptors()
        rig.disconnect(rig.crowd(10_000))
        # Each shard may have opened a journal since.
        until(lambda: rig.descriptors() <= before + 2, PATIENCE_S)


def test_no_descriptors_left(new_rig: NewRig) -> None:
    rig, count = new_rig(), 100_000
    with rig.overload():
        queue, publisher, consumer = rig.queue("backlog"), rig.wire(), rig.wire()
        resource.prlimit(rig.pid, resource.RLIMIT_NOFILE, (256, 256))
        crowd: list[Wire] = []
        with pytest.raises(AssertionError, match="connection limit"):
            while len(crowd) < 256:
                crowd.append(rig.wire())
        silent = [socket.create_connection((rig.params.host, rig.params.port)) for _ in range(1000)]
        pump(Feed(publisher, "", queue, count, 4096, delivery_mode=PERSISTENT))
        pump(sink := Sink(consumer, [queue], count))
        assert sink.numbers == list(range(count))
        (node,) = Api(rig.server.http_url).get("nodes")
        assert 200 < node["fd_used"] < node["fd_total"] == 256
        assert "disk operation failed" not in rig.server.output
        for connection in silent:
            connection.close()
        rig.disconnect(crowd)


def test_descriptors_taken_from_the_store_too(new_rig: NewRig) -> None:
    rig, count = new_rig(), 100_000
    with rig.overload() as bystander:
        feed = Feed(rig.wire(), "", rig.queue("backlog"), count, 4096, delivery_mode=PERSISTENT)
        limits = resource.prlimit(rig.pid, resource.RLIMIT_NOFILE)
        with bystander.excusing():
            resource.prlimit(rig.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
            pump(feed, until=lambda: "blocking publishers" in rig.server.output)
            end = time.monotonic() + 5
            pump(feed, until=lambda: time.monotonic() > end)
            assert rig.ready("backlog") < count
            resource.prlimit(rig.pid, resource.RLIMIT_NOFILE, limits)
        pump(feed)
    assert rig.drain("backlog") == list(range(count))


@pytest.mark.parametrize("free_min", ["32MiB", "0"], ids=["with the alarm", "until writes fail"])
def test_disk_that_fills_and_is_freed(
    new_rig: NewRig, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, free_min: str
) -> None:
    """The disk is a tmpfs that only the broker's mount namespace has. The script's third argument is its folder."""
    mount = """sh -c 'mount -t tmpfs -o size=1g tmpfs "$3" && exec "$0" "$@"'"""
    wrap_broker(tmp_path, monkeypatch, f"unshare --map-root-user --mount {mount}")
    rig, count = new_rig(flags=["--disk-free-min", free_min]), 500
    with rig.overload(restarts=False) as bystander:
        fill(rig, rig.queue("earlier"), 50_000, 4096, delivery_mode=PERSISTENT)
        queue, ballast = rig.queue("backlog"), rig.folder() / "ballast"
        feeds = [Feed(rig.wire(), "", queue, count, 4096, delivery_mode=PERSISTENT) for _ in range(200)]
        with bystander.excusing():
            with ballast.open("wb", buffering=0) as file:
                with pytest.raises(OSError) as refusal:
                    while True:
                        file.write(bytes(MIB))
                assert refusal.value.errno == errno.ENOSPC
                file.truncate(file.tell() - 64 * MIB)
            pump(*feeds, until=lambda: "blocking publishers" in rig.server.output)
            end = time.monotonic() + 10
            pump(*feeds, until=lambda: time.monotonic() > end)
            assert not all(feed.is_done() for feed in feeds)
            pump(sink := Sink(rig.wire(), ["earlier"], 50_000, no_ack=False))
            assert sink.numbers == list(range(50_000))
            ballast.unlink()
        pump(*feeds)
        assert Counter(rig.drain(queue)) == dict.fromkeys(range(count), len(feeds))
        rig.delete("earlier")
        rig.expect_empty_disk()


def beat(wires: list[Wire], seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for wire in wires:
            wire.frame(HEARTBEAT, 0, b"")
            wire.flush()
        time.sleep(0.3)


def test_process_frozen_and_resumed(new_rig: NewRig) -> None:
    """For longer than the heartbeats, the handshake and the consumer timeout allow."""
    rig, count = new_rig(), 100_000
    with rig.overload() as bystander:
        feed = Feed(rig.wire(), "", rig.queue("backlog"), count, 4096, delivery_mode=PERSISTENT)
        pump(feed, until=lambda: feed.confirmed > 1000)
        worker, newcomer, jobs = rig.wire(), rig.wire(handshake=False), rig.queue("jobs", {"x-consumer-timeout": 5000})
        fill(rig, jobs, 1, 8)
        newcomer.greet()
        job, healthy, dead = worker.get(jobs), [rig.wire(heartbeat=2) for _ in range(300)], rig.wire(heartbeat=2)
        with bystander.excusing():
            os.kill(rig.pid, signal.SIGSTOP)
            worker.ack(job)
            worker.flush()
            beat(healthy, 15)
            os.kill(rig.pid, signal.SIGCONT)
        newcomer.start_ok()
        newcomer.expect(spec.Connection.Tune)
        newcomer.tune_and_open()
        beat(healthy, 2)
        for wire in *healthy, worker:
            wire.close()
        dead.expect_hang_up()
        assert rig.ready(jobs) == 0
        pump(feed)
    assert rig.drain("backlog") == list(range(count))


def test_wall_clock_jumping(new_rig: NewRig, tmp_path: Path) -> None:
    """libfaketime moves the clock of the broker's process alone."""
    libraries = glob.glob("/usr/lib*/faketime/libfaketimeMT.so.1") + glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    assert libraries, "this case needs the package libfaketime"
    offset = tmp_path / "offset"
    offset.write_text("+0")
    fake = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_CACHE_DURATION": "1", "DONT_FAKE_MONOTONIC": "1"}
    rig = new_rig(env={"LD_PRELOAD": libraries[0], **fake})
    with rig.overload() as bystander:
        lasting = rig.queue("lasting", {"x-message-ttl": 600_000, "x-expires": 600_000})
        brief, worker = rig.queue("brief", {"x-message-ttl": 1000}), rig.wire(heartbeat=5)
        fill(rig, lasting, 100, 8, delivery_mode=PERSISTENT)
        worker.get(lasting)
        for days in 400, -400, 0:
            fill(rig, brief, 1, 8)
            (tmp_path / "next").write_text(f"{days:+}d")
            (tmp_path / "next").replace(offset)
            beat([worker], 3)
            assert logged_date(rig) == subprocess.check_output(["date", "-uI", f"-d{days} days"], text=True).strip()
            assert (rig.ready(lasting), rig.ready(brief)) == (99, 0)
            worker.barrier()
            bystander.await_round()
    assert rig.drain(lasting) == list(range(100))


def logged_date(rig: Rig) -> str:
    """The broker's own idea of the date, from the line that it logs about a client of another protocol."""
    wire = rig.wire(handshake=False)
    with contextlib.closing(wire.sock):
        wire.sock.sendall(b"not AMQP")
        return rig.server.wait_for_log(message="closing connection", peer=wire.address)["timestamp"][:10]
