"""`redelivered` is set on every message that may have been delivered, and on few others."""

import pytest
from pika import spec

from client import numbered
from features import QUORUM
from operating import Operator
from preloading import preload
from storage import PERSISTENT, StoringBroker

BACKLOG = 300
WINDOW = 32  # no more than this is marked beyond a few slow deliveries


def marks(broker, queue):
    """Takes everything; gives the numbers that are marked."""
    count, wire = broker.ready(queue), broker.wire()
    wire.consume(queue, no_ack=True)
    return [int(event.body) for event in wire.deliveries(count) if event.method.redelivered]


def check_window(marked, delivered):
    assert marked == list(range(len(marked)))
    assert delivered <= len(marked) <= delivered + WINDOW


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_crash_marks_a_window_and_nothing_in_a_queue_that_nobody_read(new_broker, sync):
    broker = new_broker("--sync", sync)
    unread, got, consumed = broker.queue(), broker.queue(QUORUM), broker.queue()
    broker.store([unread, got, consumed], numbered(BACKLOG))
    wire, _ = broker.hold(got, 3)
    wire.qos(100)
    wire.consume(consumed)
    wire.deliveries(100)
    broker.restart("kill", shards=3)
    broker.restart("kill")
    assert marks(broker, unread) == []
    check_window(marks(broker, got), 3)
    check_window(marks(broker, consumed), 100)


def test_crash_after_a_clean_restart_keeps_its_marks(new_broker):
    broker = new_broker()
    queue = broker.queue()
    broker.store([queue], numbered(BACKLOG))
    broker.hold(queue, 3)
    broker.restart()
    broker.store([queue], [b"%d" % BACKLOG])
    broker.restart("kill")
    check_window(marks(broker, queue), 3)


def test_browsing_and_a_refused_move_mark_nothing(new_site):
    site = new_site()
    site.queue(name="q"), site.queue({"x-max-length": 0, "x-overflow": "reject-publish"}, name="full")
    site.store(["q"], numbered(10))
    site.api.get("queues/{v}/q/messages")
    assert site.api.post("queues/{v}/q/move", {"to": "full"})["left"] == 10
    site.restart("kill")
    assert marks(site, "q") == []


def test_consumers_go_on_while_the_disk_refuses_their_window_and_a_crash_then_marks_everything(new_broker):
    broker = new_broker()
    queue = broker.queue()
    broker.store([queue], numbered(BACKLOG))
    broker.server.limit_file_size(0)
    broker.hold(queue, 100)
    broker.restart("kill")
    assert marks(broker, queue) == list(range(BACKLOG))


def test_windows_count_again_once_the_disk_takes_writes(new_broker):
    broker = new_broker(shards=1)
    queue = broker.queue()
    broker.store([queue], numbered(BACKLOG))
    broker.server.limit_file_size(0)
    wire, _ = broker.hold(queue, 100)
    broker.server.limit_file_size()
    for number in BACKLOG, BACKLOG + 1:
        broker.publish("", queue, b"%d" % number, delivery_mode=PERSISTENT)
    wire.get(queue)
    broker.restart("kill")
    check_window(marks(broker, queue), 101)


def test_limits_drop_nothing_that_waits_for_its_window(new_broker):
    broker = new_broker()
    for arguments in {"x-message-ttl": 0}, {"x-max-length": 0}:
        queue, wire = broker.queue(arguments), broker.wire()
        wire.consume(queue, no_ack=True)
        broker.store([queue], numbered(BACKLOG))
        assert [event.body for event in wire.deliveries(BACKLOG)] == numbered(BACKLOG)


def test_delivery_that_waits_for_its_window_does_not_expire_because_another_consumer_leaves(new_server, tmp_path):
    hang = tmp_path / "hang"
    server = new_server(env={**preload("hanging_disk", tmp_path), "HANGING_DISK": str(hang)}).start()
    broker = StoringBroker(server)
    queue, staying, leaving = broker.queue({"x-message-ttl": 0}), broker.wire(), broker.wire()
    staying.consume(queue, no_ack=True, arguments={"x-priority": 1})
    leaving.consume(queue)
    hang.touch()
    leaving.publish("", queue, b"m", delivery_mode=PERSISTENT)
    leaving.flush()
    staying.expect_silence()
    leaving.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    hang.unlink()
    assert staying.expect(spec.Basic.Deliver).body == b"m"
    broker.disconnect()


def test_consumer_that_cancels_at_once_gets_nothing_after_its_cancel_ok(new_broker):
    broker = new_broker()
    queue, wire = broker.queue(), broker.wire()
    broker.publish("", queue, b"0", delivery_mode=PERSISTENT)
    wire.send(spec.Basic.Consume(queue=queue, consumer_tag="c", nowait=True))
    wire.send(spec.Basic.Cancel("c"))
    was_delivered = wire.next().is_a(spec.Basic.Deliver)
    if was_delivered:
        wire.expect(spec.Basic.CancelOk)
    wire.close_channel()
    assert broker.marked(queue) == [(b"0", was_delivered)]


def test_drain_marks_exactly_what_was_delivered_and_a_failover_only_a_window(cluster):
    operator, survivor = Operator(cluster), cluster.broker(3)
    unread, drained = (operator.declare(1, name, QUORUM) for name in ("unread", "drained"))
    survivor.store([unread, drained], numbered(BACKLOG))
    cluster.broker(1).hold(drained, 2)
    survivor.hold(drained, 1)
    operator.commands(1).run("cluster", "drain", "1", "--yes")
    assert marks(survivor, drained) == [0, 1, 2]

    cluster.restart(1)
    operator.wait_until_whole()
    failing, untouched = (operator.declare(2, name, QUORUM) for name in ("failing", "untouched"))
    survivor.store([failing, untouched], numbered(BACKLOG))
    survivor.hold(failing, 3)
    cluster.kill(2)
    check_window(marks(survivor, failing), 3)
    assert [marks(survivor, untouched), marks(survivor, unread)] == [[], []]
