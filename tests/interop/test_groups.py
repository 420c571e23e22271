"""`x-group-by` delivers each group in order, one message at a time, and different groups in parallel."""

import random
import time

import pytest
from pika import spec

from features import LONG_MS, dead_letter_to, each_queue_type, publish_all, reject, take
from manage import Commands
from storage import PERSISTENT

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no ordered groups")
BY_USER = {"x-group-by": "header:user"}


def publish(broker, queue, bodies, **properties):
    """The letter that starts a body is its group, and a dash is none."""
    messages = []
    for body in bodies.split():
        headers = {} if body[0] == "-" else {"user": body[0]}
        messages.append(("", queue, body.encode(), {"headers": headers, "delivery_mode": PERSISTENT} | properties))
    publish_all(broker, messages)


def hold_all(broker, queue):
    """Gets every message that is free; gives the delivery tag of each body."""
    held = iter(lambda: broker.ch.basic_get(queue), (None, None, None))
    return {body.decode(): method.delivery_tag for method, _, body in held}


@each_queue_type
def test_one_message_of_a_group_is_out_at_a_time(broker, kind):
    dead = broker.queue()
    queue = broker.queue(kind | BY_USER | dead_letter_to(dead))
    publish(broker, queue, "a1 a2 b1 -1 a3 -2 b2")
    held = hold_all(broker, queue)
    assert (list(held), broker.ready(queue)) == (["a1", "b1", "-1", "-2"], 3)
    broker.ch.basic_nack(held["a1"], requeue=True)
    again = hold_all(broker, queue)
    assert list(again) == ["a1"]
    broker.ch.basic_reject(held["b1"], requeue=False)
    assert broker.get(queue, auto_ack=False)[2] == b"b2"
    broker.ch.basic_ack(again["a1"])
    assert take(broker, queue, 2) == [b"a2", b"a3"]


@each_queue_type
def test_competing_consumers_get_each_group_in_order(broker, kind):
    exchange, draw = broker.exchange("fanout"), random.Random(3)
    queue = broker.queue(kind | {"x-group-by": "routing-key", "x-delivery-limit": -1}, bind=exchange)
    keys = [f"k{draw.randrange(8)}" for _ in range(60)]
    publish_all(broker, ((exchange, key, b"%d" % number, {"priority": number % 9}) for number, key in enumerate(keys)))
    wire, out, done = broker.wire(), {}, []
    for channel in 2, 3:
        wire.open_channel(channel)
        wire.qos(3, channel, global_qos=channel == 3)
    for channel in 2, 3:
        wire.send(spec.Basic.Consume(queue=queue, nowait=True), channel)
    while len(done) < len(keys):
        if delivery := wire.poll(0.001) if out else wire.next():
            assert out.setdefault(delivery.method.routing_key, delivery) is delivery
        elif (delivery := out.pop(draw.choice(sorted(out)))) and draw.random() < 0.2:
            wire.send(spec.Basic.Nack(delivery.method.delivery_tag, requeue=True), delivery.channel)
        else:
            wire.ack(delivery)
            done.append(int(delivery.body))
    assert sorted(done, key=keys.__getitem__) == sorted(range(len(keys)), key=keys.__getitem__)


def test_retried_message_holds_its_group_through_a_restart(new_broker, ending):
    broker = new_broker()
    queue = broker.queue(BY_USER | {"x-delayed-retry-type": "all", "x-delayed-retry-min": LONG_MS})
    publish(broker, queue, "a1 a2")
    reject(broker, queue, requeue=True)
    assert hold_all(broker, queue) == {}
    publish(broker, queue, "b1 a3 b2")
    broker.restart(ending)
    assert take(broker, queue, 2) == [b"b1", b"b2"]
    assert (hold_all(broker, queue), broker.ready(queue)) == ({}, 2)


@pytest.mark.no_cluster_run
def test_parking_frees_the_group(broker):
    queue = broker.queue(BY_USER | {"x-queue-type": "quorum"})
    publish(broker, queue, "a1 a2")
    assert [reject(broker, queue, requeue=True)[2] for _ in range(22)] == [b"a1"] * 21 + [b"a2"]


@each_queue_type
def test_limits_drop_blocked_messages_oldest_first(broker, kind):
    dead = broker.queue()
    queue = broker.queue(kind | BY_USER | {"x-max-length": 3} | dead_letter_to(dead))
    publish(broker, queue, "a1 a2 a3")
    held = hold_all(broker, queue)
    publish(broker, queue, "b1 a4 b2")
    assert take(broker, dead, 2) == [b"a2", b"a3"]
    broker.ch.basic_ack(held["a1"])
    assert sorted(take(broker, queue, 3)) == [b"a4", b"b1", b"b2"]


def test_message_expires_behind_an_older_blocked_one(broker):
    dead = broker.queue()
    queue = broker.queue(BY_USER | dead_letter_to(dead))
    publish(broker, queue, "a1 a2")
    assert list(hold_all(broker, queue)) == ["a1"]
    publish(broker, queue, "b1", expiration="0")
    publish(broker, queue, "b2")
    time.sleep(0.01)
    assert [broker.get(queue)[2], broker.get(dead)[2]] == [b"b2", b"b1"]


@each_queue_type
def test_purge_removes_blocked_messages_and_keeps_the_group_held(broker, kind):
    queue = broker.queue(kind | BY_USER)
    publish(broker, queue, "a1 a2 a3")
    held = hold_all(broker, queue)
    assert broker.ch.queue_purge(queue).method.message_count == 2
    publish(broker, queue, "a4")
    assert hold_all(broker, queue) == {}
    broker.ch.basic_ack(held["a1"])
    assert broker.get(queue)[2] == b"a4"


def test_stuck_group_with_a_backlog_on_disk_holds_up_no_other(new_broker):
    broker, count = new_broker("--memory-limit", "16MiB"), 300
    queue = broker.queue(BY_USER)
    publish(broker, queue, " ".join(f"a{number}".ljust(20_000, "_") for number in range(count)) + " b1")
    wire = broker.wire()
    wire.consume(queue)
    stuck, other = wire.deliveries(2)
    assert other.body == b"b1"
    for number in range(1, count):
        wire.ack(stuck)
        stuck = wire.expect(spec.Basic.Deliver)
        assert stuck.body.rstrip(b"_") == b"a%d" % number


def test_policy_groups_a_queue_with_messages_out_and_ungroups_it(site):
    queue = site.queue(name="q")
    publish(site, queue, "a1")
    held = hold_all(site, queue)
    site.api.put("policies/{v}/p", {"pattern": "", "definition": {"group-by": "header:user"}})
    publish(site, queue, "a2 b1 a3 a4")
    assert list(hold_all(site, queue)) == ["b1"]
    site.ch.basic_ack(held["a1"])
    assert list(hold_all(site, queue)) == ["a2"]
    site.api.delete("policies/{v}/p")
    assert list(hold_all(site, queue)) == ["a3", "a4"]


def test_operator_moves_blocked_messages_in_order(site):
    queue, _ = site.queue(BY_USER, name="q"), site.queue(name="other")
    publish(site, queue, "a1 a2 b1 a3 b2")
    assert list(hold_all(site, queue)) == ["a1", "b1"]
    publish(site, queue, "a4 c1")
    Commands(site.http_url)("queues", "move", "q", "other", "--vhost", site.vhost)
    assert site.bodies("other") == [b"a2", b"a3", b"b2", b"a4", b"c1"]
