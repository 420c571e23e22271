"""Queue features across restarts and crashes, and on backlogs that do not fit in memory."""

import time

import pytest
from pika import spec

from client import Broker, numbered
from features import LONG_MS, QUORUM, dead_letter_to, deaths, placement, publish_all, reject, take

COUNT, SIZE = 1500, 16 << 10  # together more than the memory limit

pytestmark = [pytest.mark.time_limit(60), pytest.mark.one_shard_too]


def connect(server):
    return Broker(server.url, server)


def restart(broker, crash=False, down_until=0):
    """Brings the broker back with another number of shards."""
    server = broker.server
    if crash:
        server.kill()
    broker.disconnect()
    if not crash:
        server.stop()
    time.sleep(max(down_until - time.monotonic(), 0))
    server.shards = 3
    successor = connect(server.start())
    successor.prefix, successor.names = broker.prefix, broker.names
    return successor


@pytest.fixture
def small_broker(new_server, shards):
    broker = connect(new_server(shards=shards, flags=("--memory-limit", "16MiB")).start())
    yield broker
    broker.disconnect()


def publish_backlog(broker, queue, properties=lambda n: {}):
    messages = enumerate(numbered(COUNT))
    publish_all(
        broker, (("", queue, b.ljust(SIZE), {"delivery_mode": 1 + n % 2, **properties(n)}) for n, b in messages)
    )


def drain(broker, queue, count):
    wire = broker.wire()
    wire.consume(queue, no_ack=True)
    numbers = [int(wire.expect(spec.Basic.Deliver).body) for _ in range(count)]
    wire.expect_silence()
    return numbers


def test_message_time_runs_on_while_the_broker_is_down(own_broker):
    dead = own_broker.queue()
    by_queue = own_broker.queue({"x-message-ttl": 1000, **dead_letter_to(dead)})
    by_message, lasting = own_broker.queue(dead_letter_to(dead)), own_broker.queue({"x-message-ttl": LONG_MS})
    for queue, expiration in (by_queue, None), (by_message, "1000"), (lasting, str(LONG_MS)):
        own_broker.publish("", queue, queue, delivery_mode=2, expiration=expiration)
    broker = restart(own_broker, down_until=time.monotonic() + 1.05)
    assert broker.bodies(by_queue) == broker.bodies(by_message) == []
    assert set(take(broker, dead, 2)) == {by_queue.encode(), by_message.encode()}
    assert broker.get(lasting)[1].expiration == str(LONG_MS)


def test_timers_of_messages_and_queues_start_again_untouched(own_broker):
    dead, exchange = own_broker.queue(), own_broker.exchange("fanout", durable=True, auto_delete=True)
    source = own_broker.queue({"x-message-ttl": 1000, **dead_letter_to(dead)})
    lasting, unused = own_broker.queue({"x-expires": LONG_MS}), own_broker.queue({"x-expires": 1000}, bind=exchange)
    own_broker.publish("", source, b"m", delivery_mode=2)
    broker = restart(own_broker)
    assert deaths(broker.get(dead)[1]) == [(source, "expired", 1)]
    broker.until(lambda: not broker.exists(exchange))
    assert (broker.exists(unused), broker.exists(lasting)) == (False, True)


def test_priorities_and_limits_survive(own_broker):
    ranked, limited = own_broker.queue({"x-max-priority": 9}), own_broker.queue({"x-max-length-bytes": 3})
    for n, body in enumerate(numbered(9)):
        for queue in ranked, limited:
            own_broker.publish("", queue, body, delivery_mode=2, priority=n % 3)
    assert own_broker.get(ranked)[2] == b"2"
    broker = restart(own_broker)
    broker.publish("", ranked, b"x", priority=1)
    broker.publish("", limited, b"x")
    assert b"".join(broker.bodies(ranked)) == b"58147x036"
    assert b"".join(broker.bodies(limited)) == b"78x"


def test_delivery_count_survives(own_broker):
    dead = own_broker.queue()
    queue = own_broker.queue({**QUORUM, "x-delivery-limit": 2, **dead_letter_to(dead)})
    own_broker.publish("", queue, b"m", delivery_mode=2)
    for _ in range(2):
        reject(own_broker, queue, requeue=True)
    own_broker.until(lambda: own_broker.ready(queue))
    broker = restart(own_broker)
    assert reject(broker, queue, requeue=True)[1].headers["x-delivery-count"] == 2
    assert deaths(broker.get(dead)[1]) == [(queue, "delivery_limit", 1)]


def test_history_of_a_dead_letter_is_continued(own_broker):
    queue = own_broker.queue({"x-dead-letter-exchange": ""})
    own_broker.publish("", queue, b"m", delivery_mode=2)
    reject(own_broker, queue)
    own_broker.until(lambda: own_broker.ready(queue))
    broker = restart(own_broker)
    reject(broker, queue)
    assert deaths(broker.get(queue)[1]) == [(queue, "rejected", 2)]


