"""A vhost's tracing, an exchange's unroutable keys and a queue's publishers."""

import json
import time

import pika
import pytest
from pika import spec

from accounts import Logins, refused
from auditing import logged
from backups import back_up, restore
from client import numbered
from management import TAKE, Api, message, pick
from operating import QUORUM, Operator
from waiting import until

TRACE = "amq.rabbitmq.trace"
OWN = pytest.mark.shardmq_only("RabbitMQ has no such list")


def start_tracing(site, key="#", arguments=None):
    site.api.put("vhosts/{v}", {"tracing": True})
    return site.queue(arguments, TRACE, key, "traces")


def take(broker, queue, count):
    """Gives (routing key, headers, body) of that many traces."""
    return [(method.routing_key, it.headers, body) for method, it, body in (broker.get(queue) for _ in range(count))]


def keys_until_marker(site, traces):
    """Publishes a marker, and gives the routing keys of the traces before the marker's."""
    site.publish("amq.direct", "marker", b"")
    return [*iter(lambda: site.get(traces)[0].routing_key, "publish.amq.direct")]


def test_vhost_tracing_reads_back(site):
    assert site.api.get("vhosts/{v}")["tracing"] is False
    site.api.put("vhosts/{v}", {"description": "", "tags": "", "tracing": True})
    assert site.api.get("vhosts/{v}")["tracing"] is True
    site.api.put("vhosts/{v}", {"description": "A change that leaves it out"})
    assert site.api.get("vhosts/{v}")["tracing"] is True
    site.api.put("vhosts/{v}", {"tracing": False})
    assert site.api.get("vhosts/{v}")["tracing"] is False
    site.api.post("definitions", {"vhosts": [{"name": site.vhost, "tracing": True}]})
    assert site.api.get("vhosts/{v}")["tracing"] is True


def test_publishes_and_deliveries_have_rabbitmqs_keys_and_headers(site):
    queue, wire = site.queue(bind="amq.topic", key="a.#", name="q"), site.wire()
    traces = start_tracing(site)
    properties = {
        **dict.fromkeys(["content_type", "content_encoding", "correlation_id", "reply_to", "message_id"], "text"),
        **{"delivery_mode": 2, "priority": 3, "expiration": "100000", "timestamp": 5, "type": "t", "app_id": "a"},
        **{"user_id": site.login[0], "cluster_id": "c", "headers": {"h": 1, "CC": ["c"]}},
    }
    common = {
        "exchange_name": "amq.topic",
        "properties": properties,
        "node": site.api.get("overview")["node"],
        "vhost": site.vhost,
        "connection": site.connection_name(wire),
        "channel": 1,
        "user": site.login[0],
    }
    wire.publish("amq.topic", "a.b", b"one", **properties)
    wire.flush()
    common["routing_keys"] = ["a.b", "c"]
    assert take(site, traces, 1) == [("publish.amq.topic", {**common, "routed_queues": [queue]}, b"one")]
    wire.get(queue)
    assert take(site, traces, 1) == [("deliver.q", {**common, "redelivered": 0}, b"one")]
    wire.send(spec.Basic.Reject(1, requeue=True))
    wire.consume(queue)
    assert take(site, traces, 1) == [("deliver.q", {**common, "redelivered": 1}, b"one")]

    site.publish("amq.direct", "nowhere", b"lost", headers={"BCC": ["hidden"], "kept": True})
    ((key, headers, _),) = take(site, traces, 1)
    assert (key, *pick(headers, "routing_keys", "routed_queues")) == ("publish.amq.direct", ["nowhere", "hidden"], [])
    assert headers["properties"] == {"headers": {"kept": True}}


def test_http_publishes_and_gets_are_traced(site):
    queue, traces = site.queue(QUORUM, name="q"), start_tracing(site)
    site.api.post("exchanges/{v}/amq.default/publish", message(queue, "by HTTP"))
    site.api.post("queues/{v}/q/get", TAKE)
    seen = [(key, body, *pick(it, "user", "routed_queues", "redelivered")) for key, it, body in take(site, traces, 2)]
    user = site.login[0]
    assert seen == [("publish.", b"by HTTP", user, [queue], None), ("deliver.q", b"by HTTP", user, None, 0)]


