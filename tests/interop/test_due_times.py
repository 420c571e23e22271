"""A queue holds a message until the time in its `x-deliver-at` or `x-deliver-after` header."""

import datetime
import random
import time

import pytest
from pika import spec

from features import LONG_MS, accepted, confirming, dead_letter_to, each_queue_type, publish_all, reject, take
from storage import PERSISTENT

pytestmark = pytest.mark.shardmq_only("RabbitMQ ignores these headers")
LATER = {"x-deliver-after": LONG_MS}


def now_ms():
    return time.time_ns() // 1_000_000


def at(due_ms):
    return {"headers": {"x-deliver-at": due_ms}, "delivery_mode": PERSISTENT}


@each_queue_type
def test_message_waits_for_its_time_and_others_pass_it(broker, kind):
    queue, start = broker.queue(kind), time.monotonic()
    broker.publish("", queue, b"much later", headers=LATER)
    broker.publish("", queue, b"soon", headers={"x-deliver-after": 300, "own": 1})
    broker.publish("", queue, b"past", headers={"x-deliver-at": now_ms() - 1})
    got = {body: properties.headers for _, properties, body in (broker.get(queue) for _ in range(2))}
    assert time.monotonic() - start >= 0.3
    assert got[b"soon"] == {"x-deliver-after": 300, "own": 1}
    assert (got.keys(), broker.ready(queue)) == ({b"soon", b"past"}, 0)


def test_time_can_be_a_number_digits_a_timestamp_or_text(broker):
    queue, soon, late = broker.queue(), now_ms() + 200, now_ms() + LONG_MS

    def forms(due_ms):
        moment = datetime.datetime.fromtimestamp(due_ms / 1000, datetime.timezone(datetime.timedelta(hours=2)))
        return [due_ms, str(due_ms), moment, moment.isoformat()]

    for value in forms(late):
        broker.publish("", queue, b"late", headers={"x-deliver-at": value, "x-deliver-after": 0})
    for value in forms(soon):
        broker.publish("", queue, b"soon", headers={"x-deliver-at": value} | LATER)
    assert (take(broker, queue, 4), broker.ready(queue)) == ([b"soon"] * 4, 0)


def test_value_that_is_no_time_within_ten_years_is_ignored(broker):
    queue, eleven_years = broker.queue(), 11 * 365 * 86_400_000
    unusable = [("x-deliver-at", "noon"), ("x-deliver-at", now_ms() + eleven_years), ("x-deliver-after", eleven_years)]
    for name, value in unusable:
        broker.publish("", queue, b"", headers={name: value})
    assert broker.ready(queue) == len(unusable)


@each_queue_type
def test_messages_come_by_time_and_equal_times_keep_their_order(broker, kind):
    queue, start, draw = broker.queue(kind), now_ms() + 1000, random.Random(1)
    times = [start + 20 * draw.randrange(10) for _ in range(300)]
    publish_all(broker, (("", queue, b"%d" % number, at(due)) for number, due in enumerate(times)))
    was_in_time = now_ms() < start
    wire, got = broker.wire(), []
    wire.consume(queue, no_ack=True)
    for _ in times:
        got.append(int(wire.expect(spec.Basic.Deliver).body))
        assert now_ms() >= times[got[-1]]
    # One that is published after its time joins the back at once.
    by_time = got if was_in_time else sorted(got, key=times.__getitem__)
    assert by_time == sorted(range(len(times)), key=times.__getitem__)


@each_queue_type
def test_delayed_message_is_outside_the_length_limit_and_is_taken_over_it(broker, kind):
    queue = broker.queue(kind | {"x-max-length": 1, "x-overflow": "reject-publish"})
    broker.publish("", queue, b"much later", headers=LATER)
    assert [accepted(broker, queue, body) for body in (b"ready", b"refused")] == [True, False]
    broker.publish("", queue, b"due", headers={"x-deliver-after": 50})
    broker.until(lambda: broker.ready(queue) == 2)
    assert broker.bodies(queue) == [b"ready", b"due"]


@each_queue_type
def test_full_queue_refuses_an_overdue_publish_while_delayed_messages_come_due(broker, kind):
    queue = broker.queue(kind | {"x-max-length": 1, "x-overflow": "reject-publish"})
    broker.publish("", queue, b"ready")
    delayed = ({"headers": {"x-deliver-after": 100 + number}, "delivery_mode": PERSISTENT} for number in range(500))
    publish_all(broker, (("", queue, b"due", properties) for properties in delayed))
    wire = confirming(broker)
    while broker.ready(queue) <= 500:
        for _ in range(20):
            wire.publish("", queue, b"overdue", **at(1))
            wire.expect(spec.Basic.Nack)


def test_due_message_joins_its_priority_and_its_time_to_live_starts(broker):
    queue, dead = broker.queue({"x-max-priority": 9}), broker.queue()
    short_lived = broker.queue({"x-message-ttl": 300} | dead_letter_to(dead))
    start = time.monotonic()
    broker.publish("", short_lived, b"", headers={"x-deliver-after": 400})
    broker.publish("", queue, b"low")
    broker.publish("", queue, b"high", priority=5, headers={"x-deliver-after": 50})
    broker.get(dead)
    assert time.monotonic() - start >= 0.7
    broker.until(lambda: broker.ready(queue) == 2)
    assert broker.bodies(queue) == [b"high", b"low"]


@each_queue_type
def test_purge_removes_delayed_messages_and_if_empty_sees_them(broker, kind):
    queue = broker.queue(kind)
    for delay in range(10):
        broker.publish("", queue, b"purged", headers={"x-deliver-after": LONG_MS - 1000 * delay})
    with broker.channel_error(406) as channel:
        channel.queue_delete(queue, if_empty=True)
    assert broker.ch.queue_purge(queue).method.message_count == 10
    broker.publish("", queue, b"new", headers={"x-deliver-after": 20})
    assert broker.get(queue)[2] == b"new"
    assert broker.ch.queue_delete(queue, if_empty=True).method.message_count == 0


@each_queue_type
def test_requeue_and_dead_lettering_do_not_delay_again(broker, kind):
    dead = broker.queue()
    queue = broker.queue(kind | dead_letter_to(dead))
    broker.publish("", queue, b"", headers={"x-deliver-after": 500})
    reject(broker, queue, requeue=True)
    assert broker.ready(queue) == 1
    reject(broker, queue)
    broker.until(lambda: broker.ch.queue_delete(queue, if_empty=True))
    assert broker.ready(dead) == 1


def test_backlog_beyond_memory_is_sorted_and_survives_a_crash(new_broker):
    broker, draw = new_broker("--memory-limit", "16MiB", shards=1), random.Random(2)
    queue, start = broker.queue(), now_ms() + 2000
    times = [start + draw.randrange(500) if number % 2 else start + LONG_MS - number for number in range(1000)]
    wire = confirming(broker)
    for number, due in enumerate(times):
        wire.publish("", queue, (b"%d" % number).ljust(8000), **at(due))
        wire.flush()
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(len(times)))
    was_in_time = now_ms() < start
    broker.restart("kill", shards=2)
    wire, due_soon = broker.wire(), range(1, len(times), 2)
    wire.consume(queue, no_ack=True)
    got = [int(delivery.body) for delivery in wire.deliveries(len(due_soon))]
    assert (got if was_in_time else sorted(got, key=times.__getitem__)) == sorted(due_soon, key=times.__getitem__)
    assert broker.ch.queue_purge(queue).method.message_count == len(times) - len(due_soon)
