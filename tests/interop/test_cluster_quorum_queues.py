"""What one client of a quorum queue sees when its leader, or its majority, is lost."""

from pika import spec

from client import numbered
from cluster import LOCAL, SETTLE_S
from features import QUORUM, confirming, dead_letter_to, take
from operating import Operator
from storage import PERSISTENT, TRANSIENT
from waiting import until

LED_HERE = {**QUORUM, **LOCAL}


def test_a_publish_is_confirmed_only_once_a_second_node_has_it(cluster):
    broker = cluster.broker(1)
    queue, wire = broker.queue(LED_HERE), confirming(broker)
    broker.store([queue], [b"first"])
    for id in 2, 3:
        cluster[id].freeze()
    wire.publish("", queue, b"second")
    wire.expect_silence(1)
    cluster[3].thaw()
    wire.expect(spec.Basic.Ack)
    cluster.kill(1, 2)
    cluster.start(2).broker(2).expect_bodies(queue, [b"first", b"second"])


def test_unacked_messages_come_again_and_their_old_acks_count_for_nothing(cluster, ending):
    queue, broker = cluster.broker(1).queue(LED_HERE), cluster.broker(2)
    broker.store([queue], numbered(3), TRANSIENT)
    consumer = broker.wire()
    consumer.consume(queue)
    earlier = consumer.deliveries(3)
    getattr(cluster, ending)(1)
    again = consumer.deliveries(3)
    assert [(event.body, event.method.redelivered) for event in again] == [(body, True) for body in numbered(3)]
    for event in [*earlier, again[1]]:
        consumer.ack(event)
    consumer.close()
    assert broker.bodies(queue) == [b"0", b"2"]


def test_a_consumer_with_a_full_window_carries_on_under_the_next_leader(cluster):
    queue, broker = cluster.broker(1).queue(LED_HERE), cluster.broker(2)
    broker.store([queue], numbered(6))
    consumer = broker.wire()
    consumer.qos(2)
    consumer.consume(queue)
    earlier = consumer.deliveries(2)
    cluster.kill(1)
    broker.store([queue], [b"6"])
    for event in earlier:
        consumer.ack(event)
    for body in numbered(7):
        assert (event := consumer.expect(spec.Basic.Deliver)).body == body
        consumer.ack(event)


def test_publishes_under_way_when_the_leader_dies_are_stored_once_and_in_order(cluster):
    queue, broker = cluster.broker(1).queue(LED_HERE), cluster.broker(2)
    wire = confirming(broker)
    for n, body in enumerate(numbered(3000)):
        wire.publish("", queue, body, delivery_mode=PERSISTENT)
        wire.flush()
        if n == 1500:
            cluster[1].freeze()
    cluster.kill(1)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(3000))
    broker.expect_bodies(queue, numbered(3000))


def test_the_next_leader_knows_what_was_acked_purged_and_returned(cluster):
    home, broker = cluster.broker(1), cluster.broker(2)
    acked, purged, returned = (home.queue(LED_HERE) for _ in range(3))
    broker.store([acked, purged, returned], numbered(3))
    broker.ch.basic_ack(broker.get(acked, auto_ack=False)[0].delivery_tag)
    broker.ch.queue_purge(purged)
    for _ in range(2):
        broker.ch.basic_reject(broker.get(returned, auto_ack=False)[0].delivery_tag)
    for queue in acked, purged, returned:
        broker.publish("", queue, b"3")  # its confirm covers all that came before
    cluster.kill(1)
    assert (broker.bodies(acked), broker.bodies(purged)) == (numbered(4)[1:], [b"3"])
    assert broker.get(returned)[1].headers["x-delivery-count"] == 2


def test_the_next_leader_keeps_priorities_and_expires_messages(cluster):
    home, broker = cluster.broker(1), cluster.broker(2)
    dead, ranked = broker.queue(LOCAL), home.queue(LED_HERE)
    timed = home.queue({**LED_HERE, **dead_letter_to(dead), "x-message-ttl": 1000})
    for priority in 0, 9:
        broker.publish("", ranked, b"%d" % priority, priority=priority)
    broker.publish("", timed, b"m")
    cluster.kill(1)
    assert broker.bodies(ranked) == [b"9", b"0"]
    assert take(broker, dead, 1) == [b"m"]


