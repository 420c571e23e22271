"""Quotas slow or block one tenant's publishers, drop nothing, and leave its consumers and other tenants alone."""

import json
import time

import pytest
from pika import spec

from client import numbered
from features import QUORUM
from manage import Commands, stand_in
from management import SHARDS, message, pick
from quotas import BODY, await_confirms, confirming, flooding, listening_wire, send_many, set_quota, status_of

BURST_S = 0.25  # an unused rate lets this much through at once
FULL = 20 * len(BODY)


def at_least(count, rate):
    """The shortest time in which a rate lets `count` through. The last batch goes at the beginning of its turn."""
    return count / rate - BURST_S - max(0.01, 1 / rate) - 0.01


def state_of(site, limit):
    return status_of(site.api, site.vhost, limit)["state"]


def fill_up(site, queue):
    """Leaves the vhost exactly at its limit."""
    set_quota(site.api, "max-message-bytes", FULL)
    for _ in range(FULL // len(BODY)):
        site.publish("", queue, BODY)
    site.settled(lambda: state_of(site, "max-message-bytes") == "blocked")


@pytest.mark.parametrize("scope", ["vhost", "user"])
@pytest.mark.parametrize("limit, value", [("max-publish-rate", 300), ("max-publish-bytes-rate", 300 * len(BODY))])
def test_a_rate_is_shared_by_all_connections_and_drops_nothing(site, scope, limit, value):
    name, queue = site.user(), site.queue()
    wires = [confirming(site.wire_as(name)) for _ in range(SHARDS)]
    site.api.put(f"{scope}-limits/{site.vhost if scope == 'vhost' else name}/{limit}", {"value": value})
    begin = time.monotonic()
    for wire in wires:
        send_many(wire, queue, 80)
    for wire in wires:
        assert await_confirms(wire, 80) == []
    assert time.monotonic() - begin >= at_least(80 * SHARDS, 300)
    assert site.ready(queue) == 80 * SHARDS


def test_a_slowed_tenant_keeps_its_order_and_heartbeats_and_slows_nobody_else(site):
    name, queue = site.user(), site.queue()
    site.api.put(f"user-limits/{name}/max-publish-rate", {"value": 5})
    wire = site.wire_as(name, heartbeat=1)
    with flooding(wire, site.queue()):
        connection = site.connection_name(wire)
        site.expect(f"connections/{connection}", state="flow")
        assert pick(status_of(site.api, name, "max-publish-rate"), "scope", "value", "state") == ("user", 5, "slowed")
        site.fill([queue], 2000)
        # The client's heartbeats could only be behind its publishes, so the broker must not miss them.
        wire.expect_silence(3)
        assert wire.heartbeats >= 2
        assert 0 < status_of(site.api, name, "max-publish-rate")["used"] <= 7
        labels = f'scope="user",name="{name}",limit="max-publish-rate"'
        metrics = site.api.send("GET", "/metrics").text
        assert f"shardmq_limit_slowed{{{labels}}} 1" in metrics and f"shardmq_limit_max{{{labels}}} 5" in metrics

    ordered, wire = site.queue(), confirming(site.wire_as(name))
    for body in numbered(500):
        wire.publish("", ordered, body)
    wire.flush()
    site.api.put(f"user-limits/{name}/max-publish-rate", {"value": 100_000})
    await_confirms(wire, 500)
    assert site.bodies(ordered) == numbered(500)


def test_publishes_outlast_a_close_or_a_lost_socket(site):
    queue = site.queue()
    set_quota(site.api, "max-publish-rate", 100)
    begin = time.monotonic()
    for _ in range(3):
        wire = site.wire()
        send_many(wire, queue, 25)
        wire.close()
    assert time.monotonic() - begin >= at_least(75, 100)
    assert site.ready(queue) == 75

    set_quota(site.api, "max-publish-rate", 1)
    wire = site.wire()
    send_many(wire, queue, 100)
    wire.sock.close()
    site.until(lambda: site.ready(queue) == 175)


def test_a_close_is_answered_although_the_publishes_would_wait_for_ever(site):
    queue, wire = site.queue(), site.wire()
    set_quota(site.api, "max-publish-rate", 0)
    send_many(wire, queue, 10)
    wire.send(spec.Connection.Close(200, "", 0, 0), channel=0)
    assert wire.poll(30).is_a(spec.Connection.CloseOk)
    assert site.ready(queue) == 10


def test_waiting_publishes_outlast_a_shutdown(new_site):
    site = new_site()
    queue, wire = site.queue(), site.wire()
    set_quota(site.api, "max-publish-rate", 1)
    for _ in range(50):
        wire.publish("", queue, BODY, delivery_mode=2)
    wire.open_channel(2)  # the answer shows that the broker has read them
    site.server.stop()  # while the client is still there, and does not answer
    site.restart()
    assert site.ready(queue) == 50


def test_a_user_who_may_not_publish_cannot_use_up_a_rate(site):
    queue, reader = site.queue(), site.user("management", permissions={"configure": "", "write": "", "read": ".*"})
    set_quota(site.api, "max-publish-bytes-rate", 10)
    wire = site.wire_as(reader)
    send_many(wire, queue, 1)
    wire.expect_channel_error(403)
    publish = "exchanges/{v}/amq.default/publish"
    site.api_for(reader).refused(401, "POST", publish, message(queue, "x" * 1000))
    assert site.api.post(publish, message(queue))["routed"]


def test_large_messages_and_transactions_are_counted(site):
    queue, wire, large = site.queue(), site.wire(), bytes(600_000)
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    set_quota(site.api, "max-publish-bytes-rate", 2_000_000)
    begin = time.monotonic()
    send_many(wire, queue, 4, large)
    wire.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    assert time.monotonic() - begin >= at_least(4, 2_000_000 / len(large))
    assert site.bodies(queue) == [large] * 4


def test_http_publishes_wait_their_turn_or_are_refused_whole(site):
    queue, publish = site.queue(), "exchanges/{v}/amq.default/publish"
    set_quota(site.api, "max-publish-rate", 20)
    begin = time.monotonic()
    for _ in range(16):
        assert site.api.post(publish, message(queue))["routed"]
    assert time.monotonic() - begin >= at_least(16, 20)

    set_quota(site.api, "max-publish-bytes-rate", 10)
    site.api.post(publish, message(queue, "x" * 1000))
    site.api.refused(429, "POST", publish, message(queue), "max-publish-bytes-rate", site.vhost)
    set_quota(site.api, "max-publish-bytes-rate", 0)
    site.api.refused(503, "POST", publish, message(queue), "blocked", "max-publish-bytes-rate")
    assert site.ready(queue) == 17


@pytest.mark.parametrize("arguments", [None, QUORUM], ids=["classic", "quorum"])
def test_a_full_vhost_blocks_only_its_own_publishers_until_there_is_room(site, arguments):
    queue, other = site.queue(arguments), site.add_vhost(f"{site.vhost}-other")
    fill_up(site, queue)
    wire = confirming(listening_wire(site))
    send_many(wire, queue, 5)
    reason = wire.expect(spec.Connection.Blocked).method.reason
    assert "max-message-bytes" in reason and site.vhost in reason
    site.expect(f"connections/{site.connection_name(wire)}", state="blocked")
    assert pick(status_of(site.api, site.vhost, "max-message-bytes"), "used", "waiting") == (FULL, 1)
    site.api.refused(503, "POST", "exchanges/{v}/amq.default/publish", message(queue), "max-message-bytes")

    neighbour = confirming(site.wire_as(*site.login, vhost=other))
    neighbour.call(spec.Queue.Declare(queue="q", durable=True), spec.Queue.DeclareOk)
    send_many(neighbour, "q", 100)
    await_confirms(neighbour, 100)

    # Unacknowledged messages still count. A connection that is blocked itself makes the room.
    consumer = listening_wire(site)
    send_many(consumer, queue, 2)
    consumer.expect(spec.Connection.Blocked)
    consumer.open_channel(2)
    consumer.consume(queue, channel=2)
    deliveries = consumer.deliveries(20)
    consumer.expect_silence()
    wire.expect_silence()
    consumer.send(spec.Basic.Ack(deliveries[-1].method.delivery_tag, multiple=True), channel=2)
    consumer.flush()
    wire.expect(spec.Connection.Unblocked)
    await_confirms(wire, 5)
    site.expect(f"queues/{{v}}/{queue}", messages=7)


def test_a_flood_stops_near_the_limit_and_goes_on_after_a_purge_or_a_new_limit(site):
    queue, limit = site.queue(), 200 * len(BODY)
    set_quota(site.api, "max-message-bytes", limit)
    wire = listening_wire(site)
    with flooding(wire, queue, 2000):
        wire.expect(spec.Connection.Blocked)
        assert 200 <= site.ready(queue) <= 400
        purged = site.ch.queue_purge(queue).method.message_count
        wire.expect(spec.Connection.Unblocked)
        wire.expect(spec.Connection.Blocked)
        site.api.delete("vhost-limits/{v}/max-message-bytes")
        wire.expect(spec.Connection.Unblocked)
        site.until(lambda: site.ready(queue) == 2000 - purged)


@pytest.mark.parametrize(
    "outputs, size, channel",
    [(1, 1000, 1), (3, 400, 1), (1, 100_000, 2)],
    ids=["one for one", "several before the ack", "more than is held on another channel"],
)
def test_a_worker_that_publishes_goes_on_in_a_full_vhost(site, outputs, size, channel):
    jobs, results, count = site.queue(), site.queue(), 4
    site.fill([jobs], count)
    fill_up(site, site.queue())
    wire = site.wire()
    wire.open_channel(2)
    wire.qos(2)
    wire.consume(jobs)
    for _ in range(count):
        delivery = wire.expect(spec.Basic.Deliver)
        send_many(wire, results, outputs, bytes(size), channel)
        wire.ack(delivery)
    wire.flush()
    site.expect(f"queues/{{v}}/{jobs}", messages=0)
    site.api.delete("vhost-limits/{v}/max-message-bytes")
    site.until(lambda: site.ready(results) == count * outputs)


@pytest.mark.parametrize(
    "outputs, channel, commits",
    [(1, 1, False), (1, 2, True), (2, 2, False)],
    ids=["a confirm", "a commit on another channel", "two confirms in a row"],
)
def test_a_worker_that_awaits_answers_before_its_ack_goes_on_in_a_full_vhost(site, outputs, channel, commits):
    jobs, results, count = site.queue(), site.queue(), 3
    site.fill([jobs], count)
    fill_up(site, site.queue())
    # With one publish for each delivery it is not even told of a block, at which some clients stop publishing.
    wire = listening_wire(site) if outputs == 1 else site.wire()
    wire.open_channel(2)
    if commits:
        wire.call(spec.Tx.Select(), spec.Tx.SelectOk, channel=channel)
    else:
        confirming(wire, channel)
    for _ in range(count):
        job = wire.get(jobs)
        for _ in range(outputs):
            send_many(wire, results, 1, channel=channel)
            if commits:
                wire.call(spec.Tx.Commit(), spec.Tx.CommitOk, channel=channel)
            else:
                wire.expect(spec.Basic.Ack)
        wire.ack(job)
    wire.flush()
    site.expect(f"queues/{{v}}/{jobs}", messages=0)
    assert site.ready(results) == count * outputs


def test_one_unacknowledged_delivery_does_not_open_a_full_vhost(site):
    queue, results = site.queue(), site.queue()
    fill_up(site, queue)
    wire = confirming(site.wire())
    wire.get(queue)
    for _ in range(2):
        send_many(wire, results, 1, bytes(300_000))
        wire.expect(spec.Basic.Ack)
    send_many(wire, results, 1)
    wire.expect_silence(1.5)
    assert site.ready(results) == 2


def test_a_rate_of_zero_stops_a_worker_too(site):
    jobs, results, wire = site.queue(), site.queue(), listening_wire(site)
    site.fill([jobs], 1)
    set_quota(site.api, "max-publish-rate", 0)
    job = wire.get(jobs)
    wire.publish("", results, BODY)
    wire.ack(job)
    wire.expect(spec.Connection.Blocked)
    wire.expect_silence(1.5)
    assert site.ready(results) == 0
    set_quota(site.api, "max-publish-rate", 1)
    site.expect(f"queues/{{v}}/{jobs}", messages=0)
    site.until(lambda: site.ready(results) == 1)


def test_quotas_survive_a_crash_and_count_the_stored_and_delayed_messages(new_site):
    site = new_site()
    queue = site.queue()
    site.publish("", queue, BODY, delivery_mode=2)
    site.publish("", queue, BODY, delivery_mode=2, headers={"x-deliver-at": int(time.time() + 3600) * 1000})
    set_quota(site.api, "max-message-bytes", 2 * len(BODY))
    site.api.put("user-limits/guest/max-publish-rate", {"value": 7})
    site.settled(lambda: state_of(site, "max-message-bytes") == "blocked")
    site.restart("kill")
    site.settled(lambda: state_of(site, "max-message-bytes") == "blocked")
    assert site.api.get("users/guest")["limits"] == {"max-publish-rate": 7}


def test_vhost_limit_of_minus_one_reads_back(site):
    # Terraform compares what it wrote with what it reads, and plans a change for ever if they differ.
    site.api.put("vhost-limits/{v}/max-queues", {"value": -1})
    site.queue()
    assert site.api.get("vhost-limits/{v}") == [{"vhost": site.vhost, "value": {"max-queues": -1}}]
    site.api.put("parameters/vhost-limits/{v}/limits", {"value": {"max-connections": -7}})
    site.wire()
    assert site.api.get("parameters/vhost-limits/{v}/limits")["value"] == {"max-connections": -7}
    assert site.api.get("definitions/{v}")["limits"] == {"max-connections": -7}
    site.api.delete("vhost-limits/{v}/max-connections")
    assert site.api.get("vhost-limits/{v}") == []


def test_user_limit_of_minus_one_reads_back(site):
    name = site.user()
    site.api.put(f"user-limits/{name}/max-channels", {"value": -1})
    site.wire_as(name)
    assert site.api.get(f"user-limits/{name}") == [{"user": name, "value": {"max-channels": -1}}]
    assert site.api.get(f"users/{name}")["limits"] == {"max-channels": -1}
    for path in "user-limits/absent", "vhost-limits/absent":
        site.api.refused(404, "GET", path)


@pytest.mark.shardmq_only
def test_limits_are_exported_imported_and_checked(site):
    name = site.user("management")
    of_vhost = {"max-queues": -1, "max-publish-rate": 10, "max-publish-bytes-rate": -1, "max-message-bytes": 2**40}
    of_user = {"max-channels": -1, "max-publish-rate": 5, "max-publish-bytes-rate": 100}
    site.api.put("parameters/vhost-limits/{v}/limits", {"value": of_vhost})
    for limit, value in of_user.items():
        site.api.put(f"user-limits/{name}/{limit}", {"value": value})
    exported = site.api.get("definitions")
    site.api.delete("parameters/vhost-limits/{v}/limits")
    site.api.delete(f"users/{name}")
    assert site.api.get("vhost-limits/{v}") == []
    users = [it for it in exported["users"] if it["name"] == name]
    parameters = [it for it in exported["parameters"] if it["vhost"] == site.vhost]
    site.api.post("definitions", {"users": users, "parameters": parameters})
    assert site.api.get("vhost-limits/{v}")[0]["value"] == of_vhost
    assert site.api.get(f"user-limits/{name}")[0]["value"] == of_user
    assert state_of(site, "max-publish-bytes-rate") == "unlimited"
    assert {it["name"] for it in site.api_for(name).get("limits")} == {name}

    site.api.refused(400, "PUT", f"user-limits/{name}/max-message-bytes", {"value": 1}, "a user has no limit")
    for value in "5", 1.5, 2**63, None:
        site.api.refused(400, "PUT", "vhost-limits/{v}/max-publish-rate", {"value": value}, "whole number")


def test_the_command_line_sets_and_lifts_quotas(managed, shardmq):
    shardmq("vhosts", "add", "shop")
    limits = shardmq.json("vhosts", "limits", "shop", "--max-publish-rate", "50", "--max-message-bytes", "10GiB")
    assert pick(limits, "max-publish-rate", "max-message-bytes") == (50, 10 << 30)
    assert "max-publish-rate" not in shardmq.json("vhosts", "limits", "shop", "--max-publish-rate", "none")
    shown = shardmq("users", "limits", "guest", "--max-publish-bytes-rate", "5MiB")
    assert ["max-publish-bytes-rate", str(5 << 20)] in [line.split()[:2] for line in shown.splitlines()]
    shardmq("users", "limits", "guest", "--max-publish-bytes-rate", "none")
    shardmq.fails("users", "limits", "absent", saying=['no user "absent"'])


def test_an_import_into_rabbitmq_leaves_the_quotas_out(tmp_path, case_limit):
    def with_limits(limits):
        user = {"name": "app", "password_hash": "", "limits": limits}
        return {"users": [user], "parameters": [{"component": "vhost-limits", "vhost": "shop", "value": limits}]}

    file, bodies = tmp_path / "definitions.json", []
    file.write_text(json.dumps(with_limits({"max-connections": 3, "max-publish-rate": 5})))
    with stand_in(lambda _, path: (200, [] if "users" in path else {}), bodies) as (url, _):
        result = Commands(url).run("definitions", "import", file, status=3)
    assert "max-publish-rate of user 'app'" in result.stderr and "max-publish-rate of vhost 'shop'" in result.stderr
    assert json.loads(bodies[-1]) == with_limits({"max-connections": 3})
