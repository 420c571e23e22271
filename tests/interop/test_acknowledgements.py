"""Ack, nack, reject and recover, and what becomes of messages that get none of them."""

import pytest
from pika import spec

from client import numbered

pytestmark = pytest.mark.one_shard_too


def holding(broker, count):
    """Gives a queue, and a connection that holds its `count` messages under the tags 1, 2, ..."""
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], count)
    for _ in range(count):
        wire.get(queue)
    return queue, wire


def remaining(broker, queue):
    return [(body, method.redelivered) for method, _, body in broker.messages(queue)]


def test_requeued_messages_go_back_to_their_old_places(broker):
    queue = broker.queue()
    broker.fill([queue], 6)
    tags = [broker.get(queue, auto_ack=False)[0].delivery_tag for _ in range(4)]
    for position in 2, 0, 3, 1:
        broker.ch.basic_reject(tags[position], requeue=True)
    assert [(body, m.redelivered) for m, _, body in broker.messages(queue)] == [(b"%d" % n, n < 4) for n in range(6)]


def test_ack_of_everything_is_fine_when_nothing_is_outstanding(broker):
    wire = broker.wire()
    wire.send(spec.Basic.Ack(0, multiple=True))
    wire.barrier()
    assert wire.call(spec.Basic.Ack(1), spec.Channel.Close).method.reply_code == 406


@pytest.mark.parametrize(
    "method, left",
    [
        (spec.Basic.Ack(2), [b"0", b"2"]),
        (spec.Basic.Ack(2, multiple=True), [b"2"]),
        (spec.Basic.Ack(0, multiple=True), []),
        (spec.Basic.Reject(2, requeue=False), [b"0", b"2"]),
        (spec.Basic.Nack(2, requeue=False), [b"0", b"2"]),
        (spec.Basic.Nack(2, multiple=True, requeue=False), [b"2"]),
        (spec.Basic.Nack(0, multiple=True, requeue=False), []),
    ],
    ids=["ack", "ack multiple", "ack all", "reject", "nack", "nack multiple", "nack all"],
)
def test_settled_messages_do_not_come_back(broker, method, left):
    queue, wire = holding(broker, 3)
    wire.send(method)
    wire.close_channel()
    assert broker.bodies(queue) == left


def test_multiple_nack_requeues_what_was_not_settled_before(broker):
    queue, wire = holding(broker, 5)
    wire.send(spec.Basic.Ack(2))
    wire.send(spec.Basic.Nack(4, multiple=True, requeue=True))
    wire.flush()
    broker.until(lambda: broker.ready(queue) == 3)
    assert remaining(broker, queue) == [(b"0", True), (b"2", True), (b"3", True)]


def test_requeued_message_is_delivered_again_under_a_new_tag(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 1)
    wire.consume(queue)
    for tag in 1, 2, 3:
        method = wire.expect(spec.Basic.Deliver).method
        assert (method.delivery_tag, method.redelivered) == (tag, tag > 1)
        wire.send(spec.Basic.Nack(tag, requeue=True))


@pytest.mark.parametrize(
    "method",
    [spec.Basic.Ack(9), spec.Basic.Ack(9, multiple=True), spec.Basic.Ack(0), spec.Basic.Nack(9), spec.Basic.Reject(9)],
    ids=["ack", "ack multiple", "ack zero", "nack", "reject"],
)
def test_unknown_tag_closes_the_channel_and_requeues(broker, method):
    queue, wire = holding(broker, 1)
    wire.send(method)
    wire.expect_channel_error(406, f"unknown delivery tag {method.delivery_tag}")
    assert broker.get(queue)[0].redelivered


def test_second_ack_closes_the_channel(broker):
    _, wire = holding(broker, 2)
    for _ in range(2):
        wire.send(spec.Basic.Ack(2))
    wire.expect_channel_error(406, "unknown delivery tag 2")


def test_tag_means_nothing_on_another_channel(broker):
    _, wire = holding(broker, 1)
    wire.open_channel(2)
    wire.send(spec.Basic.Ack(1), channel=2)
    wire.expect_channel_error(406, "unknown delivery tag 1", channel=2)


def test_auto_ack_delivery_is_settled_when_sent(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 2)
    wire.consume(queue, no_ack=True)
    wire.ack(wire.deliveries(2)[0])
    wire.expect_channel_error(406, "unknown delivery tag 1")
    assert broker.bodies(queue) == []


def test_recover_redelivers_everything_unacknowledged(broker):
    queues, wire = broker.queues(), broker.wire()
    for queue in queues:
        wire.consume(queue)
    broker.fill(queues, 3)
    count = len(wire.deliveries(3 * len(queues)))
    wire.send(spec.Basic.Recover(requeue=True))
    events = [wire.next() for _ in range(count + 1)]
    again = [event for event in events if not event.is_a(spec.Basic.RecoverOk)]
    assert [(e.method.delivery_tag, e.method.redelivered) for e in again] == [
        (count + n + 1, True) for n in range(count)
    ]
    for queue in queues:
        assert [event.body for event in again if event.method.consumer_tag == queue] == numbered(3)


def test_recover_async_gets_no_answer(broker):
    queue, wire = holding(broker, 1)
    wire.send(spec.Basic.RecoverAsync(requeue=True))
    assert wire.get(queue).method.redelivered


@pytest.mark.parametrize("ending", ["close", "error", "death"])
def test_end_of_a_connection_requeues_in_order_on_all_its_channels(broker, ending):
    queues, wire = broker.queues(), broker.wire()
    wire.open_channel(2)
    for channel in 1, 2:
        wire.qos(2, channel)
        for queue in queues:
            wire.consume(queue, channel=channel)
    broker.fill(queues, 6)
    wire.deliveries(4 * len(queues))
    if ending == "close":
        wire.close()
    elif ending == "error":
        wire.send(spec.Channel.Flow(False))
        wire.expect_connection_error(540)
    else:
        wire.sock.close()
    broker.until(lambda: all(broker.ready(queue) == 6 and not broker.consumers(queue) for queue in queues))
    for queue in queues:
        assert remaining(broker, queue) == [(b"%d" % n, n < 4) for n in range(6)]


def test_dead_consumers_messages_go_to_one_that_is_waiting(broker):
    (queue, dying), heir = holding(broker, 3), broker.wire()
    heir.consume(queue)
    dying.sock.close()
    assert [(e.body, e.method.redelivered) for e in heir.deliveries(3)] == [(body, True) for body in numbered(3)]
