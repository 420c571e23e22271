"""Limits on connections and channels count across the cluster."""

import pika
import pytest
from pika import spec

from management import Api
from waiting import until
from wire import Wire


def connect(node):
    """Gives a connection with no channel, or None if a limit refuses it."""
    wire = Wire(pika.URLParameters(node.url), handshake=False)
    wire.log_in()
    wire.send(spec.Connection.TuneOk(2047, wire.frame_max, 0), channel=0)
    wire.send(spec.Connection.Open("/"), channel=0)
    event = wire.next()
    if event.is_a(spec.Connection.OpenOk):
        return wire
    assert event.method.reply_code == 530 and "limit" in event.method.reply_text
    wire.sock.close()
    return None


def open_channel(node):
    """Gives a connection with one channel, or None if a limit refuses the channel."""
    wire = connect(node)
    wire.send(spec.Channel.Open(), channel=1)
    event = wire.next()
    if event.is_a(spec.Channel.OpenOk):
        return wire
    assert event.method.reply_code == 530 and "limit" in event.method.reply_text
    wire.sock.close()
    return None


LIMITS = {
    "vhost-limits/%2F/max-connections": connect,
    "user-limits/guest/max-connections": connect,
    "user-limits/guest/max-channels": open_channel,
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_counts_what_every_node_has_until_that_ends_or_its_node_does(new_cluster, limit):
    cluster, take = new_cluster().start(), LIMITS[limit]

    def is_refused(node):
        wire = take(node)
        if wire:
            wire.sock.close()
        return wire is None

    def take_when_free(node):
        return until(lambda: take(node))

    before_the_limit = [take(cluster[1]), take(cluster[1])]
    Api(cluster[2].http_url).put(limit, {"value": 3})
    on_three = take_when_free(cluster[3])
    for node in cluster:
        until(lambda node=node: is_refused(node))
    cluster.restart(2)
    until(lambda: is_refused(cluster[2]))

    before_the_limit.pop().sock.close()
    on_two = take_when_free(cluster[2])
    until(lambda: is_refused(cluster[1]))
    cluster.kill(3)
    for wire in take_when_free(cluster[1]), on_two, on_three, *before_the_limit:
        wire.sock.close()