def test_same_key_picks_the_same_queue(own_broker):
    exchange, keys = own_broker.exchange("x-consistent-hash", durable=True), [f"key-{n}" for n in range(200)]
    queues = [own_broker.queue() for _ in range(6)]
    for n in 3, 0, 5, 1, 4, 2:
        own_broker.ch.queue_bind(queues[n], exchange, str(n + 1))
    own_broker.ch.queue_delete(queues.pop(0))
    before = placement(own_broker, exchange, queues, keys)
    assert placement(restart(own_broker), exchange, queues, keys) == before


def test_exchange_bindings_and_alternates_survive_a_crash(own_broker):
    alternate, source = (own_broker.exchange("fanout", durable=True) for _ in range(2))
    inner = own_broker.exchange("direct", durable=True, internal=True, arguments={"alternate-exchange": alternate})
    own_broker.ch.exchange_bind(inner, source)
    queue = own_broker.queue(bind=alternate)
    broker = restart(own_broker, crash=True)
    broker.publish(source, "", b"m")
    assert broker.bodies(queue) == [b"m"]


def test_transient_messages_in_a_quorum_queue_survive_a_crash(own_broker):
    queue = own_broker.queue(QUORUM)
    own_broker.fill([queue], 20)
    assert restart(own_broker, crash=True).bodies(queue) == numbered(20)


def test_committed_publishes_survive_a_crash(own_broker):
    queues, wire = own_broker.queues(), own_broker.wire()
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    for queue in queues:
        wire.publish("", queue, b"m", delivery_mode=2)
    wire.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    broker = restart(own_broker, crash=True)
    assert all(broker.bodies(queue) == [b"m"] for queue in queues)


@pytest.mark.parametrize("reason", ["rejected", "expired", "maxlen"])
def test_crash_loses_no_dead_letter(own_broker, reason):
    """Each message is in its queue or among the dead letters, or in both."""
    cause = {"rejected": {}, "expired": {"x-message-ttl": 20}, "maxlen": {"x-max-length": 5}}[reason]
    dead, count = own_broker.queue(), 1600
    sources = own_broker.queues(arguments={**cause, **dead_letter_to(dead)})
    publish_all(own_broker, (("", sources[n % len(sources)], b"%d" % n, {"delivery_mode": 2}) for n in range(count)))
    if reason == "rejected":
        wire = own_broker.wire()
        for source in sources:
            wire.send(spec.Basic.Consume(queue=source, consumer_tag=source, nowait=True))
        for event in wire.deliveries(count):
            wire.send(spec.Basic.Reject(event.method.delivery_tag, requeue=False))
        wire.flush()
    own_broker.until(lambda: own_broker.ready(dead))
    broker = restart(own_broker, crash=True)
    wire, missing = broker.wire(), set(numbered(count))
    for queue in dead, *sources:
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=queue, no_ack=True, nowait=True))
    while missing:
        event = wire.poll(3)
        assert event, f"{len(missing)} messages are lost"
        missing.discard(event.body)


def test_backlog_on_disk_is_delivered_by_priority(small_broker):
    queue = small_broker.queue({"x-max-priority": 4})
    publish_backlog(small_broker, queue, lambda n: {"priority": n % 5})
    assert drain(small_broker, queue, COUNT) == sorted(range(COUNT), key=lambda n: -(n % 5))


def test_backlog_on_disk_expires_into_dead_letters(small_broker):
    """A lasting message at the head holds the others until all are published."""
    dead = small_broker.queue()
    queue = small_broker.queue(dead_letter_to(dead))
    publish_backlog(small_broker, queue, lambda n: {"expiration": "1"} if n else {})
    assert int(small_broker.get(queue)[2]) == 0
    assert drain(small_broker, dead, COUNT - 1) == list(range(1, COUNT))
    assert small_broker.ready(queue) == 0


@pytest.mark.parametrize("limit", [{"x-max-length": 1200}, {"x-max-length-bytes": 1200 * SIZE}], ids=["count", "bytes"])
def test_backlog_on_disk_drops_its_head_into_dead_letters(small_broker, limit):
    dead = small_broker.queue()
    queue = small_broker.queue({**limit, **dead_letter_to(dead)})
    publish_backlog(small_broker, queue)
    assert drain(small_broker, dead, COUNT - 1200) + drain(small_broker, queue, 1200) == list(range(COUNT))


def test_delivery_counts_are_kept_in_a_backlog_on_disk(small_broker):
    queue = small_broker.queue(QUORUM)
    publish_backlog(small_broker, queue)
    for count in None, 1:
        wire = small_broker.wire()
        wire.consume(queue)
        for n in range(COUNT):
            event = wire.expect(spec.Basic.Deliver)
            assert (int(event.body), (event.properties.headers or {}).get("x-delivery-count")) == (n, count)
        wire.close()
