"""x-max-length, x-max-length-bytes and the three overflow modes."""

import pika
import pytest
from pika import spec

from client import numbered
from features import accepted, confirming, dead_letter_to, deaths, each_queue_type, reject, take

pytestmark = pytest.mark.one_shard_too


def test_one_full_queue_nacks_the_publish_but_the_others_keep_it(broker):
    exchange = broker.exchange("fanout")
    before = broker.queue(bind=exchange)
    full = broker.queue({"x-max-length": 1, "x-overflow": "reject-publish"}, bind=exchange)
    after = broker.queue(bind=exchange)
    broker.publish(exchange, "", b"fits")
    with pytest.raises(pika.exceptions.NackError):
        broker.publish(exchange, "", b"too many")
    assert broker.bodies(full) == [b"fits"]
    assert broker.bodies(before) == broker.bodies(after) == [b"fits", b"too many"]


@each_queue_type
@pytest.mark.parametrize("mode", [{}, {"x-overflow": "drop-head"}], ids=["default", "drop-head"])
def test_oldest_messages_make_room(broker, kind, mode):
    dead = broker.queue()
    queue = broker.queue({**kind, **mode, "x-max-length": 3, **dead_letter_to(dead)})
    broker.fill([queue], 10)
    assert broker.bodies(queue) == numbered(10)[7:]
    assert sorted(take(broker, dead, 7)) == numbered(7)


def test_byte_limit_counts_only_bodies(broker):
    queue = broker.queue({"x-max-length-bytes": 10})
    for body in b"aaaa", b"bbbb", b"cc":
        broker.publish("", queue, body, headers={"padding": "p" * 100})
    assert broker.ready(queue) == 3
    broker.publish("", queue, b"dddddd")
    assert broker.bodies(queue) == [b"cc", b"dddddd"]


def test_message_larger_than_the_byte_limit_empties_the_queue(broker):
    queue = broker.queue({"x-max-length-bytes": 4})
    for body in b"a", b"too large":
        broker.publish("", queue, body)
    assert broker.bodies(queue) == []


def test_both_limits_hold_at_once(broker):
    queue = broker.queue({"x-max-length": 2, "x-max-length-bytes": 6})
    for bodies, kept in ([b"a", b"b", b"c"], [b"b", b"c"]), ([b"dddd", b"eeee"], [b"eeee"]):
        for body in bodies:
            broker.publish("", queue, body)
        assert broker.bodies(queue) == kept


def test_length_zero_reaches_only_a_waiting_consumer(broker):
    queue, wire = broker.queue({"x-max-length": 0}), broker.wire()
    broker.publish("", queue, b"early")
    wire.consume(queue)
    broker.publish("", queue, b"on time")
    assert wire.expect(spec.Basic.Deliver).body == b"on time"


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
@pytest.mark.parametrize(("mode", "kept"), [("drop-head", [b"1", b"2"]), ("reject-publish", numbered(3))])
def test_unacknowledged_messages_count_only_once_requeued(broker, limit, mode, kept):
    queue = broker.queue({limit: 2, "x-overflow": mode})
    broker.publish("", queue, b"0")
    held = broker.get(queue, auto_ack=False)[0]
    for body in b"1", b"2":
        broker.publish("", queue, body)
    broker.ch.basic_reject(held.delivery_tag, requeue=True)
    assert broker.bodies(queue) == kept


def test_reject_publish_refuses_only_what_does_not_fit(broker):
    queue = broker.queue({"x-max-length-bytes": 5, "x-overflow": "reject-publish"})
    assert [accepted(broker, queue, body) for body in (b"aaa", b"bbb", b"cc", b"d")] == [True, False, True, False]
    assert broker.get(queue)[2] == b"aaa"
    assert accepted(broker, queue, b"eee")
    assert broker.bodies(queue) == [b"cc", b"eee"]


@pytest.mark.parametrize("mode", ["reject-publish", "reject-publish-dlx"])
def test_only_the_dlx_mode_dead_letters_a_refused_message(broker, mode):
    dead = broker.queue()
    queue = broker.queue({"x-max-length": 1, "x-overflow": mode, **dead_letter_to(dead)})
    assert [accepted(broker, queue, body) for body in (b"fits", b"refused")] == [True, False]
    reject(broker, queue)
    if mode == "reject-publish-dlx":
        _, properties, body = broker.get(dead)
        assert (body, deaths(properties)) == (b"refused", [(queue, "maxlen", 1)])
    assert broker.get(dead)[2] == b"fits"


def test_refusal_is_silent_without_confirms_even_when_mandatory(broker):
    queue, wire = broker.queue({"x-max-length": 1, "x-overflow": "reject-publish"}), broker.wire()
    for body in numbered(3):
        wire.publish("", queue, body, mandatory=True)
    assert wire.get(queue).body == b"0"
    wire.expect_silence()
    assert broker.ready(queue) == 0


@pytest.mark.parametrize("mode", ["reject-publish", "reject-publish-dlx"])
@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_nacks_mix_with_acks_and_each_publish_is_settled_once(broker, mode, delivery_mode):
    limits = {broker.queue({"x-max-length": n, "x-overflow": mode}): n for n in range(1, 9)}
    wire, fitting = confirming(broker), set()
    publishes = [(queue, n) for n in range(10) for queue in limits]
    for number, (queue, n) in enumerate(publishes, 1):
        wire.publish("", queue, b"%d" % n, delivery_mode=delivery_mode)
        if n < limits[queue]:
            fitting.add(number)
    confirms = list(wire.confirms(len(publishes)))
    assert {n for event, settled in confirms if event.is_a(spec.Basic.Ack) for n in settled} == fitting
    wire.expect_silence()
    assert all(broker.bodies(queue) == numbered(limit) for queue, limit in limits.items())


def test_publish_that_several_queues_refuse_is_nacked_once(broker):
    exchange, wire = broker.exchange("fanout"), confirming(broker)
    broker.queues(arguments={"x-max-length": 2, "x-overflow": "reject-publish"}, bind=exchange)
    roomy = broker.queue(bind=exchange)
    for body in numbered(6):
        wire.publish(exchange, "", body, delivery_mode=2)
    assert {n for event, settled in wire.confirms(6) if event.is_a(spec.Basic.Nack) for n in settled} == {3, 4, 5, 6}
    wire.expect_silence()
    assert broker.bodies(roomy) == numbered(6)
