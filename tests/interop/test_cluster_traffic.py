"""Features whose publisher, queue and consumer are each on another node."""

import os

import pytest
from pika import spec

from client import numbered
from cluster import LOCAL
from features import QUORUM, confirming, dead_letter_to, deaths, each_queue_type, reject
from storage import PERSISTENT

REPLY_TO = "amq.rabbitmq.reply-to"


def test_direct_replies_come_back_from_every_node(cluster):
    brokers = cluster.brokers()
    requests = brokers[0].queue()
    for asker in brokers:
        client = asker.wire()
        client.consume(REPLY_TO, no_ack=True)
        client.publish("", requests, b"request", reply_to=REPLY_TO)
        client.flush()
        address = brokers[1].get(requests)[1].reply_to
        for server in brokers:
            server.ch.queue_declare(address, passive=True)
            server.fill([address], 10)
            assert [event.body for event in client.deliveries(10)] == numbered(10)


@each_queue_type
def test_global_prefetch_spans_the_queues_of_all_nodes(cluster, kind):
    brokers = cluster.brokers()
    queues, wire = [broker.queue({**kind, **LOCAL}) for broker in brokers], brokers[1].wire()
    wire.qos(4, global_qos=True)
    for queue in queues:
        wire.consume(queue)
    brokers[0].fill(queues, 10)
    held, seen = wire.deliveries(4), {queue: [] for queue in queues}
    wire.expect_silence()
    assert sum(map(brokers[2].ready, queues)) == 26
    for left in reversed(range(30)):
        wire.ack(event := held.pop(0))
        seen[event.method.consumer_tag].append(event.body)
        held += wire.deliveries(left >= 4)
    assert seen == dict.fromkeys(queues, numbered(10))


@each_queue_type
def test_a_transaction_spans_the_queues_of_all_nodes(cluster, kind):
    brokers = cluster.brokers()
    source, *targets = (broker.queue({**kind, **LOCAL}) for broker in [brokers[2], *brokers])
    brokers[0].store([source], [b"job"])
    channel = brokers[1].channel()
    channel.tx_select()
    tag = channel.basic_get(source)[0].delivery_tag
    for end, count in (channel.tx_rollback, 0), (channel.tx_commit, 1):
        channel.basic_ack(tag)
        for target in targets:
            channel.basic_publish("", target, b"done")
        end()
        assert [brokers[0].ready(target) for target in targets] == [count] * 3
    channel.close()
    assert brokers[1].ready(source) == 0


@pytest.mark.parametrize("source_kind", [{}, QUORUM], ids=["from-classic", "from-quorum"])
@each_queue_type
def test_dead_letters_go_to_another_node_in_order(cluster, source_kind, kind):
    one, two, three = cluster.brokers()
    dead = one.queue({**kind, **LOCAL})
    source = two.queue({**source_kind, **LOCAL, **dead_letter_to(dead), "x-max-length": 5})
    three.store([source], numbered(20))
    three.until(lambda: three.ready(dead) == 15)
    reject(three, source)
    letters = [three.get(dead) for _ in range(16)]
    assert [body for _, _, body in letters] == numbered(16)
    reasons = ["maxlen"] * 15 + ["rejected"]
    assert [deaths(properties) for _, properties, _ in letters] == [[(source, reason, 1)] for reason in reasons]


@each_queue_type
def test_large_messages_keep_their_place_among_small_ones(cluster, kind):
    one, two, three = cluster.brokers()
    queue = two.queue({**kind, **LOCAL})
    bodies = [os.urandom(size) for size in (10, 15 << 20, 0, 300_000, 10)]
    one.store([queue], bodies)
    three.expect_bodies(queue, bodies)


def test_a_fanout_is_confirmed_once_the_queues_of_all_nodes_have_it(cluster):
    brokers = cluster.brokers()
    queues = [broker.queue({**kind, **LOCAL}, bind="amq.fanout") for broker in brokers for kind in ({}, QUORUM)]
    wire = confirming(brokers[1])
    for body in numbered(200):
        wire.publish("amq.fanout", "", body, delivery_mode=PERSISTENT)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(200))
    cluster.kill()
    broker = cluster.start().broker(3)
    for queue in queues:
        broker.expect_bodies(queue, numbered(200))


@each_queue_type
def test_consumers_on_all_nodes_share_a_queue(cluster, kind):
    brokers = cluster.brokers()
    queue, wires = brokers[0].queue(kind), [broker.wire() for broker in brokers]
    for wire in wires:
        wire.qos(10)
        wire.consume(queue)
    brokers[1].fill([queue], 30)
    assert sorted((event.body for wire in wires for event in wire.deliveries(10)), key=int) == numbered(30)
    brokers[2].ch.queue_delete(queue)
    for wire in wires:
        wire.expect(spec.Basic.Cancel)


@each_queue_type
def test_a_single_active_consumer_is_followed_by_one_on_another_node(cluster, kind):
    one, two, three = cluster.brokers()
    queue = one.queue({**kind, **LOCAL, "x-single-active-consumer": True})
    active, standby = two.wire(), three.wire()
    for wire in active, standby:
        wire.consume(queue)
    one.store([queue], numbered(5))
    active.deliveries(5)
    standby.expect_silence()
    cluster.kill(2)
    assert [(e.body, e.method.redelivered) for e in standby.deliveries(5)] == [(body, True) for body in numbered(5)]


def test_an_exclusive_queue_is_locked_on_every_node_and_ends_with_its_connection(cluster):
    one, two, three = cluster.brokers()
    queue, owner = three.name(), one.wire()
    owner.call(spec.Queue.Declare(queue=queue, exclusive=True), spec.Queue.DeclareOk)
    with two.channel_error(405) as channel:
        channel.basic_get(queue)
    two.publish("", queue, b"m")
    assert owner.get(queue).body == b"m"
    owner.close()
    assert not three.exists(queue)


def test_a_disk_alarm_blocks_the_publishers_of_its_queues_on_all_nodes_until_its_node_stops(cluster):
    queue = cluster.broker(3).queue(LOCAL)
    cluster[3].flags = "--disk-free-min", "1000PiB"
    cluster.restart(3)
    cluster[3].wait_for_log(message="blocking publishers")
    wires = [broker.confirming_wire() for broker in cluster.brokers()[:2]]
    for wire in wires:
        while True:  # the news may be on its way
            wire.publish("", queue, b"m")
            if not (event := wire.next()).is_a((spec.Basic.Ack, spec.Basic.Nack)):
                break
        assert event.is_a(spec.Connection.Blocked)
        wire.expect_silence()
    cluster.stop(3)
    for wire in wires:
        wire.expect(spec.Connection.Unblocked)
        wire.expect(spec.Basic.Nack)
