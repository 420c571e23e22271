"""Messages and queues that expire."""

import time

import pytest
from pika import spec

from client import numbered
from features import LONG_MS, dead_letter_to, each_queue_type, take


def test_expiry_resumes_when_a_lasting_message_leaves_the_head(broker):
    dead = broker.queue()
    source = broker.queue(dead_letter_to(dead))
    broker.publish("", source, b"lasting")
    broker.publish("", source, b"brief", expiration="150")
    assert broker.get(source)[2] == b"lasting"
    assert broker.get(dead)[2] == b"brief"


@pytest.mark.one_shard_too
def test_ttl_zero_reaches_only_a_consumer_that_has_room(broker):
    dead = broker.queue()
    queue, wire = broker.queue({"x-message-ttl": 0, **dead_letter_to(dead)}), broker.wire()
    broker.publish("", queue, b"no consumer")
    assert broker.get(dead)[2] == b"no consumer"
    wire.qos(1)
    wire.consume(queue)
    broker.publish("", queue, b"room")
    assert wire.expect(spec.Basic.Deliver).body == b"room"
    broker.publish("", queue, b"no room")
    assert broker.get(dead)[2] == b"no room"


def let_pass(broker, milliseconds):
    """Waits until a message that is published now has expired by the broker's own clock."""
    dead = broker.queue()
    broker.publish("", broker.queue(dead_letter_to(dead)), b"", expiration=str(milliseconds))
    broker.get(dead)


@each_queue_type
def test_queue_ttl_empties_a_queue_that_nobody_touches(broker, kind):
    dead = broker.queue()
    queue = broker.queue({**kind, "x-message-ttl": 50, **dead_letter_to(dead)})
    broker.fill([queue], 20)
    assert take(broker, dead, 20) == numbered(20)
    assert broker.ready(queue) == 0


def test_expired_messages_are_dropped_without_a_dead_letter_exchange(broker):
    queues = broker.queues(arguments={"x-message-ttl": 20})
    broker.fill(queues, 3)
    broker.until(lambda: not any(broker.ready(queue) for queue in queues))


@pytest.mark.parametrize(("ttl", "expiration"), [(200, LONG_MS), (LONG_MS, 200)])
def test_shorter_time_counts_and_is_not_cut_short(broker, ttl, expiration):
    dead = broker.queue()
    queue = broker.queue({"x-message-ttl": ttl, **dead_letter_to(dead)})
    start = time.monotonic()
    broker.publish("", queue, b"m", expiration=str(expiration))
    broker.get(dead)
    assert time.monotonic() - start > 0.19


def test_live_message_keeps_its_expiration_and_gains_none_from_the_queue(broker):
    queue = broker.queue({"x-message-ttl": 2**27 * 1000})
    for expiration in str(LONG_MS), None:
        broker.publish("", queue, b"m", expiration=expiration)
        assert broker.get(queue)[1].expiration == expiration


def test_each_queue_expires_its_own_copy(broker):
    exchange = broker.exchange("fanout")
    brief, lasting = broker.queue({"x-message-ttl": 10}, bind=exchange), broker.queue(bind=exchange)
    broker.publish(exchange, "", b"m")
    broker.until(lambda: broker.ready(brief) == 0)
    assert broker.bodies(lasting) == [b"m"]


@pytest.mark.parametrize("how", ["get", "consume"])
def test_message_that_expired_behind_the_head_is_not_delivered(broker, how):
    queue, wire = broker.queue(), broker.wire()
    for body, expiration in (b"first", None), (b"stale", "10"), (b"last", None):
        broker.publish("", queue, body, expiration=expiration)
    let_pass(broker, 50)
    if how == "consume":
        wire.consume(queue, no_ack=True)
    events = wire.deliveries(2) if how == "consume" else [wire.get(queue), wire.get(queue)]
    assert [event.body for event in events] == [b"first", b"last"]


def test_unacknowledged_message_expires_only_once_it_is_requeued(broker):
    dead, wire = broker.queue(), broker.wire()
    queue = broker.queue({"x-message-ttl": 50, **dead_letter_to(dead)})
    wire.consume(queue)
    broker.publish("", queue, b"m")
    [held] = wire.deliveries(1)
    let_pass(broker, 100)
    assert broker.ready(dead) == 0
    wire.send(spec.Basic.Reject(held.method.delivery_tag, requeue=True))
    wire.barrier()
    assert broker.get(dead)[2] == b"m"
    wire.expect_silence()


@pytest.mark.one_shard_too
def test_expiration_zero_reaches_only_a_waiting_consumer(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.publish("", queue, b"early", expiration="0")
    broker.until(lambda: broker.ready(queue) == 0)
    wire.consume(queue)
    broker.publish("", queue, b"on time", expiration="0")
    assert wire.expect(spec.Basic.Deliver).body == b"on time"


def test_bad_expiration_closes_the_channel(broker):
    queue, wire = broker.queue(), broker.wire()
    for expiration in "soon", "-1", "1.5", "", "10 ", "315360000001", "9" * 30:
        wire.publish("", queue, b"m", expiration=expiration)
        wire.expect_channel_error(406, "expiration")
    assert broker.ready(queue) == 0


def test_unused_queue_goes_with_its_bindings_and_dead_letters_nothing(broker):
    exchange, dead = broker.exchange("fanout", auto_delete=True), broker.queue()
    queue = broker.queue({"x-expires": 300, **dead_letter_to(dead)}, bind=exchange)
    broker.publish("", queue, b"m")
    broker.until(lambda: not broker.exists(exchange))
    assert not broker.exists(queue)
    assert broker.ready(dead) == 0


def test_consumer_keeps_a_queue_until_it_leaves(broker):
    exchange, wire = broker.exchange("fanout", auto_delete=True), broker.wire()
    queue = broker.queue({"x-expires": 300}, bind=exchange)
    wire.consume(queue)
    wire.expect_silence(0.45)
    wire.close()
    broker.until(lambda: not broker.exists(exchange))


def test_get_and_declare_renew_a_queue_and_publishing_does_not(broker):
    arguments, exchange = {"x-expires": 1500}, broker.exchange("fanout", auto_delete=True)
    polled, declared, probed = (broker.queue(arguments) for _ in range(3))
    fed = broker.queue({"x-expires": 2000}, bind=exchange)

    def use_all():
        broker.ch.basic_get(polled)
        broker.queue(arguments, name=declared)
        broker.ready(probed)
        broker.publish("", fed, b"m")
        return not broker.exists(exchange)

    broker.publish("", declared, b"kept")
    broker.until(use_all, 10)
    assert broker.bodies(declared) == [b"kept"]
