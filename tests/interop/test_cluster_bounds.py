"""What bounds one broker's memory holds across nodes, too."""

from pika import spec

from cluster import LOCAL
from features import dead_letter_to, take
from storage import LITTLE_MEMORY, TRANSIENT, bulky
from waiting import until

MIB = 1 << 20


def test_a_client_that_does_not_read_gives_way_to_others_of_a_remote_queue(new_cluster):
    cluster = new_cluster(flags=LITTLE_MEMORY, shards=[1]).start()
    home, remote = cluster.broker(1), cluster.broker(2)
    hoarded, wanted = home.queue(LOCAL), home.queue(LOCAL)
    home.store([hoarded, wanted], [bytes(15 * MIB)], TRANSIENT)
    stalled = remote.wire()
    stalled.consume(hoarded)
    until(lambda: home.ready(hoarded) == 0)

    reader = home.wire()
    reader.consume(wanted, no_ack=True)
    assert len(reader.expect(spec.Basic.Deliver).body) == 15 * MIB
    assert "read nothing" in cluster[2].wait_for_log(message="closing connection", peer=stalled.address)["cause"]


def test_refused_messages_do_not_pile_up_for_a_dead_letter_queue_that_is_down(new_cluster):
    cluster = new_cluster(shards=[1]).start()
    dead, broker = cluster.broker(3).queue(LOCAL), cluster.broker(1)
    full = broker.queue({**LOCAL, **dead_letter_to(dead), "x-max-length": 0, "x-overflow": "reject-publish-dlx"})
    cluster.kill(3)
    wire, bodies = broker.confirming_wire(), bulky(24, MIB)
    for body in bodies:
        wire.publish("", full, body)
        wire.expect(spec.Basic.Nack)

    broker = cluster.start(3).broker(1)
    assert take(broker, dead, 4) == bodies[:4]
    broker.publish("", broker.queue({**LOCAL, **dead_letter_to(dead), "x-max-length": 0}), b"after them all")
    assert len(list(iter(lambda: broker.get(dead)[2], b"after them all"))) < 12