def test_each_message_of_a_burst_is_traced_until_tracing_goes_off(site):
    queue, traces, reader = site.queue(name="q"), start_tracing(site), site.wire()
    site.fill([queue], 500)
    consumer = site.wire()
    consumer.consume(queue, no_ack=True)
    assert [it.body for it in consumer.deliveries(500)] == numbered(500)
    reader.consume(traces, no_ack=True)
    seen = reader.deliveries(1000)
    for key in "publish.", "deliver.q":
        assert [it.body for it in seen if it.method.routing_key == key] == numbered(500)

    site.api.put("vhosts/{v}", {"tracing": False})
    site.publish("", queue, b"untraced")
    consumer.deliveries(1)
    reader.expect_silence()


@pytest.mark.shardmq_only("RabbitMQ traces the dead letters of traces")
def test_traces_and_their_dead_letters_are_not_traced(site):
    dead = site.queue(bind="amq.fanout", name="dead")
    traces = start_tracing(site)
    site.queue({"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"}, TRACE, "#")
    site.publish("amq.topic", "k", b"once")
    assert site.get(dead)[2] == site.get(traces)[2] == b"once"
    assert keys_until_marker(site, traces) == []


@pytest.mark.shardmq_only("RabbitMQ gives them to the policy's exchange")
def test_policy_for_all_queues_gets_no_dead_letters_of_watched_traces(site):
    dead, jobs = site.queue(bind="amq.fanout", name="dead"), site.queue({"x-max-length": 0}, name="jobs")
    site.policy({"dead-letter-exchange": "amq.fanout"}, pattern="^(?!dead$)", apply_to="queues")
    site.api.put("vhosts/{v}/tracing")
    watching = site.ch.queue_declare("", exclusive=True, arguments={"x-max-length": 0}).method.queue
    site.ch.queue_bind(watching, TRACE, "publish.#")
    site.publish("", jobs, b"job")
    until(lambda: site.api.get(f"queues/{{v}}/{watching}")["messages_dropped"] or site.ready(dead) > 1)
    assert site.get(dead)[1].headers["x-first-death-queue"] == jobs
    assert site.bodies(dead) == []


