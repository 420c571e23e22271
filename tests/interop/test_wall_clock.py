"""A wall clock that is set while the broker runs moves no deadline, and no stored message's age."""

import datetime
import time

import pytest

from cluster import LOCAL
from features import LONG_MS, QUORUM, dead_letter_to, reject
from preloading import WallClock
from storage import PERSISTENT, StoringBroker

HOUR_S = 3600


@pytest.fixture
def slow(new_server, tmp_path):
    """A broker that has started an hour slow, and its clock."""
    clock = WallClock(tmp_path, -HOUR_S)
    broker = StoringBroker(new_server(shards=2, env=clock.env).start())
    yield broker, clock
    broker.disconnect()


def test_fresh_messages_outlive_the_correction_and_the_next_restarts(slow, ending):
    broker, clock = slow
    by_queue, by_message = broker.queue({"x-message-ttl": LONG_MS}), broker.queue()

    def publish(body):
        broker.publish("", by_queue, body, delivery_mode=PERSISTENT)
        broker.publish("", by_message, body, delivery_mode=PERSISTENT, expiration=str(LONG_MS))

    publish(b"before")
    clock.set(0)
    publish(b"after")
    assert [broker.ready(by_queue), broker.ready(by_message)] == [2, 2]
    broker.restart(ending, shards=3)
    broker.restart(ending)
    assert [broker.bodies(by_queue), broker.bodies(by_message)] == [[b"before", b"after"]] * 2


def test_messages_still_expire_by_their_true_age(slow):
    broker, clock = slow
    queue = broker.queue({"x-message-ttl": LONG_MS})
    broker.store([queue], [b"old by then"])
    clock.set(0)
    broker.end()
    clock.set(2 * LONG_MS // 1000)
    broker.start()
    assert broker.bodies(queue) == []


def test_death_is_stamped_by_the_corrected_clock(slow):
    broker, clock = slow
    dead = broker.queue()
    queue = broker.queue(dead_letter_to(dead))
    clock.set(0)
    broker.store([queue], [b"m"])
    reject(broker, queue)
    died_at = broker.get(dead)[1].headers["x-death"][0]["time"].replace(tzinfo=datetime.timezone.utc)
    assert abs(died_at.timestamp() - time.time()) < HOUR_S / 2


def test_next_leader_knows_the_age_of_messages_that_a_corrected_node_took(new_cluster, tmp_path):
    cluster, clock = new_cluster(), WallClock(tmp_path, -HOUR_S)
    cluster[1].env = clock.env
    first = cluster.start().broker(1)
    queue = first.queue({**QUORUM, **LOCAL, "x-message-ttl": LONG_MS})
    first.store([queue], [b"before"])
    clock.set(0)
    first.store([queue], [b"after"])
    cluster.kill(1)
    assert cluster.broker(2).bodies(queue) == [b"before", b"after"]
