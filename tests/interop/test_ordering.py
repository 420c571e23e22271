"""What one channel may rely on when it works with many queues at once."""

from collections import Counter

import pytest
from pika import spec

from client import numbered

pytestmark = pytest.mark.one_shard_too


def test_get_sees_the_publish_before_it(broker):
    """The answers also come in the order of the requests."""
    queues, wire = broker.queues(), broker.wire()
    for queue in queues * 5:
        wire.publish("", queue, queue.encode())
        wire.send(spec.Basic.Get(queue=queue, no_ack=True))
    answers = [wire.expect(spec.Basic.GetOk) for _ in queues * 5]
    assert [event.body.decode() for event in answers] == queues * 5
    assert [event.method.delivery_tag for event in answers] == list(range(1, len(answers) + 1))


def test_passive_declare_counts_every_confirmed_publish(broker):
    """Without the confirms, the count may lag behind the channel's own publishes."""
    queues, wire = broker.queues(), broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    counts = {queue: n + 1 for n, queue in enumerate(queues)}
    for queue, count in counts.items():
        for body in numbered(count):
            wire.publish("", queue, body)
    list(wire.confirms(sum(counts.values())))
    for queue in queues:
        wire.send(spec.Queue.Declare(queue=queue, passive=True))
    answers = [wire.expect(spec.Queue.DeclareOk).method for _ in queues]
    assert [(answer.queue, answer.message_count) for answer in answers] == list(counts.items())


def test_binding_works_on_every_connection_once_bind_ok_is_sent(broker):
    exchange, queues = broker.exchange("direct"), broker.queues()
    publishers = [broker.wire() for _ in range(4)]
    for queue in queues:
        for wire in publishers:  # a route looked up earlier must not be remembered
            wire.publish(exchange, queue, b"early", mandatory=True)
            wire.expect(spec.Basic.Return)
        broker.ch.queue_bind(queue, exchange, queue)
        for wire in publishers:
            wire.publish(exchange, queue, b"bound", mandatory=True)
            wire.flush()
        assert [broker.get(queue)[2] for _ in publishers] == [b"bound"] * 4


def test_channel_close_right_after_publishing_loses_nothing(broker):
    queues, wire = broker.queues(), broker.wire()
    for body in numbered(10):
        for queue in queues:
            wire.publish("", queue, body)
    wire.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
    for queue in queues:
        assert [broker.get(queue)[2] for _ in range(10)] == numbered(10)


def test_return_comes_before_the_confirm_of_the_same_message(broker):
    queues, wire = broker.queues(), broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    keys = [key for queue in queues * 4 for key in (queue, queue + ".missing")]
    for number, key in enumerate(keys, 1):
        wire.publish("", key, b"%d" % number, mandatory=True, delivery_mode=1 + number % 3 // 2)
    returned = []
    for event, settled in wire.confirms(len(keys)):
        if event.is_a(spec.Basic.Return):
            assert (event.method.reply_code, event.method.reply_text) == (312, "NO_ROUTE")
            returned.append(int(event.body))
        else:
            assert event.is_a(spec.Basic.Ack)
            assert {number for number in settled if number % 2 == 0} <= set(returned)
    assert returned == list(range(2, len(keys) + 1, 2))


def test_fanout_publish_is_confirmed_once(broker):
    exchange, wire = broker.exchange("fanout"), broker.wire()
    queues = broker.queues(bind=exchange)
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    for n, body in enumerate(numbered(50)):
        wire.publish(exchange, "", body, delivery_mode=1 + n % 2)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(50))
    assert [broker.ready(queue) for queue in queues] == [50] * len(queues)
    wire.expect_silence()


def test_deliveries_lie_between_consume_ok_and_cancel_ok(broker):
    """Delivery tags have no gaps, and each message is either delivered or still in its queue."""
    queues, wire, publisher = broker.queues(), broker.wire(), broker.wire()
    broker.fill(queues, 5)
    publisher.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    for body in numbered(100)[5:]:  # still arriving while the consumers start and stop
        for queue in queues:
            publisher.publish("", queue, body)
    publisher.flush()
    for queue in queues:
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=queue, no_ack=True))
    active, cancelled, delivered = set(), set(), Counter()
    while len(cancelled) < len(queues):
        event = wire.next()
        queue = event.method.consumer_tag
        if event.is_a(spec.Basic.ConsumeOk):
            active.add(queue)
        elif event.is_a(spec.Basic.CancelOk):
            active.remove(queue)
            cancelled.add(queue)
        else:
            assert queue in active
            assert event.body == b"%d" % delivered[queue]
            delivered[queue] += 1
            assert event.method.delivery_tag == sum(delivered.values())
            if delivered[queue] == 1:
                wire.send(spec.Basic.Cancel(queue))
    list(publisher.confirms(95 * len(queues)))
    wire.expect_silence()
    assert [delivered[queue] + broker.ready(queue) for queue in queues] == [100] * len(queues)


def test_multiple_ack_covers_all_queues_up_to_its_tag_and_no_further(broker):
    queues, wire = broker.queues(), broker.wire()
    for queue in queues:
        wire.consume(queue)
    broker.fill(queues, 4)
    events = wire.deliveries(4 * len(queues))
    cut = len(events) // 2 + 3
    wire.send(spec.Basic.Ack(events[cut - 1].method.delivery_tag, multiple=True))
    wire.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
    for queue in queues:
        assert broker.bodies(queue) == [e.body for e in events[cut:] if e.method.consumer_tag == queue]


def test_channel_close_requeues_in_order_before_close_ok(broker):
    queues, wire = broker.queues(), broker.wire()
    wire.qos(4)
    for queue in queues:
        wire.consume(queue)
    broker.fill(queues, 6)
    wire.deliveries(4 * len(queues))
    wire.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
    for queue in queues:
        seen = [(body, method.redelivered) for method, _, body in broker.messages(queue)]
        assert seen == [(b"%d" % n, n < 4) for n in range(6)]


def test_idle_consumers_take_exact_turns(broker):
    queues, consumers = broker.queues(), [broker.wire() for _ in range(3)]
    for wire in consumers:
        for queue in queues:
            wire.consume(queue, no_ack=True)
    broker.fill(queues, 9)
    for turn, wire in enumerate(consumers):
        events = wire.deliveries(3 * len(queues))
        for queue in queues:
            assert [e.body for e in events if e.method.consumer_tag == queue] == numbered(9)[turn::3]