def test_full_trace_queue_changes_no_confirm(site):
    queue, traces = site.queue(), start_tracing(site, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    site.fill([queue], 50)
    assert site.bodies(queue) == numbered(50)
    assert site.get(traces)[2] == b"0"


@pytest.mark.shardmq_only("RabbitMQ gives unmatched traces to an alternate exchange")
def test_traces_reach_only_those_who_may_read_the_exchange(site):
    site.policy({"alternate-exchange": "amq.fanout"}, pattern=r"^amq\.rabbitmq", apply_to="exchanges")
    unrouted, traces = site.queue(bind="amq.fanout"), start_tracing(site, "publish.amq.direct")
    site.publish("amq.topic", "k", b"secret")
    assert keys_until_marker(site, traces) == []
    assert site.bodies(unrouted) == []

    outsider = site.user("management", permissions={"read": r"^(?!amq\.rabbitmq\.)"})
    with Logins(site.server.url) as logins, refused(403, TRACE):
        logins.channel(outsider, site.vhost).queue_bind(unrouted, TRACE, "#")
    for method in "PUT", "DELETE":
        assert site.api_for(outsider).status(method, "vhosts/{v}/tracing") == 401


@pytest.mark.shardmq_only("RabbitMQ closes the connection with an internal error")
def test_trace_that_no_client_could_read_is_truncated(site):
    traces, exchange, wire = start_tracing(site), site.exchange("fanout", "x" * 255), site.wire()
    large, deep = {"a": b"S" + (131_000).to_bytes(4, "big") + b"." * 131_000}, {}
    for _ in range(63):
        deep = {"a": b"F" + wire.table(deep)}
    for headers in large, deep:
        wire.publish(exchange, "k", b"body", raw_headers=headers)
        wire.flush()
        ((key, headers, body),) = take(site, traces, 1)
        assert (key, body) == (f"publish.{exchange}"[:255], b"body")
        assert pick(headers, "truncated", "properties", "exchange_name") == (True, {}, exchange)


def test_tracing_lasts_through_a_crash_and_a_backup_and_goes_with_its_vhost(new_site, new_server, tmp_path):
    site = new_site()
    traces = start_tracing(site)
    assert json.loads(logged(site.server, "vhost.updated")["details"])["tracing"] is True
    site.restart("kill")
    site.publish("amq.topic", "k", b"after")
    assert site.get(traces)[2] == b"after"
    back_up(site.server, tmp_path / "backup")
    restored = restore(tmp_path / "backup", new_server()).start()
    assert Api(restored.http_url, vhost=site.vhost).get("vhosts/{v}")["tracing"] is True
    site.api.delete("vhosts/{v}")
    site.add_vhost(site.vhost)
    site.restart("kill")
    assert site.api.get("vhosts/{v}")["tracing"] is False


def named_channel(broker, name):
    broker.params.client_properties = {"connection_name": name}
    channel = broker.connect().channel()
    channel.confirm_delivery()
    broker.params.client_properties = None
    return channel


@OWN
def test_exchange_keeps_its_last_unroutable_keys_for_its_readers(site):
    path, began = "exchanges/{v}/amq.topic/unroutable", time.time()
    site.queue(bind="amq.topic", key="routed")
    channel = named_channel(site, "billing")
    for key in [*(f"old.{n}" for n in range(20)), "eu.typo", "routed", "us.typo", "eu.typo"]:
        channel.basic_publish("amq.topic", key, b"")
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("amq.topic", "eu.typo", b"", mandatory=True)
    channel.connection.close()
    keys = site.api.get(path)
    assert [it["routing_key"] for it in keys] == ["eu.typo", "us.typo", *(f"old.{n}" for n in range(19, 11, -1))]
    assert pick(keys[0], "count", "returned", "user", "user_provided_name") == (3, True, "guest", "billing")
    assert pick(keys[1], "count", "returned") == (1, False)
    assert keys[0]["connection_name"].endswith(f" -> {site.params.host}:{site.params.port}")
    assert began - 1 <= keys[0]["last_at"] / 1000 <= time.time() + 1

    european = site.user("management")
    site.api.put(f"topic-permissions/{{v}}/{european}", {"exchange": "amq.topic", "write": ".*", "read": r"^eu\."})
    site.api_for(european).post("exchanges/{v}/amq.topic/publish", message("eu.typo"))
    assert [pick(it, "routing_key", "count", "user", "connection_name") for it in site.api_for(european).get(path)] == [
        ("eu.typo", 4, european, "127.0.0.1 -> HTTP API")
    ]
    for permissions in {"read": "^other$"}, None:
        assert site.api_for(site.user("administrator", permissions=permissions)).status("GET", path) == 401

    site.publish("", "no-such-queue", b"")
    assert [it["routing_key"] for it in site.api.get("exchanges/{v}/amq.default/unroutable")] == ["no-such-queue"]
    site.publish(site.exchange("direct", "x"), "k", b"")
    site.ch.exchange_delete("x")
    assert site.api.status("GET", "exchanges/{v}/x/unroutable") == 404
    assert site.api.get(f"exchanges/{{v}}/{site.exchange('direct', 'x')}/unroutable") == []


@OWN
def test_queue_lists_its_publishers_with_their_shares_of_its_rate(site):
    queues = [site.queue(bind="amq.fanout", name=name) for name in ("one", "two")]
    idle = site.queue(name="idle")
    steady, alternating, fanning = site.wire(), site.wire(), site.wire()
    names = [site.connection_name(wire) for wire in (steady, alternating, fanning)]

    def has_shares():
        for n in range(4000):
            steady.publish("", "one", b"")
            alternating.publish("", queues[n % 2], b"")
        for _ in range(400):
            fanning.publish("amq.fanout", "", b"")
        for wire in steady, alternating, fanning:
            wire.barrier()
        one, two = (site.api.get(f"queues/{{v}}/{queue}/publishers") for queue in queues)
        assert {it["connection_name"] for it in one} == set(names)
        assert {it["connection_name"] for it in two} == set(names[1:])
        # The rates cover the last few seconds, so a round that spans the start of that time has to be repeated.
        total = site.api.get("queues/{v}/one")["message_stats"]["publish_details"]["rate"]
        shares = {it["connection_name"]: it["rate"] / max(total, 1) for it in one}
        return list(shares.items()) == [
            (name, pytest.approx(count / 6400, rel=0.2)) for name, count in zip(names, (4000, 2000, 400))
        ]

    site.settled(has_shares)
    assert site.api.get(f"queues/{{v}}/{idle}/publishers") == []
    for _ in range(2):
        site.api.post("exchanges/{v}/amq.default/publish", message(idle))
    (by_http,) = site.api.get(f"queues/{{v}}/{idle}/publishers")
    assert pick(by_http, "connection_name", "user", "rate_estimated") == ("127.0.0.1 -> HTTP API", "guest", False)
    assert site.api.status("GET", "queues/{v}/missing/publishers") == 404


@OWN
def test_sampled_rates_are_marked_as_estimates(site):
    early, *others = [site.queue({"x-max-length": 0}) for _ in range(3)]
    wire = site.wire()

    def marks_after(queues):
        for queue in queues:
            wire.publish("", queue, b"")
        wire.barrier()
        return [site.api.get(f"queues/{{v}}/{it}/publishers")[0]["rate_estimated"] for it in (early, *others)]

    assert marks_after([early, *others] * 100) == [False] * 3
    # Any of the publishes that were passed over might have gone to the first queue too.
    site.settled(lambda: marks_after(others * 2000) == [True] * 3)


def test_cluster_traces_and_lists_clients_through_any_node_and_outlasts_its_trace_queue(new_cluster):
    cluster = new_cluster(flags=["--memory-limit", "64MiB"]).start()
    operator = Operator(cluster)
    queue, traces = operator.declare(1, "jobs", QUORUM), operator.declare(3, "traces")
    cluster.broker(3).ch.queue_bind(traces, TRACE, "#")
    assert operator.api(2).status("PUT", "vhosts/{v}/tracing") == 201
    for id in 1, 2:
        cluster.broker(id).publish("", queue, b"job")
        cluster.broker(id).publish("amq.direct", "typo", b"lost")
    cluster.broker(2).get(queue)
    seen = sorted((key, headers["node"]) for key, headers, _ in take(cluster.broker(1), traces, 5))
    one, two = operator.names(1, 2)
    published = [(key, node) for key in ("publish.", "publish.amq.direct") for node in (one, two)]
    assert seen == [("deliver.jobs", two), *published]
    assert [it["count"] for it in operator.api(3).get("exchanges/{v}/amq.direct/unroutable")] == [2]
    assert len(operator.api(3).get("queues/{v}/jobs/publishers")) == 2

    cluster[3].freeze()
    try:
        # These traces are larger than the credit, and their queue takes none in.
        wire = cluster.broker(1).wire()
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        for _ in range(100):
            wire.publish("amq.direct", "typo", bytes(100_000))
        wire.publish("", queue, b"last")
        assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(101))
        cluster[1].wait_for_log(message="dropping trace messages")
    finally:
        cluster[3].thaw()
    assert cluster.broker(1).bodies(queue) == [b"job", b"last"]

    def traces_again():
        cluster.broker(1).publish("amq.direct", "typo", b"again")
        return b"again" in cluster.broker(3).bodies(traces)

    until(traces_again)
