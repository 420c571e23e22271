"""Which consumer gets a message: round-robin, and prefetch per consumer and per channel."""

from collections import Counter

import pytest
from pika import spec

from client import numbered

pytestmark = pytest.mark.one_shard_too


def consuming_under_a_global_limit(broker, limit, depth):
    """Gives queues of `depth` messages each, and one channel that consumes from them all."""
    queues, wire = broker.queues(), broker.wire()
    wire.qos(limit, global_qos=True)
    for queue in queues:
        wire.consume(queue)
    broker.fill(queues, depth)
    return queues, wire


def change_global_limit(wire, limit, deliveries):
    """The deliveries that the change allows may come before or after its answer."""
    wire.send(spec.Basic.Qos(prefetch_count=limit, global_qos=True))
    answers = Counter(wire.next().method.NAME for _ in range(deliveries + 1))
    assert answers == Counter({"Basic.QosOk": 1, "Basic.Deliver": deliveries})


def test_six_messages_and_three_idle_consumers_give_two_each(broker):
    queue, consumers = broker.queue(), [broker.wire() for _ in range(3)]
    for wire in consumers:
        wire.consume(queue)
    broker.fill([queue], 6)
    seen = [[event.body for event in wire.deliveries(2)] for wire in consumers]
    assert seen == [[b"0", b"3"], [b"1", b"4"], [b"2", b"5"]]


def test_turns_go_on_when_a_consumer_leaves(broker):
    queue, wire = broker.queue(), broker.wire()
    for tag in "abc":
        wire.consume(queue, tag, no_ack=True)
    broker.fill([queue], 1)
    wire.deliveries(1)
    wire.call(spec.Basic.Cancel("b"), spec.Basic.CancelOk)
    broker.fill([queue], 4)
    assert [event.method.consumer_tag for event in wire.deliveries(4)] == ["c", "a", "c", "a"]


def test_busy_consumer_is_skipped_when_prefetch_is_one(broker):
    queue, busy, free = broker.queue(), broker.wire(), broker.wire()
    for wire in busy, free:
        wire.qos(1)
        wire.consume(queue)
    broker.fill([queue], 10)
    assert busy.expect(spec.Basic.Deliver).body == b"0"
    for body in numbered(10)[1:]:
        event = free.expect(spec.Basic.Deliver)
        assert event.body == body
        free.ack(event)
    busy.barrier()


def test_every_kind_of_settlement_makes_room(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 10)
    wire.qos(2)
    wire.consume(queue)
    wire.deliveries(2)
    for settlement, bodies in (
        (spec.Basic.Ack(1), [b"2"]),
        (spec.Basic.Reject(2, requeue=False), [b"3"]),
        (spec.Basic.Nack(3, requeue=True), [b"2"]),
        (spec.Basic.Ack(5, multiple=True), [b"4", b"5"]),
    ):
        wire.send(settlement)
        assert [event.body for event in wire.deliveries(len(bodies))] == bodies
    assert broker.ready(queue) == 4


def test_prefetch_is_fixed_per_consumer_when_it_starts(broker):
    early, late, wire = broker.queue(), broker.queue(), broker.wire()
    broker.fill([early, late], 10)
    wire.qos(1)
    wire.consume(early)
    wire.deliveries(1)
    wire.qos(4)
    wire.consume(late)
    assert [event.method.consumer_tag for event in wire.deliveries(4)] == [late] * 4
    wire.expect_silence()


def test_prefetch_does_not_limit_auto_ack_consumers_or_get(broker):
    held, automatic, polled, wire = broker.queue(), broker.queue(), broker.queue(), broker.wire()
    broker.fill([held, automatic, polled], 3)
    wire.qos(1)
    wire.consume(held)
    wire.deliveries(1)
    wire.consume(automatic, no_ack=True)
    wire.deliveries(3)
    for _ in range(3):
        wire.get(polled)


def test_global_prefetch_is_not_used_up_by_auto_ack_consumers_or_get(broker):
    automatic, polled, manual, wire = broker.queue(), broker.queue(), broker.queue(), broker.wire()
    broker.fill([automatic, polled, manual], 3)
    wire.qos(1, global_qos=True)
    wire.consume(automatic, no_ack=True)
    wire.deliveries(3)
    wire.get(polled)
    wire.consume(manual)
    wire.deliveries(1)
    wire.get(polled)


