"""A deletion in a cluster either happens or is refused for good, whichever nodes are out of reach."""

import time

import pytest
from pika import spec

from cluster import CUT_OFF, LOCAL, SETTLE_S, WATCHFUL
from features import QUORUM, accepted, confirming, dead_letter_to, each_queue_type
from management import Api, names
from waiting import until


@each_queue_type
@pytest.mark.parametrize(("home", "is_noticed"), [(1, True), (2, False)], ids=["own-noticed", "remote-unnoticed"])
def test_a_deletion_that_a_minority_refused_does_not_happen_later(new_cluster, kind, home, is_noticed):
    check_refused_deletion(new_cluster, kind, home, is_noticed)


def test_a_leader_that_is_cut_off_unawares_takes_up_a_deleted_queue_again(new_cluster):
    check_refused_deletion(new_cluster, QUORUM, home=1, is_noticed=False)


def check_refused_deletion(new_cluster, kind, home, is_noticed):
    cluster = new_cluster(proxied=True, peer_timeout=WATCHFUL).start()
    broker = cluster.broker(home)
    broker.store([broker.queue({**kind, **LOCAL}, name="jobs")], [b"before"])
    wire = cluster.broker(1).wire()
    wire.call(spec.Queue.Declare(queue="jobs", passive=True), spec.Queue.DeclareOk)
    cluster.partition(1, how="reset" if is_noticed else "stall")
    if is_noticed:
        cluster[1].wait_for_log(seconds=SETTLE_S, message=CUT_OFF)
        if not kind:  # the queue's shard may get the news and a request in the same turn
            wire.call(spec.Queue.Declare(queue="jobs", passive=True), spec.Queue.DeclareOk)
    wire.send(spec.Queue.Delete(queue="jobs"))
    wire.expect_connection_error(541, "majority")

    cluster.heal()
    broker = cluster.broker(1)
    broker.exchange("direct", durable=True)  # follows whatever the node still had to propose
    broker.until(lambda: accepted(broker, "jobs", b"after"), SETTLE_S)
    if kind:
        cluster.wait_until_replicated("jobs")
        broker = cluster.force_to_lead(1, "jobs")
    broker.expect_bodies("jobs", [b"before", b"after", *([b"last"] if kind else [])])


def test_a_deposed_leader_does_not_expire_a_queue_that_others_use(new_cluster):
    cluster, idle_s = new_cluster(peer_timeout=WATCHFUL).start(), 10
    home, other = cluster.broker(1), cluster.broker(2)
    queue, consumer = home.queue({**QUORUM, **LOCAL, "x-expires": 1000 * idle_s}), other.wire()
    cluster.wait_until_replicated(queue)
    cluster[1].freeze()
    expires_at = time.monotonic() + idle_s
    other.store([queue], [b"kept"])
    consumer.consume(queue)
    consumer.deliveries(1)
    consumer.expect_silence(max(0.1, expires_at - time.monotonic()))

    cluster[1].thaw()
    cluster.wait_until_replicated(queue)
    home.exchange("direct", durable=True)  # follows whatever the node still had to propose
    consumer.close()
    other.expect_bodies(queue, [b"kept"])


def test_a_deposed_leader_does_not_take_a_queue_for_empty(new_cluster):
    cluster = new_cluster(proxied=True, peer_timeout=WATCHFUL).start()
    home, other = cluster.broker(1), cluster.broker(2)
    queue, deleter = home.queue({**QUORUM, **LOCAL}), home.wire()
    cluster.wait_until_replicated(queue)
    cluster.partition(1, how="stall")
    deleter.send(spec.Queue.Delete(queue=queue, if_empty=True))
    deleter.flush()
    other.store([queue], [b"kept"])

    cluster.heal()
    deleter.expect_channel_error(406, queue)
    other.expect_bodies(queue, [b"kept"])


def test_a_deletion_in_the_queues_log_outlives_its_leader(new_cluster):
    cluster = new_cluster(5, proxied=True, shards=[1]).start()
    home = cluster.broker(1)
    queue, deleter = home.queue({**QUORUM, **LOCAL}), home.wire()
    home.store([queue], [b"on all three"])
    _, kept, _ = until(lambda: len(ids := [n.id for n in cluster if n.holds(b"on all three")]) == 3 and ids)
    cluster.partition(1, kept, how="stall")  # the queue has a majority, and the catalog has none
    deleter.send(spec.Queue.Delete(queue=queue))
    deleter.expect_silence(3)

    cluster.kill(1, kept)
    cluster.sever(1, kept)
    for id in cluster.others(1, kept):
        cluster.sever(1, id)
        cluster.sever(kept, id)
    api = Api(cluster[cluster.others(1, kept)[0]].http_url)
    api.put("vhosts/other")  # the catalog goes on without what the two had
    assert names(api.get("queues")) == [queue]
    cluster.heal()
    cluster.start(kept)
    until(lambda: api.get("queues") == [], SETTLE_S)


@pytest.mark.parametrize("id", [1, 2], ids=["on-its-host", "elsewhere"])
def test_a_minority_nacks_publishes_for_a_queue_that_has_deleted_itself(new_cluster, id):
    cluster = new_cluster(5, shards=[1]).start()
    home, broker = cluster.broker(1), cluster.broker(id)
    home.ch.queue_declare("jobs", durable=True, auto_delete=True)
    consumer, publisher = home.wire(), confirming(broker)
    consumer.consume("jobs")
    cluster.kill(3, 4, 5)
    cluster[1].wait_for_log(seconds=SETTLE_S, message=CUT_OFF)
    consumer.sock.close()

    def is_nacked():
        publisher.publish("", "jobs", b"m")
        return publisher.poll(SETTLE_S).is_a(spec.Basic.Nack)

    until(is_nacked, SETTLE_S)
    cluster.start(3)
    until(lambda: Api(cluster[3].http_url).get("queues") == [], SETTLE_S)


def test_a_deletion_does_not_wait_for_ever_for_a_dead_letter_queue(cluster):
    dead, broker = cluster.broker(3).queue(LOCAL), cluster.broker(1)
    sources = [broker.queue({**kind, **LOCAL, **dead_letter_to(dead), "x-max-length": 1}) for kind in ({}, QUORUM)]
    cluster.kill(3)
    broker.store(sources, [b"dead", b"alive"])
    wires = [broker.wire() for _ in sources]
    for wire, source in zip(wires, sources):
        wire.send(spec.Queue.Delete(queue=source))
        wire.flush()
    for wire, source in zip(wires, sources):
        wire.expect(spec.Queue.DeleteOk)
        assert not broker.exists(source)


def test_a_declare_waits_for_the_outcome_of_a_deletion(new_cluster):
    cluster = new_cluster(5, proxied=True, shards=[1]).start()
    home, other = cluster.broker(1), cluster.broker(2)
    queue, deleter, watcher, declarer = home.queue(LOCAL), home.wire(), home.wire(), other.wire()
    watcher.consume(queue)
    cluster.partition(1, 2, how="stall")
    deleter.send(spec.Queue.Delete(queue=queue))
    deleter.flush()
    watcher.expect(spec.Basic.Cancel)
    declarer.send(spec.Queue.Declare(queue=queue, passive=True))
    declarer.expect_silence()

    cluster.heal()
    deleter.expect(spec.Queue.DeleteOk)
    declarer.expect_channel_error(404, queue)
