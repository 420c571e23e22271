"""A classic queue is on one node: which one, and what clients see while that is down."""

from pika import spec

from client import numbered
from cluster import LOCAL, WATCHFUL
from features import QUORUM, accepted, confirming, dead_letter_to, reject, take
from storage import PERSISTENT


def test_queues_spread_evenly_wherever_they_are_declared(cluster):
    broker = cluster.broker(1)
    queues, lost = [broker.queue() for _ in range(12)], []
    for id in cluster.nodes:
        cluster.stop(id)
        witness = cluster.broker(cluster.others(id)[0])
        lost.append([queue for queue in queues if not accepted(witness, queue, b"m")])
        cluster.start(id)
    assert [len(part) for part in lost] == [4, 4, 4]
    assert sorted(sum(lost, [])) == sorted(queues)


def test_new_queues_avoid_a_node_that_is_down(cluster):
    cluster.kill(3)
    cluster[1].wait_for_log(message="lost the link with a peer", node=3)
    broker = cluster.broker(1)
    for kind in [{}] * 4 + [QUORUM] * 4:
        assert accepted(broker, broker.queue(kind), b"m")


def test_while_its_node_is_down_a_queue_refuses_all_and_afterwards_it_is_whole(cluster, ending):
    queue, broker = cluster.broker(3).queue(LOCAL), cluster.broker(1)
    broker.store([queue], numbered(3))
    consumer = broker.wire()
    consumer.qos(1)
    consumer.consume(queue)
    [held] = consumer.deliveries(1)
    getattr(cluster, ending)(3)

    consumer.expect(spec.Basic.Cancel)
    consumer.ack(held)
    consumer.barrier()
    assert not accepted(broker, queue, b"refused")
    for request in [
        spec.Queue.Declare(queue=queue, passive=True),
        spec.Queue.Declare(queue=queue, durable=True, arguments=LOCAL),
        spec.Queue.Purge(queue=queue),
        spec.Queue.Delete(queue=queue, if_empty=True),
        spec.Basic.Get(queue=queue),
        spec.Basic.Consume(queue=queue),
    ]:
        consumer.send(request)
        consumer.expect_channel_error(404, queue, "down")

    cluster.start(3)
    broker.until(lambda: accepted(broker, queue, b"3"))
    marked = broker.marked(queue)
    assert [body for body, _ in marked] == numbered(4)
    assert marked[0] == (b"0", True)


def test_a_publish_for_several_queues_is_nacked_and_reaches_those_that_are_up(cluster):
    queues = [broker.queue(LOCAL, bind="amq.fanout") for broker in cluster.brokers()]
    cluster.kill(3)
    broker = cluster.broker(1)
    wire = confirming(broker)
    wire.publish("amq.fanout", "", b"m")
    wire.expect(spec.Basic.Nack)
    assert [broker.bodies(queue) for queue in queues[:2]] == [[b"m"]] * 2


def test_a_transaction_for_a_queue_that_is_down_is_not_reported_as_committed(cluster):
    queue, wire = cluster.broker(3).queue(LOCAL), cluster.broker(1).wire()
    cluster.kill(3)
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    wire.publish("", queue, b"m", delivery_mode=PERSISTENT)
    wire.call(spec.Tx.Commit(), spec.Channel.Close)


def test_dead_letters_wait_for_their_queue_even_through_a_crash(cluster):
    dead, broker = cluster.broker(3).queue(LOCAL), cluster.broker(1)
    source = broker.queue({**LOCAL, **dead_letter_to(dead), "x-max-length": 0})
    cluster.kill(3)
    broker.store([source], numbered(5))
    cluster.kill(1)
    broker = cluster.start(1).broker(2)
    cluster.start(3)
    assert take(broker, dead, 5) == numbered(5)


def test_a_rejected_message_waits_for_its_dead_letter_queue(cluster):
    dead, broker = cluster.broker(3).queue(LOCAL), cluster.broker(1)
    source = broker.queue({**QUORUM, **LOCAL, **dead_letter_to(dead)})
    broker.store([source], numbered(3))
    cluster.kill(3)
    for _ in range(3):
        reject(broker, source)
    assert broker.ready(source) == 0
    assert take(cluster.start(3).broker(3), dead, 3) == numbered(3)


def test_a_queue_can_be_deleted_and_declared_anew_while_its_node_is_down(cluster):
    home = cluster.broker(3)
    queue = home.queue(LOCAL)
    home.store([queue], [b"old"])
    cluster.kill(3)
    broker = cluster.broker(1)
    broker.ch.queue_delete(queue)
    broker.store([broker.queue(name=queue)], [b"new"])
    cluster.start(3).broker(3).expect_bodies(queue, [b"new"])


def test_the_temporary_queues_of_a_dead_node_are_deleted(cluster):
    home, broker = cluster.broker(3), cluster.broker(1)
    durable = home.queue(LOCAL)
    home.ch.queue_declare("exclusive", exclusive=True)
    home.ch.queue_declare("transient", auto_delete=True)
    cluster.kill(3)

    def can_declare(name):
        wire = broker.wire()
        wire.send(spec.Queue.Declare(queue=name, exclusive=True))
        answer = wire.next()
        wire.close()
        return answer.is_a(spec.Queue.DeclareOk)

    broker.until(lambda: can_declare("exclusive") and can_declare("transient"))
    assert not accepted(broker, durable, b"m")


def test_a_restart_ends_a_nodes_exclusive_queues_at_once(cluster):
    broker = cluster.broker(1)
    cluster.broker(3).ch.queue_declare(queue := broker.name(), exclusive=True)
    cluster.kill(3)
    cluster.start(3)
    cluster.broker(3).queue(name=queue)
    assert accepted(broker, queue, b"m")


def test_messages_held_on_a_node_that_falls_silent_go_to_another_consumer(new_cluster):
    cluster = new_cluster(peer_timeout=WATCHFUL).start()
    one, two, _ = cluster.brokers()
    queue = one.queue(LOCAL)
    one.store([queue], numbered(3))
    two.hold(queue, 2)
    cluster[2].freeze()
    one.until(lambda: one.ready(queue) == 3)
    assert one.marked(queue) == [(b"0", True), (b"1", True), (b"2", False)]
