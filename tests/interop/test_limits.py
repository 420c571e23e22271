"""Limits on the connections and queues of a vhost, and on the connections and channels of a user."""

import pytest
from pika import spec

from management import SHARDS


def opening(site, name):
    """A connection that has asked to be opened and has not yet read the answer."""
    wire = site.wire_as(name, handshake=False)
    wire.log_in()
    wire.send(spec.Connection.TuneOk(2047, wire.frame_max, 0), channel=0)
    wire.send(spec.Connection.Open(site.vhost), channel=0)
    return wire


def admitted(wire):
    event = wire.next()
    assert event.is_a(spec.Connection.OpenOk) or (event.method.reply_code == 530 and "limit" in event.method.reply_text)
    return event.is_a(spec.Connection.OpenOk)


@pytest.fixture(params=["vhost", "user"])
def connections(request, site):
    """Gives a user, and a function that lets it open so many connections."""
    name = site.user()
    path, in_use = ("vhost-limits/{v}", 1) if request.param == "vhost" else (f"user-limits/{name}", 0)
    return name, lambda count: site.api.put(f"{path}/max-connections", {"value": count + in_use if count >= 0 else -1})


def test_connection_over_the_limit_is_refused_until_one_ends(site, connections):
    name, allow = connections
    allow(2)
    first, second = site.wire_as(name), site.wire_as(name)
    site.connection_name(second)
    assert not admitted(opening(site, name))
    first.sock.close()
    site.until(lambda: admitted(opening(site, name)))


def test_lowered_limit_closes_nothing_and_a_negative_one_is_none(site, connections):
    name, allow = connections
    wire = site.wire_as(name)
    allow(0)
    assert not admitted(opening(site, name))
    wire.barrier()
    allow(-1)
    assert admitted(opening(site, name))


@pytest.mark.shardmq_only("RabbitMQ counts a connection some time after it admits it")
def test_connection_limit_is_exact_across_shards(site, connections):
    name, allow = connections
    allow(4)
    wires = [opening(site, name) for _ in range(4 * SHARDS)]
    for wire in wires:
        wire.flush()
    assert sum(map(admitted, wires)) == 4


def test_channel_limit_counts_all_connections_of_the_user(site):
    name = site.user()
    site.api.put(f"user-limits/{name}/max-channels", {"value": 3})
    first, second = site.wire_as(name), site.wire_as(name)
    first.open_channel(2)
    first.close_channel(2)
    site.settled(lambda: sum(channel["user"] == name for channel in site.api.get("channels")) == 2)
    second.open_channel(2)
    first.send(spec.Channel.Open(), channel=2)
    first.expect_connection_error(530, "limit")
    site.wire().open_channel(2)


def test_queue_over_the_limit_is_refused_until_one_is_deleted(site):
    site.api.put("vhost-limits/{v}/max-queues", {"value": 2})
    for name in "a", "b", "a":
        site.queue(name=name)
    wire = site.wire()
    wire.send(spec.Queue.Declare(queue="c", durable=True))
    wire.expect_channel_error(406, "limit")
    site.api.refused(400, "PUT", "queues/{v}/c", {"durable": True}, "limit")
    site.ch.queue_delete("a")
    site.queue(name="c")
    site.api.delete("vhost-limits/{v}/max-queues")
    site.queue(name="d")


@pytest.mark.parametrize("kind, other", [("vhost", "max-queues"), ("user", "max-channels")])
def test_limits_are_set_and_removed_one_by_one(site, kind, other):
    owner = site.vhost if kind == "vhost" else site.user()
    path = f"{kind}-limits/{owner}"
    site.api.put(f"{path}/max-connections", {"value": 5})
    site.api.put(f"{path}/{other}", {"value": 6})
    site.api.refused(400, "PUT", f"{path}/max-wishes", {"value": 3})
    site.api.refused(400, "PUT", f"{path}/{other}", {"value": "many"})
    assert site.api.get(path) == [{kind: owner, "value": {"max-connections": 5, other: 6}}]
    site.api.delete(f"{path}/max-connections")
    assert {kind: owner, "value": {other: 6}} in site.api.get(f"{kind}-limits")


def test_limits_survive_and_count_the_stored_queues(new_site):
    site = new_site()
    name = site.user()
    site.queue()
    site.api.put("vhost-limits/{v}/max-queues", {"value": 1})
    site.api.put(f"user-limits/{name}/max-connections", {"value": 0})
    site.restart("kill")
    site.api.refused(400, "PUT", "queues/{v}/more", {}, "limit")
    assert not admitted(opening(site, name))