def test_a_ttl_of_zero_reaches_a_waiting_consumer(cluster):
    broker = cluster.broker(2)
    queue, consumer = broker.queue({**QUORUM, "x-message-ttl": 0}), broker.wire()
    broker.publish("", queue, b"no consumer")
    broker.until(lambda: broker.ready(queue) == 0)
    consumer.consume(queue)
    broker.publish("", queue, b"on time")
    assert consumer.expect(spec.Basic.Deliver).body == b"on time"


def test_without_a_majority_requests_fail_in_the_end_and_consumers_wait_on(cluster):
    queue, broker = cluster.broker(1).queue(LED_HERE), cluster.broker(3)
    publisher, getter, consumer = confirming(broker), broker.wire(), broker.wire()
    consumer.consume(queue, no_ack=True)
    cluster.kill(1, 2)
    publisher.publish("", queue, b"refused")
    publisher.flush()
    getter.send(spec.Basic.Get(queue=queue))
    assert getter.poll(2 * SETTLE_S).method.reply_code == 404
    publisher.expect(spec.Basic.Nack)
    cluster.start(1).broker(1).store([queue], [b"later"])
    assert consumer.expect(spec.Basic.Deliver).body == b"later"


def test_a_queue_declared_while_a_node_is_down_gets_its_replica_there_later(cluster):
    cluster.kill(3)
    broker = cluster.broker(1)
    queue = broker.queue(LED_HERE)
    broker.store([queue], numbered(3))
    cluster.start(3).force_to_lead(3, queue).expect_bodies(queue, [*numbered(3), b"last"])


def test_a_queue_deleted_and_declared_anew_while_a_node_is_down_has_none_of_its_old_messages(cluster):
    home = cluster.broker(3)
    queue = home.queue(LED_HERE)
    home.store([queue], [b"old"])
    cluster.kill(3)
    broker = cluster.broker(1)
    broker.ch.queue_delete(queue)
    broker.store([broker.queue(LED_HERE, name=queue)], [b"new"])
    cluster.start(3).force_to_lead(3, queue).expect_bodies(queue, [b"new", b"last"])


def test_a_purge_whose_answer_is_lost_is_not_made_again(new_cluster):
    cluster = new_cluster(proxied=True).start()
    operator, third = Operator(cluster), cluster.broker(3)
    queue, purger = operator.declare(2, "jobs", QUORUM), cluster.broker(1).wire()
    third.store([queue], [b"old"])
    operator.wait_until_whole()
    purger.call(spec.Queue.Declare(queue=queue, passive=True), spec.Queue.DeclareOk)
    cluster[2].freeze()
    purger.send(spec.Queue.Purge(queue=queue))
    purger.expect_silence(1)
    cluster.sever(1, 2, "stall")
    cluster[2].thaw()
    third.until(lambda: third.ready(queue) == 0)
    third.store([queue], [b"new"])

    cluster.sever(1, 2)
    until(lambda: 2 not in cluster[1].links())
    cluster.heal()
    purger.expect_channel_error(404, queue, "may have purged")
    third.expect_bodies(queue, [b"new"])


def test_what_waits_for_a_commit_is_not_taken_for_a_restarted_nodes_requests(new_cluster):
    cluster = new_cluster(5, shards=[1]).start()
    home = cluster.broker(1)
    queue = home.queue(LED_HERE)
    home.store([queue], [b"on all three"])
    _, *followers = until(lambda: len(ids := [n.id for n in cluster if n.holds(b"on all three")]) == 3 and ids)
    client = cluster.others(1, *followers)[0]
    publisher, purger = confirming(cluster.broker(client)), cluster.broker(client).wire()
    for id in followers:
        cluster[id].freeze()
    publisher.publish("", queue, b"of the first run")
    publisher.flush()
    until(lambda: cluster[1].holds(b"of the first run"))
    purger.send(spec.Queue.Purge(queue=queue))
    purger.expect_silence(0.5)

    cluster.kill(client)
    cluster[client].spawn().wait_until_joined()
    publisher = confirming(cluster.broker(client))
    publisher.publish("", queue, b"of the second run")
    publisher.flush()
    until(lambda: cluster[1].holds(b"of the second run"), SETTLE_S)
    for id in followers:
        cluster[id].thaw()
    publisher.expect(spec.Basic.Ack)
    home.expect_bodies(queue, [b"on all three", b"of the first run", b"of the second run"])