def test_global_prefetch_is_shared_by_the_consumers_of_a_channel(broker):
    queues, wire = consuming_under_a_global_limit(broker, limit=5, depth=3)
    events = wire.deliveries(5)
    wire.expect_silence()
    assert sum(map(broker.ready, queues)) == 3 * len(queues) - 5
    wire.ack(events[2])
    wire.deliveries(1)
    wire.expect_silence()


def test_global_prefetch_of_one_drains_every_queue_in_order(broker):
    queues, wire = consuming_under_a_global_limit(broker, limit=1, depth=4)
    seen = {queue: [] for queue in queues}
    for _ in range(4 * len(queues)):
        event = wire.expect(spec.Basic.Deliver)
        seen[event.method.consumer_tag].append(event.body)
        wire.barrier()
        wire.ack(event)
    assert seen == {queue: numbered(4) for queue in queues}


def test_global_prefetch_is_not_held_by_empty_queues(broker):
    queues, wire = consuming_under_a_global_limit(broker, limit=3, depth=0)
    for queue in queues:
        broker.fill([queue], 3)
        last = wire.deliveries(3)[-1]
        wire.send(spec.Basic.Ack(last.method.delivery_tag, multiple=True))


def test_global_prefetch_may_be_raised_and_lifted_while_consumers_run(broker):
    queues, wire = consuming_under_a_global_limit(broker, limit=2, depth=2)
    wire.deliveries(2)
    change_global_limit(wire, 7, deliveries=5)
    wire.expect_silence()
    change_global_limit(wire, 0, deliveries=2 * len(queues) - 7)


def test_global_prefetch_may_be_lowered_while_consumers_run(broker):
    _, wire = consuming_under_a_global_limit(broker, limit=6, depth=2)
    wire.deliveries(6)
    change_global_limit(wire, 2, deliveries=0)
    wire.send(spec.Basic.Ack(4, multiple=True))
    wire.expect_silence()
    wire.send(spec.Basic.Ack(6, multiple=True))
    wire.deliveries(2)
    wire.expect_silence()


def test_a_lowered_global_prefetch_holds_from_its_answer_on(broker):
    _, wire = consuming_under_a_global_limit(broker, limit=20, depth=50)
    wire.deliveries(20)
    wire.open_channel(2)
    wire.send(spec.Basic.Ack(20, multiple=True))
    # Another channel's frame has the first one lend the freed slots before it reads the new limit.
    wire.send(spec.Basic.Ack(0, multiple=True), channel=2)
    wire.send(spec.Basic.Qos(prefetch_count=1, global_qos=True))
    before_answer = 0
    while not wire.next().is_a(spec.Basic.QosOk):
        before_answer += 1
    wire.deliveries(0 if before_answer else 1)
    wire.expect_silence()


def test_global_prefetch_applies_to_consumers_that_started_before_it(broker):
    queues, wire = consuming_under_a_global_limit(broker, limit=0, depth=0)
    change_global_limit(wire, 3, deliveries=0)
    broker.until(lambda: all(broker.consumers(queue) for queue in queues))
    broker.fill(queues, 1)
    wire.deliveries(3)
    wire.expect_silence()


def test_global_prefetch_does_not_reach_other_channels(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 5)
    wire.open_channel(2)
    wire.qos(1, global_qos=True)
    wire.consume(queue)
    wire.deliveries(1)
    wire.consume(queue, channel=2)
    assert [event.channel for event in wire.deliveries(4)] == [2] * 4


def test_both_limits_hold_at_once(broker):
    first, second, wire = broker.queue(), broker.queue(), broker.wire()
    broker.fill([first, second], 5)
    wire.qos(2)
    wire.qos(3, global_qos=True)
    wire.consume(first)
    wire.deliveries(2)
    wire.consume(second)
    assert wire.expect(spec.Basic.Deliver).method.consumer_tag == second
    wire.expect_silence()


def test_global_prefetch_gets_room_back_from_a_deleted_queue(broker):
    doomed, other, wire = broker.queue(), broker.queue(), broker.wire()
    broker.fill([doomed, other], 2)
    wire.qos(1, global_qos=True)
    wire.consume(doomed)
    [held] = wire.deliveries(1)
    wire.consume(other)
    broker.ch.queue_delete(doomed)
    wire.expect(spec.Basic.Cancel)
    wire.ack(held)
    assert wire.expect(spec.Basic.Deliver).method.consumer_tag == other
